"""The words and the plots that say where a target's classifier is wrong."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from scipy.special import bdtr

from univ_ray.evaluation.calibration import calibration_error
from univ_ray.evaluation.mistakes import ClassScore
from univ_ray.report.findings import Diagnosis, Picture
from univ_ray.report.plots import NARROW, plot

LEAST_IMAGES = 5  # for a class's percentage to be shown
_SIZE = {"width": NARROW, "height": 2.9}
_SIGNIFICANCE = 0.05
_ABOUT_HALF = 0.6


def percent_text(of_class: ClassScore) -> str:
    return f"{of_class.score:.0f}" if of_class.images >= LEAST_IMAGES else ""


def describe_weakest(classes: Sequence[ClassScore]) -> str:
    """Name the class that is most clearly worse than the others, if chance cannot explain it.

    Some class always comes last, so the binomial test has Bonferroni's correction.
    """
    right, images = np.transpose([(of_class.right, of_class.images) for of_class in classes])
    if (right == images).all():
        return f"all {images.sum():,} images are right"
    if (images < LEAST_IMAGES).all():
        return "each class has too few scored images to tell which is weakest"
    chances = np.where(images >= LEAST_IMAGES, bdtr(right, images, right.sum() / images.sum()), 1)
    if chances.min() > _SIGNIFICANCE / len(classes):
        return "no class is clearly weaker than the others"
    weakest = classes[int(chances.argmin())]
    return f"{weakest.name} is weak, with {weakest.right:,} of {weakest.images:,} right"


def describe_curve(curve: Sequence[tuple[float, float]], margin: float) -> str:
    """Compare the curve's end with its measured point at about half as many labels.

    `margin` is half the width of the last score's 95% interval.
    """
    *earlier, (labels, score) = curve
    halves = [point for point in earlier if point[0] <= _ABOUT_HALF * labels]
    fewer, before = halves[-1] if halves else earlier[0]
    if score - before > margin and score > earlier[-1][1]:
        verdict = "That rise is beyond the noise, so more labels are likely to help."
    elif before - score > margin:
        verdict = "The curve falls, so it gives no reason to expect a gain from more labels."
    else:
        verdict = f"With noise of ±{margin:.1f}, it does not show whether more labels would help."
    return (
        f"With {fewer:.0f} label{'s' if round(fewer) != 1 else ''} a class it scores "
        f"{before:.1f}%, and with {labels:.0f} it scores {score:.1f}%. {verdict}"
    )


def diagnosis_plots(diagnosis: Diagnosis, margin: float) -> list[Picture]:
    """Plot the calibration and the learning curve. `margin` is that of the target's score."""
    bins, curve = diagnosis.diagnostics.mistakes.reliability, diagnosis.diagnostics.curve
    pictures = [plot(_describe_calibration(bins), _reliability, bins, **_SIZE)]
    if len(curve) > 1:
        pictures.append(plot(describe_curve(curve, margin), _curve, curve, margin, **_SIZE))
    return pictures


def _describe_calibration(bins: Sequence[tuple[float, float, int]]) -> str:
    """Give the calibration error beside the one that perfect probabilities would show."""
    predicted, _, counts = np.transpose(bins)
    mean_deviations = np.sqrt(2 / np.pi * predicted * (1 - predicted) / counts)
    return (
        f"On average, its probabilities are off by {calibration_error(list(bins)):.2f}. Chance "
        f"alone would give about {np.average(mean_deviations, weights=counts):.2f}. "
        "Larger dots hold more images."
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


def _curve(figure: Figure, curve: Sequence[tuple[float, float]], margin: float) -> None:
    labels, scores = np.transpose(curve)
    axes = figure.subplots()
    axes.plot(np.log(labels), scores, "o-", color="#24508f")
    ends = max(0, scores[-1] - margin), min(100, scores[-1] + margin)
    axes.vlines(np.log(labels[-1]), *ends, color="#24508f", linewidth=1)
    axes.set_xticks(np.log(labels), [f"{count:.0f}" for count in labels])
    axes.set(xlabel="labels a class", ylabel="score (%)")
    axes.grid()
