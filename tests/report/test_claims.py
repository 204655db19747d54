"""The report says only what its data shows."""

import re

import numpy as np
import pytest

from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.mistakes import ClassScore
from univ_ray.evaluation.outcome import Scored
from univ_ray.evaluation.paired import compare_answers
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.report.diagnosis import describe_curve, describe_weakest
from univ_ray.report.findings import MethodSummary, Results
from univ_ray.report.page import write_report
from univ_ray.report.plots import plots
from univ_ray.storage import Location

LONG = "facebook/a-model-with-a-long-name-that-only-its-start-tells-apart@224"


@pytest.mark.parametrize(
    ("curve", "quoted", "verdict"),
    [
        (
            [(5, 60), (10, 70), (20, 78), (28, 80)],
            "With 10 labels a class it scores 70.0%",
            "likely",
        ),
        ([(5, 60), (10, 70), (20, 84), (28, 80)], "with 28 it scores 80.0%", "does not show"),
        ([(5, 60), (10, 78), (28, 80)], "With 10 labels", "does not show"),
        ([(1, 90), (2, 80)], "With 1 label a class", "falls"),
    ],
)
def test_the_learning_curve_quotes_measured_points_and_promises_only_a_clear_rise(
    curve, quoted, verdict
):
    caption = describe_curve(curve, margin=4)
    assert quoted in caption and verdict in caption


def test_a_class_is_called_weak_only_on_enough_images():
    others = [ClassScore(f"class {index}", 20, 90) for index in range(10)]
    assert "no class" in describe_weakest([ClassScore("rare", 2, 0), *others])
    assert "no class" in describe_weakest([ClassScore("unlucky", 20, 75), *others])
    named = describe_weakest([ClassScore("rare", 2, 0), ClassScore("wren", 20, 40), *others])
    assert named == "wren is weak, with 8 of 20 right"


def test_only_differences_beyond_noise_are_marked_and_no_model_is_compared_with_itself(tmp_path):
    scores = {"base": 70, "copy": 70, "lucky": 71, LONG: 85, "worse": 55}
    names, targets = list(scores), ["first", "second"]
    values = np.repeat([[float(score)] for score in scores.values()], 2, axis=1)
    resampled = values + np.random.default_rng(0).normal(0, 2, (200, *values.shape))
    resampled[:, 1] = resampled[:, 0]
    scored = Scored(scores={"accuracy": 50}, resamples=[], details={}, has_classifier=True)
    rows = [dict.fromkeys(targets, scored)]
    methods = [
        MethodSummary(name, "", None, 1, 8, 1, 1, 0, rows, model_key=str(score))
        for name, score in scores.items()
    ]
    evidence = Evidence(ScoreTable(names, targets, values, "base"), values[None], resampled)
    metrics = dict.fromkeys(targets, "accuracy")
    findings = Results(
        "transfer", "probes", "test", [0], evidence, metrics, methods, [], [], {}, []
    )

    (tie,) = findings.verdicts()
    assert tie.startswith("lucky cannot be told apart from base (") and "copy" not in tie
    page = write_report(findings, Location.of(tmp_path / "report.html")).read_bytes().decode()
    marked = re.findall(r'<td class="(up|down)">. ([\d.]+)', page)
    assert marked == [("up", "85.0")] * 2 + [("down", "55.0")] * 2
    assert "(the same as copy)" in page
    for svg in (plots(findings)["gains"].content, plots(findings)["gains"].narrow):
        assert LONG in "".join(re.findall(">([^<]*)</text>", svg.decode()))


@pytest.mark.parametrize("images", [30, 300])
def test_the_paired_interval_covers_the_true_difference(images):
    rng, covered = np.random.default_rng(0), []
    for _ in range(100):
        chance = rng.random(images)
        first, second = (chance < 0.7) | (chance > 0.98), chance < 0.78
        before, now, margin = compare_answers(first, second, np.arange(images))
        covered.append(abs(now - before - 6) <= margin)
    assert np.mean(covered) >= 0.93
    assert margin < 196 * np.sqrt(0.2 / images)  # Pairing beats even one score's own interval.


def test_four_images_that_go_the_same_way_prove_nothing():
    before, now, margin = compare_answers(np.arange(100) < 80, np.arange(100) < 84, np.arange(100))
    assert now - before < margin
