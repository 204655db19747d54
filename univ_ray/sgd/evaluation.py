"""Evaluating a classifier that SGD trained on streamed features, and calibrating it on val."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.out_of_distribution import OutOfDistributionDetector
from univ_ray.evaluation.outcome import Outcome, calibrate_and_test
from univ_ray.evaluation.stage import Evaluation
from univ_ray.evaluation.target import StoredTarget
from univ_ray.models.spec import probe_file
from univ_ray.sgd.stages import TrainSGD
from univ_ray.storage import Location

_SAMPLE_ROWS, _SAMPLE_BYTES = 2048, 2**24  # of each split


class StreamedEvaluation(Evaluation):
    """Streams the test split. The calibration and the rest use a sample of each split."""

    kind = "answers"

    def __init__(self, training: TrainSGD) -> None:
        super().__init__(training.label, training.vectors, {}, [training])
        self.training = training

    def work(self) -> Callable[[str], Outcome]:
        samples, training = self.vectors.data.samples, self.training
        labels = single_labels(samples.table.filter(samples.splits() == "train"))
        class_sizes = np.bincount(labels, minlength=len(samples.classes))
        trained = probe_file(training.folder), training.result.details, training.settings.metric
        return partial(_evaluate, self.vectors.stored_target(), class_sizes, *trained)


def _evaluate(
    target: StoredTarget,
    class_sizes: np.ndarray,
    file: Location,
    details: dict[str, float],
    metric: str,
    device: str,
) -> Outcome:
    from univ_ray.evaluation.learning_curve import add_learning_curve, refits_of

    sample = target.first_rows(
        max(256, min(_SAMPLE_ROWS, _SAMPLE_BYTES // target.shards.row_bytes))
    )
    train, val = sample.of(sample.splits != "test"), sample.of(sample.splits == "val")
    detector = OutOfDistributionDetector.fit(train, np.ones(len(train.truth), bool))
    classifier = replace(Classifier.load(file), classes=target.classes, detector=detector)
    tests = ((rows, classifier.margins(rows.features)) for rows in target.stream("test"))
    held_out = val, classifier.margins(val.features)
    outcome = calibrate_and_test(held_out, tests, metric, classifier, class_sizes)
    if len((test := sample.of(sample.splits == "test")).truth):
        refits = refits_of(train, "squared_hinge", 1.0, metric, device)
        add_learning_curve(outcome, refits, train, test, metric, is_whole=False)
    return replace(outcome, details=details)
