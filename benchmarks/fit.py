"""`fit` with no options, against the better of two plain scripts, on images that neither was given.

python -m benchmarks.fit [--sets birds tiles] [--sizes few many] [--rivals-only] [--out DIR]

Each set and size appends a row to results.jsonl, and a row that is there is not run again.
"""

import argparse
import functools
import json
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score

import univ_ray
from benchmarks import fit_rivals
from benchmarks.measure import in_new_process, shared_data, timed
from univ_ray.terminal import print_table

SETS = {name: f"ordinary/{name}" for name in ("birds", "scenes", "solar-cells", "tiles")}
SETS["eurosat"] = "eurosat"
SIZES = ("few", "many")
FEW_A_CLASS, MANY, MOST_FRESH, FRESH_SHARE = 10, 700, 300, 0.3
LEAST_SECONDS = 180


@dataclass(frozen=True)
class Draw:
    """Image files to learn from, and fresh ones. A file's class is its folder's name."""

    name: str
    size: str
    train: list[str]
    fresh: list[str]


def draw(name: str, size: str) -> Draw:
    """Draw a set's images. Both sizes have the same fresh ones, and the few are among the many."""
    files = sorted(map(str, shared_data(SETS[name]).glob("*/*")))
    files = np.random.default_rng(0).permutation(files).tolist()
    count = min(MOST_FRESH, round(FRESH_SHARE * len(files)))
    fresh, train = files[:count], files[count:][:MANY]
    if size == "few":
        labels = labels_of(train)
        by_class = (np.flatnonzero(labels == label)[:FEW_A_CLASS] for label in np.unique(labels))
        train = [train[row] for rows in by_class for row in rows]
    return Draw(name, size, train, fresh)


def labels_of(files: list[str]) -> np.ndarray:
    return np.array([Path(file).parent.name for file in files])


def score(predicted: Any, data: Draw, per_class: bool = False) -> float:
    metric = balanced_accuracy_score if per_class else accuracy_score
    return round(100 * float(metric(labels_of(data.fresh), predicted)), 1)


def run_rival(
    rival: str, data: Draw, folder: Path, precision: str, per_class: bool = False
) -> tuple[float, float]:
    """Return a script's accuracy, and the seconds that its regression took."""
    store = folder / f"{data.name}-{rival}-{precision}.npz"
    embed = functools.partial(load_rival, rival, precision)
    train, fresh = (fit_rivals.extract(embed, files, store) for files in (data.train, data.fresh))
    seconds, predicted = timed(fit_rivals.classify, train, labels_of(data.train), fresh, per_class)
    return score(predicted, data, per_class), seconds


load_rival = functools.cache(fit_rivals.load)


def rival_speed(rival: str, data: Draw, folder: Path) -> list[float]:
    """Time a script's start and its fp32 features, once. All sets are resized alike."""
    file = folder / f"speed-{rival}.json"
    if not file.exists():
        call = f"measure_speed({rival!r}, {data.fresh[:32]})"
        file.write_text(json.dumps(in_new_process("benchmarks.fit_rivals", call, {})))
    return json.loads(file.read_text())


def run_fit(data: Draw, folder: Path, seconds: float) -> dict[str, Any]:
    """Run the command on a copy of the training images, and score what it recommends."""
    root = folder / f"{data.name}-{data.size}"
    images, out, first = root / data.name, root / "out", root / "first"
    shutil.rmtree(root, ignore_errors=True)
    for file in map(Path, data.train):
        (images / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, images / file.parent.name)
    words = ["-m", "univ_ray", "fit", images, "--minutes", seconds / 60, "--out", out]
    saves: list[Any] = []
    started = time.perf_counter()
    with (root / "log.txt").open("w") as log:
        job = subprocess.Popen([sys.executable, *map(str, words)], stdout=log, stderr=log)
        while job.poll() is None:
            time.sleep(0.25)
            if not saves and (out / "summary.json").exists():
                saves.append(time.perf_counter() - started)
                shutil.copytree(out / "models/fitted", first, copy_function=os.link)
    if job.returncode:
        sys.exit(f"fit failed: see {root / 'log.txt'}")
    took = time.perf_counter() - started
    summary = json.loads((out / "summary.json").read_text())
    (estimate,) = summary["targets"].values()
    networks = json.loads((out / summary["model"] / "model.json").read_text())["networks"]
    predicted = univ_ray.load_classifier(out).predict(data.fresh)
    return {
        "fit": score(predicted, data),
        "fit_per_class": score(predicted, data, per_class=True),
        **{name: estimate[name] for name in ("metric", "score", "low", "high")},
        "seconds": round(took),
        "first_seconds": round(saves[0] if saves else took),
        "networks": [f"{spec['backbone']}@{spec['view']['size']}" for spec in networks],
    }


