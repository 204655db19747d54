"""What a training reads: the pixels or cached activations of some data sets, and their labels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import DataStage, Ingest
from univ_ray.data.loader import read_batches
from univ_ray.data.resplit import without_test
from univ_ray.data.samples import Samples, Task, single_labels, truth_of
from univ_ray.data.shards import Shards
from univ_ray.models.features import Features
from univ_ray.runtime.stages import Stage
from univ_ray.training.imitation import StoredComponents
from univ_ray.training.problems import ProblemStage

IGNORED = -1  # a label that adds nothing to the loss


@dataclass(frozen=True)
class TrainingSet:
    """One data set of a training."""

    data: DataStage | Features  # its pixels, or an extraction that cached its activations
    problems: Sequence[ProblemStage] = ()  # to learn, with a head each; with none, any labels
    limit: int | None = None  # Use only so many of its training images.
    # Leave out the training images that `score_on=val` validates on.
    spares_validation: bool = False
    # With pixels: the starting network's features of these images, or of a sample of them.
    frozen_features: Features | None = None

    @property
    def needs(self) -> list[Stage]:
        return [self.data, *self.problems, *filter(None, [self.frozen_features])]

    @property
    def samples(self) -> Samples:
        return self.data.data.samples if isinstance(self.data, Features) else self.data.samples

    @property
    def images(self) -> int:
        """The number of training images. Until pixels are ingested, it is an estimate."""
        if self.limit:
            return self.limit
        if isinstance(self.data, Features):
            return int(np.sum(self.samples.splits() == "train"))
        return self.data.rows("train") if self.data.done else int(self.data.size)

    @property
    def planned_images(self) -> float:
        """An estimate of `images` that stays the same when the data is ingested."""
        return self.images if self.limit or isinstance(self.data, Features) else self.data.size

    def inputs(self) -> Shards:
        """Return the shards that the network is fed."""
        if isinstance(self.data, Features):
            return self._training_rows(self.data.activations, self.data.data)
        shards = self.data.shards.without_decoding()
        training = self._training_rows(shards, self.data)
        if self.frozen_features:  # A fine-tuning validates on nothing.
            return training
        return replace(shards, pieces=(*training.pieces, *shards.of("val", "test").pieces))

    def features(self) -> Shards:
        """Return the training images' features, as they were before this training."""
        stage = self.data if isinstance(self.data, Features) else self.frozen_features
        if not stage:
            raise ValueError(f"{self.data.label}: its head needs frozen features, and it has none")
        return self._training_rows(stage.shards, stage.data)

    def _training_rows(self, shards: Shards, data: DataStage) -> Shards:
        if self.spares_validation and isinstance(data, Ingest):
            shards = without_test(shards, len(self.samples.classes), self.samples.task, data.groups)
        return shards.of("train").span(0, self.limit or shards.rows)


@dataclass(frozen=True)
class _Head:
    """One classification problem, on the rows of one training set."""

    set_index: int
    classes: int
    task: Task = "single-label"
    relabelling: tuple[np.ndarray, bool] | None = None  # see `ProblemStage.labelling`

    @property
    def multi_label(self) -> bool:
        return self.task != "single-label"

    @property
    def columns(self) -> int:
        return self.classes if self.multi_label else 1

    def encode(self, rows: pa.Table) -> np.ndarray:
        if rows["member"][0].as_py() != self.set_index:
            return np.full((len(rows), self.columns), IGNORED)
        if self.relabelling:
            table, by_row = self.relabelling
            return table[rows["row"].to_numpy() if by_row else single_labels(rows)][:, None]
        return truth_of(rows, self.classes, self.task).reshape(len(rows), self.columns)


class LabelEncoder:
    """Turns rows of the joined training sets into the label matrix that every `Task` takes.

    Each problem has its own columns: one with the class index if it is single-label, and one of
    0 or 1 for each class if it is multi-label. The rows of other sets are `IGNORED` there. Last
    come a teacher's `components`, if there are any.
    """

    def __init__(
        self, sets: Sequence[TrainingSet], components: StoredComponents | None = None
    ) -> None:
        self.components = components
        self._tables: dict[int, np.ndarray] = {}  # of the components, read by each worker
        self._heads: list[_Head] = []
        for index, training_set in enumerate(sets):
            for problem in training_set.problems:
                classes = len(problem.result.groups)
                self._heads.append(_Head(index, classes, relabelling=problem.labelling()))
            samples = training_set.samples
            if samples.classes and not training_set.problems:
                self._heads.append(_Head(index, len(samples.classes), samples.task))
        self.classes = [head.classes for head in self._heads]
        self.multi_label = [head.multi_label for head in self._heads]

    def __call__(self, rows: pa.Table) -> np.ndarray:
        blocks = [head.encode(rows) for head in self._heads]
        dtype = np.min_scalar_type(-max(self.classes, default=1))  # They may all be in memory.
        if self.components:
            if (index := rows["member"][0].as_py()) not in self._tables:
                self._tables[index] = self.components.read_table(index)
            blocks.append(self._tables[index][rows["row"].to_numpy()])
            dtype = np.promote_types(dtype, blocks[-1].dtype)
        return np.concatenate(blocks, axis=1).astype(dtype)

    def one_hot(self, labels: np.ndarray) -> np.ndarray:
        """Expand encoded labels to booleans, with a column for each class of each problem."""
        ends = np.cumsum([head.columns for head in self._heads])
        blocks = [
            block == (1 if head.multi_label else np.arange(head.classes))
            for head, block in zip(self._heads, np.split(labels, ends[:-1], axis=1), strict=True)
        ]
        return np.concatenate(blocks, axis=1)


def mean_features(features: Shards, encoder: LabelEncoder) -> tuple[np.ndarray, np.ndarray]:
    """Average the features of each class of each problem, and those of all rows."""
    sums: Any = 0
    counts: Any = 0
    for vectors, labels in read_batches(features, encoder):
        members = np.column_stack([encoder.one_hot(labels), np.ones(len(labels), np.float32)])
        sums += members.T @ vectors
        counts += members.sum(0)
    means = sums / counts.clip(min=1)[:, None]
    return means[:-1], means[-1]


def read_features(features: Shards, encoder: LabelEncoder) -> tuple[np.ndarray, np.ndarray]:
    """Read all the features and their labels."""
    vectors, labels = zip(*read_batches(features, encoder), strict=True)
    return np.concatenate(vectors), np.concatenate(labels)
