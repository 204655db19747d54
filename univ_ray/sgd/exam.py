"""The exam of a classifier that was trained on streamed features, without their val split."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from univ_ray.data.samples import Task, truth_of
from univ_ray.data.shards import Shards
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.examination import Exam, learning_curve
from univ_ray.evaluation.familiarity import Familiarity
from univ_ray.evaluation.mistakes import Tested
from univ_ray.evaluation.target import Target
from univ_ray.models.spec import probe_file
from univ_ray.storage import Location

_SAMPLE_ROWS, _SAMPLE_BYTES = 2048, 2**24  # of each split


def streamed_exam(
    shards: Shards,
    task: Task,
    groups: np.ndarray | None,
    metric: str,
    folder: Location,
    device: str,
) -> Exam:
    """Stream the test split. All else rests on the first rows of each split, which are shuffled."""
    from univ_ray.linear.refits import Refits

    classifier = Classifier.load(probe_file(folder))
    classes = classifier.classes
    count = max(256, min(_SAMPLE_ROWS, _SAMPLE_BYTES // shards.row_bytes))
    firsts = (shards.of(split).span(0, count).pieces for split in ("train", "val", "test"))
    rows, features = replace(shards, pieces=sum(firsts, ())).read_all()
    sample = Target.from_table(rows, features, classes, task, groups)
    known, held = sample.of(sample.splits != "test"), sample.of(sample.splits == "val")
    own_groups = np.arange(len(known.truth)) if known.groups is None else known.groups
    refits = Refits(known.features, known.truth, len(classes), device=device)

    def tested() -> Iterator[Tested]:
        for own, vectors in map(shards.read, shards.of("test").pieces):
            truth = truth_of(own, len(classes), task)
            yield own["id"].to_pylist(), classifier.margins(vectors), truth

    return Exam(
        classes,
        task,
        (classifier.margins(held.features), held.truth),
        tested(),
        classifier,
        Familiarity.fit(known.features, None, own_groups, np.ones(len(own_groups), bool)),
        learning_curve(refits, sample, features[sample.splits == "test"], metric),
    )
