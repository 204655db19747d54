"""`fit` under a limit on latency: how much of the gap to its teacher a student closes.

python -m benchmarks.students [--sets birds tiles] [--max-ms 10] [--minutes 8] [--out DIR]

All are scored on images that `fit` was not given, the student as its exported graph.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import univ_ray
from benchmarks.fit import SETS, draw, labels_of, score
from benchmarks.measure import python, run_job, shared_data
from univ_ray.models.int8 import open_session

LABELS_A_CLASS = 15


def lay_out(name: str, fresh: list[str], folder: Path) -> tuple[Path, Path]:
    """Copy the labelled images into class folders, and all the others into one folder."""
    files = sorted(set(map(str, shared_data(SETS[name]).glob("*/*"))) - set(fresh))
    files = np.random.default_rng(0).permutation(files).tolist()
    labelled, unlabelled = folder / name, folder / "archive"
    unlabelled.mkdir(parents=True)
    for number, (file, label) in enumerate(zip(files, labels_of(files), strict=True)):
        (of_class := labelled / label).mkdir(parents=True, exist_ok=True)
        is_labelled = len(list(of_class.iterdir())) < LABELS_A_CLASS
        shutil.copy(file, of_class if is_labelled else unlabelled / f"{number}{Path(file).suffix}")
    return labelled, unlabelled


def measure(name: str, arguments: argparse.Namespace) -> dict[str, Any]:
    data, folder = draw(name, "few"), arguments.out / name
    shutil.rmtree(folder, ignore_errors=True)
    labelled, unlabelled = lay_out(name, data.fresh, folder)
    out, graph = folder / "out", folder / "model.onnx"
    limits = "--max-ms", arguments.max_ms, "--minutes", arguments.minutes
    usage = run_job("fit", labelled, "--unlabelled", unlabelled, *limits, "--out", out)
    summary = json.loads((out / "summary.json").read_text())
    (network,) = json.loads((out / summary["model"] / "model.json").read_text())["networks"]
    row = {"set": name, "unlabelled": len(list(unlabelled.iterdir())), "ms": summary["ms"]}
    row |= {"seconds": round(usage.seconds), "estimate": summary["targets"][name]}
    row["student"] = f"{network['backbone']}@{network['view']['size']}"

    python("-m", "univ_ray", "export", "--model", out, "--out", graph)
    session = open_session(graph)
    images = (np.array(Image.open(file).convert("RGB")) for file in data.fresh)
    predicted = {"fitted": [session.run(["labels"], {"image": image})[0][0] for image in images]}
    for method in ("labels-alone", "teacher"):
        if (model := out / "models" / method).exists():
            predicted[method] = univ_ray.load_classifier(model).predict(data.fresh)
    for method, labels in predicted.items():
        row[method] = {"accuracy": score(labels, data), "mean recall": score(labels, data, True)}
    return row


def main() -> None:
    parser = argparse.ArgumentParser()
    ordinary = [name for name, path in SETS.items() if path.startswith("ordinary/")]
    parser.add_argument("--sets", nargs="+", choices=SETS, default=ordinary)
    parser.add_argument("--max-ms", type=float, default=10)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--out", type=lambda text: Path(text).absolute(), default="runs/students")
    arguments = parser.parse_args()
    for name in arguments.sets:
        print(json.dumps(measure(name, arguments)), flush=True)


if __name__ == "__main__":
    main()
