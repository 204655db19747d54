"""Images paired with their captions, as the workers of image-text retrieval find them."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.shards import Shards
from univ_ray.evaluation.metrics import Grouping
from univ_ray.evaluation.outcome import Scored
from univ_ray.storage import Location


@dataclass(frozen=True)
class Pairs:
    """The features of images, and the folder with those of their captions."""

    images: Shards
    texts: Location
    ids: pa.Array
    starts: np.ndarray  # image i of `ids` has the captions from starts[i] to starts[i + 1]
    score_on: str
    grouping: Grouping | None  # of that split

    def of_split(self, split: str) -> tuple[np.ndarray, np.ndarray]:
        """Read a split's image features, and the images' positions in `ids`."""
        rows, features = self.images.of(split).read_all()
        return features, self.positions(rows)

    def positions(self, rows: pa.Table) -> np.ndarray:
        return pc.index_in(rows["id"], self.ids).to_numpy().astype(np.int64)

    def captions(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give the numbers of those images' captions, and which of the images each belongs to."""
        per_image = [np.arange(*self.starts[position : position + 2]) for position in positions]
        owners = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        return np.concatenate(per_image), owners


@dataclass(frozen=True, kw_only=True)
class ScoredSpace(Scored):
    image_branch: dict[str, int | bool]  # the arguments of its `Branch`
