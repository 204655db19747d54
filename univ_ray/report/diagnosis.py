"""The words and the plots that say where a target's classifier is wrong."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from univ_ray.evaluation.calibration import calibration_error
from univ_ray.report.findings import Diagnosis, Picture
from univ_ray.report.plots import plot

_SIZE = {"width": 4.2, "height": 2.9}
_WORTHWHILE_POINTS = 1.0


def diagnosis_plots(diagnosis: Diagnosis) -> list[Picture]:
    bins, curve = diagnosis.diagnostics.mistakes.reliability, diagnosis.diagnostics.curve
    error = f"On average, its probabilities are off by {calibration_error(bins):.3f}."
    pictures = [plot(f"{error} Larger dots hold more images.", _reliability, bins, **_SIZE)]
    if len(curve) > 1:
        pictures.append(plot(_advice(curve), _curve, curve, **_SIZE))
    return pictures


def _advice(curve: Sequence[tuple[float, float]]) -> str:
    labels, scores = np.transpose(curve)
    half = max(labels[0], labels[-1] / 2)
    gain = scores[-1] - np.interp(np.log(half), np.log(labels), scores)
    verdict = "are likely to help" if gain >= _WORTHWHILE_POINTS else "may not help much"
    return (
        f"Going from {half:.0f} to {labels[-1]:.0f} labels a class gave {gain:+.1f} points, "
        f"so more labels {verdict}."
    )


def _reliability(figure: Figure, bins: Sequence[tuple[float, float, int]]) -> None:
    predicted, observed, counts = np.transpose(bins)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#8b93a1", linewidth=1, linestyle="--")
    axes.scatter(
        predicted, observed, 10 + 200 * counts / counts.sum(), color="#24508f", clip_on=False
    )
    axes.set(xlabel="probability given", ylabel="share that is right", xlim=(0, 1), ylim=(0, 1))
    axes.grid()


def _curve(figure: Figure, curve: Sequence[tuple[float, float]]) -> None:
    labels, scores = np.transpose(curve)
    axes = figure.subplots()
    axes.plot(np.log(labels), scores, "o-", color="#24508f")
    axes.set_xticks(np.log(labels), [f"{count:.0f}" for count in labels])
    axes.set(xlabel="labels a class", ylabel="score (%)")
    axes.grid()
