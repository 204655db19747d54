"""The fine-tuning of `fit`, against its frozen baseline and a plain fine-tune of the same minutes.

python -m benchmarks.fit_tuning [halves] [seven] [rival] [--out DIR] [--seeds 0 1 2] [--rates 4e-6]
"""

import argparse
import csv
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean

from benchmarks.fine_tune import fine_tuned_scores
from benchmarks.fit_data import DOMAINS, TARGETS, cut, halves
from benchmarks.measure import run_job
from univ_ray.data.catalogue import Catalogue
from univ_ray.models.representation import open_model

MODEL = "facebook/dinov2-small@98"
UNRELATED = ("scene15", "eurosat", "voc2007")
HALF_MINUTES, SEVEN_MINUTES = 5, 15


def show(out: Path) -> None:
    for name in ("intervals.csv", "universality.csv"):
        for row in csv.DictReader((out / name).read_text("utf-8").splitlines()):
            shown = ("method", "target", "score", "avg", "anrg", "mnrg", "mnrg_low", "mnrg_high")
            print("  ", *(f"{key}={row[key]}" for key in shown if key in row), flush=True)


def fit(out: Path, minutes: float, seed: int, *data: object) -> None:
    usage = run_job(
        "fit", "--model", MODEL, *data, "--minutes", minutes, "--out", out, f"seed={seed}"
    )
    print(f"{out.name}: {usage.seconds:.0f} s, {usage.all_gb:.1f} GB")
    show(out)


def on_halves(folder: Path, seed: int) -> None:
    singles = []
    for domain in DOMAINS:
        source, target = halves(domain, folder / "data")
        out = folder / f"{target.stem}-{seed}"
        fit(out, HALF_MINUTES, seed, "--source", source, "--target", target)
        singles.append(out / "models/single")
    out = folder / f"unrelated-{seed}"
    targets = [cut(name, folder / "data") for name in UNRELATED]
    run_job("transfer", "--model", MODEL, *singles, "--target", *targets, "--out", out)
    show(out)


def on_seven(folder: Path, seed: int) -> None:
    targets = [cut(name, folder / "data") for name in TARGETS]
    fit(folder / f"seven-{seed}", SEVEN_MINUTES, seed, "--target", *targets)


def rival(folder: Path, seed: int, rates: Sequence[float]) -> None:
    import torch

    torch.manual_seed(seed)
    paths = [str(cut(name, folder / "data")) for name in TARGETS]
    start = open_model(MODEL)
    for rate in rates:  # Each gets the whole budget, so the search costs the rival nothing.
        found = []
        for name, samples in Catalogue().targets(paths, 0).items():
            found.append(fine_tuned_scores(start, samples, 60 * SEVEN_MINUTES / len(paths), rate))
            print(rate, name, found[-1], flush=True)
        print(rate, "mean", {kind: fmean(scores[kind] for scores in found) for kind in found[0]})


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", default=["halves", "seven", "rival"])
    parser.add_argument("--out", type=Path, default=Path("runs/fit-benchmark"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rates", type=float, nargs="+", default=[2e-5, 4e-6])
    arguments = parser.parse_args()
    parts: dict[str, Callable[[Path, int], None]] = {"halves": on_halves, "seven": on_seven}
    parts["rival"] = partial(rival, rates=arguments.rates)
    for seed in arguments.seeds:
        for part in arguments.parts:
            parts[part](arguments.out.absolute(), seed)
