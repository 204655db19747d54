"""The whole job, from image folders to scores, against a plain script; and the quick commands."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from benchmarks.measure import column, python, run_job, shared_data, timed

CLASSES, EPOCHS = 50, 4
TARGETS = {"scene15": "test", "dtd": "val"}  # with the folder that is tested on


def lay_out(root: Path) -> None:
    for folder in sorted(shared_data("tiny-imagenet-200/train").iterdir())[:CLASSES]:
        files = sorted((folder / "images").iterdir())
        for number, file in enumerate(files):
            link = root / "source" / ("train" if number else "val") / folder.name / file.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)
    for name, tested in TARGETS.items():
        (root / "targets" / name).mkdir(parents=True)
        for split, given in (("train", "train"), ("test", tested)):
            (root / "targets" / name / split).symlink_to(shared_data(name) / given)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root, out = Path(scratch), Path(scratch, "out")
        lay_out(root)
        job = ["muldip", "--source", root / "source", "--out", out, f"train.epochs={EPOCHS}"]
        job += ["--target", *(root / "targets").iterdir()]
        ours, mean = run_job(*job).seconds, fmean(column(out / "scores.csv", "score"))
        print(f"univ-ray: {ours:.0f} s, mean score {mean:.1f}", flush=True)
        commands: dict[str, list[object]] = {
            "again, all cached": job,
            "--help": ["--help"],
            "score": ["score", out / "scores.csv"],
            "a refused config": [*job, "train.epoch=1"],
        }
        for name, words in commands.items():
            print(f"{name}: {timed(python, '-m', 'univ_ray', *words)[0]:.2f} s", flush=True)
        for kind in sys.argv[1:] or ("plain", "tuned"):
            seconds, text = timed(python, "-m", "benchmarks.plain_script", root, EPOCHS, kind)
            mean = fmean(json.loads(text).values())
            print(
                f"{kind} script: {seconds:.0f} s, {seconds / ours:.2f}x, mean score {mean:.1f}",
                flush=True,
            )