def compare(data: Draw, arguments: argparse.Namespace) -> dict[str, Any]:
    folder = arguments.out
    row: dict[str, Any] = {"set": data.name, "size": data.size, "labels": len(data.train)}
    row |= {"fresh": len(data.fresh), "rival_precision": arguments.rival_precision}
    for rival in fit_rivals.MODELS:
        row[rival], regression = run_rival(rival, data, folder, arguments.rival_precision)
        start, an_image = rival_speed(rival, data, folder)
        row[f"{rival}_seconds"] = round(start + an_image * len(data.train) + regression)
    row["budget"] = max(LEAST_SECONDS, *(row[f"{rival}_seconds"] for rival in fit_rivals.MODELS))
    row |= run_fit(data, folder, row["budget"])
    if row["metric"] != "accuracy":  # The classes are unequal, so `fit` has aimed at their recalls.
        runs = (
            run_rival(r, data, folder, arguments.rival_precision, True) for r in fit_rivals.MODELS
        )
        row["rival_per_class"] = max(accuracy for accuracy, _ in runs)
    if arguments.score_first:
        first = univ_ray.load_classifier(folder / f"{data.name}-{data.size}/first")
        row["first"] = score(first.predict(data.fresh), data)
    return row


def show(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[Any]:
        rivals = [f"{row[name]} in {row[f'{name}_seconds']} s" for name in fit_rivals.MODELS]
        estimate = "{score:.1f} ({low:.1f} to {high:.1f})".format(**row)
        estimate += "" if row["metric"] == "accuracy" else ", per class"
        first = f"{row.get('first', '')} at {row['first_seconds']} s"
        fit = f"{row['fit']} in {row['seconds']} of {row['budget']} s"
        return [row["set"], row["labels"], *rivals, fit, estimate, first]

    header = ["set", "labels", *fit_rivals.MODELS, "fit", "its estimate", "its first classifier"]
    print_table(header, map(cells, rows))
    for row in rows:
        if "rival_per_class" in row:
            print(
                "{set}, {labels} labels, mean recall: {fit_per_class} for fit, and "
                "{rival_per_class} for the better script with balanced weights.".format(**row)
            )
    for sizes in (["few"], ["many"], SIZES):
        if chosen := [row for row in rows if row["size"] in sizes]:
            ours = np.array([100 - row["fit"] for row in chosen])
            theirs = np.array(
                [100 - max(row[name] for name in fit_rivals.MODELS) for row in chosen]
            )
            print(
                f"{' and '.join(sizes)}, {len(chosen)} runs: errors sum to {ours.sum():.1f} for "
                f"fit and {theirs.sum():.1f} for the rival, so {1 - ours.sum() / theirs.sum():.0%} "
                f"is removed. The worst deficit is {(ours - theirs).max():+.1f} points."
            )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--sets", nargs="*", choices=SETS, default=list(SETS))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default="runs/fit-rivals")
    parser.add_argument("--rivals-only", action="store_true", help="store features; time nothing")
    parser.add_argument("--score-first", action="store_true", help="score the first classifier too")
    parser.add_argument(
        "--rival-precision",
        choices=["fp32", "bf16"],
        default="fp32",
        help="of the features that are scored. The scripts' time is always that of fp32",
    )
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = arguments.out / "results.jsonl"
    results.touch()
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    for data in (draw(name, size) for size in arguments.sizes for name in arguments.sets):
        if arguments.rivals_only:
            for rival in fit_rivals.MODELS:
                accuracy, _ = run_rival(rival, data, arguments.out, arguments.rival_precision)
                print(data.name, len(data.train), rival, accuracy, flush=True)
        elif not any((row["set"], row["size"]) == (data.name, data.size) for row in rows):
            rows.append(compare(data, arguments))
            with results.open("a") as file:
                print(json.dumps(rows[-1]), file=file)
            print(rows[-1], flush=True)
    if rows:
        show(rows)


if __name__ == "__main__":
    main()
