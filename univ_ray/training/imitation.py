"""What a student network learns to predict: the principal components of a teacher's features.

No label goes into them. So a student that has trained only on unlabelled images can be scored on
every labelled one.
"""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from univ_ray.data.shards import Shards
from univ_ray.models.features import Features, fuse_shards
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

UNIT = 256  # The components have a mean variance of one, and are stored as integers times this.
_MOST_COMPONENTS = 128
_SAMPLE_ROWS = 10_000  # of each set
_PROJECTION_FILE = "projection.safetensors"


@dataclass(frozen=True)
class StoredComponents:
    """A finished `TeacherComponents`, as a worker reads it."""

    folder: Location
    count: int

    def read_table(self, set_index: int) -> np.ndarray:
        """Return the components of a training set's images, by their `row`."""
        return np.load(io.BytesIO(_table_file(self.folder, set_index).read_bytes()))

    def read_projection(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean to subtract from the teacher's features, and the matrix to apply."""
        arrays = safetensors.numpy.load((self.folder / _PROJECTION_FILE).read_bytes())
        return arrays["mean"], arrays["matrix"]


class TeacherComponents(Stage[int]):
    """Reduces a teacher's features of some training sets. Its result counts the components.

    `features` has, for each set, those of each of the teacher's networks.
    """

    kind = "components"

    def __init__(self, features: Sequence[Sequence[Features]]) -> None:
        self.features = features
        self.teachers = [stage.network for stage in features[0]]
        needs = [stage for of_set in features for stage in of_set]
        super().__init__(needs[0].store, "the teacher's features", {"sets": len(features)}, needs)

    @property
    def stored(self) -> StoredComponents:
        return StoredComponents(self.folder, self.result)

    def run(self, plan: Plan) -> int:
        sets = [fuse_shards(of_set, normalize=False).of("train") for of_set in self.features]
        widths = [stage.codec.width for stage in self.features[0]]
        return run_remotely(plan, _reduce, sets, widths, self.folder)


def _reduce(sets: list[Shards], widths: list[int], folder: Location) -> int:
    sample = np.concatenate([shards.span(0, _SAMPLE_ROWS).read_all()[1] for shards in sets])
    mean = sample.mean(0)
    # Each network counts the same.
    spreads = np.sqrt(np.add.reduceat(sample.var(0), np.cumsum([0, *widths[:-1]])))
    scales = np.repeat(spreads.clip(min=1e-12), widths)
    scaled = (sample - mean) / scales
    variances, directions = np.linalg.eigh(scaled.T @ scaled / len(sample))
    count = min(_MOST_COMPONENTS, len(mean), len(sample))
    spread = np.sqrt(max(variances[-count:].mean(), 1e-12))
    matrix = np.ascontiguousarray(directions[:, -count:] / scales[:, None] / spread, np.float32)
    (folder / _PROJECTION_FILE).write_bytes(
        safetensors.numpy.save({"mean": mean, "matrix": matrix})
    )
    for index, shards in enumerate(sets):
        table = np.zeros((shards.listing()["row"].to_numpy().max() + 1, count), np.int16)
        for rows, features in map(shards.read, shards.pieces):
            components = UNIT * ((features - mean) @ matrix)
            table[rows["row"].to_numpy()] = components.round().clip(-(2**15), 2**15 - 1)
        np.save(content := io.BytesIO(), table)
        _table_file(folder, index).write_bytes(content.getvalue())
    return count


def _table_file(folder: Location, set_index: int) -> Location:
    return folder / f"set-{set_index}.npy"
