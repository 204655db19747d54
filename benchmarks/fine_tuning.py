"""`fit` against a timm-style script with the same model and minutes, and the best of three rates.

python -m benchmarks.fine_tuning [--sets eurosat] [--runs fit 1e-3] [--minutes 3] [--out DIR]

Both are scored on images that neither was given. Each run appends a row to results.jsonl.
A run `RATE:frozen` keeps the pretrained statistics of batch normalisation, as `fit` does.
"""

import argparse
import csv
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np

import univ_ray
from benchmarks import timm_script
from benchmarks.measure import run_job, shared_data
from benchmarks.timm_script import Labelled

MINUTES = {"tiny-imagenet": 5.0, "eurosat": 1.5}
_TINY_A_CLASS, _EUROSAT_FRESH = 100, 900


def draw(name: str, part: int) -> tuple[Labelled, Labelled]:
    """List a set's training images and its fresh ones. Part 1 is for choosing our own defaults."""
    if name == "eurosat":
        files = sorted(shared_data("eurosat").glob("*/*"))
        classes = sorted({file.parent.name for file in files})
        rows = [(str(file), classes.index(file.parent.name)) for file in files]
        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
        train = rows[_EUROSAT_FRESH:]
        return (train[600:], train[:600]) if part else (train, rows[:_EUROSAT_FRESH])
    root = shared_data("tiny-imagenet-200")
    classes = sorted(folder.name for folder in (root / "train").iterdir())
    by_class = [sorted(map(str, (root / "train" / c).rglob("*.JPEG"))) for c in classes]
    train = [(file, y) for y, files in enumerate(by_class) for file in files[:_TINY_A_CLASS]]
    if part:
        return train, [(file, y) for y, files in enumerate(by_class) for file in files[-15:]]
    lines = (line.split() for line in (root / "val/val_annotations.txt").read_text().splitlines())
    return train, [(str(root / "val/images" / f), classes.index(c)) for f, c, *_ in lines]


def run_fit(
    model: str, train: Labelled, fresh: Labelled, minutes: float, folder: Path, settings: list[str]
) -> dict[str, Any]:
    out, table = folder / "out", folder / "labels.csv"
    shutil.rmtree(out, ignore_errors=True)
    folder.mkdir(exist_ok=True)
    with table.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *((f, f"class {y}") for f, y in train)])
    usage = run_job("fit", table, "--model", model, "--minutes", minutes, "--out", out, *settings)
    row: dict[str, Any] = {"seconds": round(usage.seconds)}
    files, labels = [file for file, _ in fresh], [f"class {y}" for _, y in fresh]
    for method in (model, "single", "fitted"):
        classifier = univ_ray.load_classifier(out / "models" / method)
        row[method] = round(100 * classifier.score(files, labels), 1)
    for marker in out.glob("stages/train/*/done.json"):
        stage = json.loads(marker.read_text())
        result, batch = stage["result"], stage["inputs"]["settings"]["batch_size"]
        seconds = sum(end - start for start, end in result["epochs"])
        row |= {"epochs": result["curve"][-1]["epoch"], "training_seconds": round(seconds)}
        row["images_a_second"] = round(result["curve"][-1]["step"] * batch / seconds)
    return row


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--sets", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument("--runs", nargs="+", default=["fit", "1e-3", "3e-3", "3e-4:frozen"])
    parser.add_argument("--model", default="resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--part", type=int, choices=[0, 1], default=0)
    parser.add_argument("--settings", nargs="*", default=[], help="for fit")
    parser.add_argument(
        "--out", type=lambda text: Path(text).absolute(), default="runs/fine-tuning"
    )
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.sets:
        train, fresh = draw(name, arguments.part)
        minutes = arguments.minutes or MINUTES[name]
        for run in arguments.runs:
            row = {"set": name, "part": arguments.part, "run": run, "minutes": minutes}
            if run == "fit":
                model, folder = f"timm/{arguments.model}@{arguments.size}", arguments.out / name
                row |= run_fit(model, train, fresh, minutes, folder, arguments.settings)
            else:
                rate, _, frozen = run.partition(":")
                how = arguments.model, arguments.size, train, fresh, 60 * minutes, float(rate)
                row |= timm_script.fine_tune(*how, bool(frozen))._asdict()
            with (arguments.out / "results.jsonl").open("a") as file:
                print(json.dumps(row), file=file)
            print(row, flush=True)


if __name__ == "__main__":
    main()
