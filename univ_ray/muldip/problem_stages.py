"""Source problems as stages: label tables over the source's shards."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy

from univ_ray.data.ingest import DataStage, Written
from univ_ray.data.loader import read_batches
from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Piece, Shards, write_shard
from univ_ray.keys import key_values
from univ_ray.migrate import EarlierStore
from univ_ray.models.checkpoints import pin
from univ_ray.models.features import Features
from univ_ray.models.names import identify
from univ_ray.muldip import finer
from univ_ray.muldip.selection import select_classes
from univ_ray.muldip.settings import FtdgSettings
from univ_ray.runtime.datasets import map_items
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location, digest
from univ_ray.training.clustering import FeatureProblem, by_clustering
from univ_ray.training.problems import LEFT_OUT, Problem, ProblemStage

_ROW_LABELS = "labels.safetensors"
_EXAMPLES_PER_CLASS = 50


class NamedProblem(ProblemStage):
    """Classes clustered by what their names mean."""

    def __init__(
        self,
        store: Location,
        names: Sequence[str],
        encoder: str,
        clusters: int,
        seed: int,
        earlier: EarlierStore | None = None,
    ) -> None:
        self.encoder = pin(encoder)
        inputs = {
            "names": digest(names),
            "encoder": (earlier and earlier.encoder_identity(encoder)) or identify(self.encoder),
            "clusters": clusters,
            "seed": seed,
        }
        super().__init__(store, "names", inputs)
        self.names = names
        self.clusters = clusters
        self.seed = seed

    def run(self, plan: Plan) -> Problem:
        from univ_ray.models.text import embed_texts

        return by_clustering(embed_texts(self.names, self.encoder), self.clusters, self.seed)


class FinerProblem(FeatureProblem):
    """Each class split into `each` sub-classes, by k-means on its images' features."""

    def __init__(self, features: Features, each: int) -> None:
        super().__init__("finer", features, each=each)
        self.each = each

    def run(self, plan: Plan) -> Problem:
        sizes = len(self.features.data.samples), len(self.classes), self.each
        labels = run_remotely(plan, _subclass_of_rows, self.shards, *sizes)
        (self.folder / _ROW_LABELS).write_bytes(safetensors.numpy.save({"labels": labels}))
        names = [f"{name} {k + 1}" for name in self.classes for k in range(self.each)]
        return Problem([], names)

    def labelling(self) -> tuple[np.ndarray, bool]:
        return safetensors.numpy.load((self.folder / _ROW_LABELS).read_bytes())["labels"], True


class SelectedProblem(FeatureProblem):
    """Only the classes that FTDG selects."""

    def __init__(self, features: Features, settings: FtdgSettings, seed: int) -> None:
        super().__init__("selected", features, seed=seed, **key_values(settings))
        self.settings = settings
        self.seed = seed

    def run(self, plan: Plan) -> Problem:
        table = self.features.data.samples.table.filter(pc.field("split") == "train")
        sizes = np.bincount(single_labels(table), minlength=len(self.classes))
        kept = run_remotely(plan, _select, self.shards.of("train"), sizes, self.settings, self.seed)
        return Problem.of_only(self.classes, kept)


class Subset(DataStage):
    """The shards without the classes that a problem leaves out, so epochs have a known length."""

    kind = "subset"

    def __init__(self, data: DataStage, problem: ProblemStage, share: float = 1) -> None:
        """`share` is the part of the images that is kept, where that is known beforehand."""
        super().__init__(data.store, problem.label, data.samples, data.codec, {}, [data, problem])
        self.data = data
        self.problem = problem
        self.size = share * data.size

    def run(self, plan: Plan) -> Written:
        kept = np.array(self.problem.result.group_of) != LEFT_OUT
        copy = partial(_copy_kept, self.data.folder, kept, self.folder)
        written = dict(filter(None, map_items(self.data.shards.pieces, copy)))
        self.checksums = {piece.file: checksum for piece, checksum in written.items()}
        return Written(list(written))


def _subclass_of_rows(shards: Shards, rows: int, classes: int, each: int) -> np.ndarray:
    passes = partial(read_batches, shards.of("train"), single_labels)
    centres = finer.subclass_centres(passes, classes, each)
    labels = np.zeros(rows, np.int64)
    for table, features in map(shards.read, shards.pieces):
        labels[table["row"].to_numpy()] = finer.subclasses(centres, features, single_labels(table))
    return labels


def _select(shards: Shards, sizes: np.ndarray, settings: FtdgSettings, seed: int) -> list[int]:
    batches = read_batches(shards, single_labels)
    examples = finer.first_rows(batches, len(sizes), _EXAMPLES_PER_CLASS)
    return select_classes(examples, sizes, settings, seed)


def _copy_kept(
    folder: Location, kept: np.ndarray, out: Location, piece: Piece
) -> tuple[Piece, int] | None:
    table = pq.ParquetFile((folder / piece.file).open()).read()
    table = table.filter(kept[single_labels(table)])
    if not len(table):
        return None
    return piece._replace(stop=len(table)), write_shard(out / piece.file, table)
