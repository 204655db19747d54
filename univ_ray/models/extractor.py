"""Feature extraction in one process: the set-up that every stage and command shares."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from univ_ray.data.images import central
from univ_ray.data.reading import Part, read_views
from univ_ray.errors import StageError, some
from univ_ray.models.devices import has_bf16
from univ_ray.models.network import Network
from univ_ray.models.representation import Representation
from univ_ray.storage import Location


class Extractor:
    """A model, made ready for inference on a device. A stage's folder gives raw features."""

    def __init__(self, model: Representation | Location, device: str, precision: str) -> None:
        if isinstance(model, Location):
            model = Representation([Network.load(model)], normalize=False)
        self.model = model.for_inference(torch.device(device))
        automatic = "bf16" if has_bf16(torch.device(device)) else "fp32"
        self.precision = automatic if precision == "auto" else precision

    def of_pixels(self, images: np.ndarray) -> np.ndarray:
        """Embed the centres of stored images, uint8 n x side x side x 3."""
        (view,) = self.model.views
        return self._embed([central(images, view.size)])

    def of_files(self, root: Location, rows: pa.Table) -> Part:
        """Read and embed the images that these rows list."""
        kept, images, skipped = read_views(root, rows, self.model.views)
        if not images:
            return [], np.empty((0, self.model.width), np.float32), skipped
        return kept["id"].to_pylist(), self._embed(images), skipped

    def _embed(self, images: Sequence[np.ndarray]) -> np.ndarray:
        features = self.model.embed(images, self.precision)
        if not np.isfinite(features).all():
            backbones = some(network.spec.backbone for network in self.model.networks)  # type: ignore[union-attr]
            raise StageError(
                f"the features of {backbones} are not finite in {self.precision}. Its weights are "
                "damaged, or its training diverged."
            )
        return features
