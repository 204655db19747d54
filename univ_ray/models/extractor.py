"""Feature extraction in one process: the set-up that every stage and command shares."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import torch

from univ_ray.data.images import central
from univ_ray.data.reading import Part, read_views
from univ_ray.errors import StageError, some
from univ_ray.models.devices import as_input, has_bf16
from univ_ray.models.int8 import Session
from univ_ray.models.network import Network
from univ_ray.models.representation import Representation, open_model
from univ_ray.models.spec import Cut, Reading, ReadOut
from univ_ray.models.trunk import Top, stored_output
from univ_ray.storage import Location


class Extractor:
    """A model, made ready for inference on a device. A stage's folder gives raw features."""

    def __init__(
        self,
        model: Representation | Location,
        device: str,
        precision: str,
        readout: ReadOut | None = None,
        graph: bytes | None = None,
    ) -> None:
        """`graph` is the model in int8, which then computes the features."""
        if isinstance(model, Location):
            network = Network.load(model)
            if readout:
                network.read_out(readout)
            model = Representation([network], normalize=False)
        self.model = model.for_inference(torch.device(device))
        automatic = "bf16" if has_bf16(torch.device(device)) else "fp32"
        self.precision = automatic if precision in ("auto", "int8") else precision
        self._session = Session(graph, torch.get_num_threads()) if graph else None
        if graph:
            self.precision = "int8"

    def of_pixels(self, images: np.ndarray) -> np.ndarray:
        """Embed the centres of stored images, uint8 n x side x side x 3."""
        (view,) = self.model.views
        return self.embed([central(images, view.size)])

    def of_files(self, root: Location, rows: pa.Table, threads: int = 1) -> Part:
        """Read and embed the images that these rows list."""
        kept, images, skipped = read_views(root, rows, self.model.views, threads)
        if not images:
            return [], np.empty((0, self.model.width), np.float32), skipped
        return kept["id"].to_pylist(), self.embed(images), skipped

    def layer_by_layer(self, images: np.ndarray, cut: Cut | None, mirror: bool) -> list[np.ndarray]:
        """Compute the features, the read-out's raw parts and, with a cut, the trunk's output."""
        (network,) = self.model.networks

        def compute(pixels: torch.Tensor) -> list[torch.Tensor]:
            inputs = as_input(pixels.flip(2) if mirror else pixels)
            with stored_output(network, [cut.layer] if cut else []) as maps:
                parts = network.raw_parts(inputs)
            return [parts[0], torch.cat(parts, 1), *maps]

        centres = central(images, network.spec.view.size)
        return list(map(self._checked, self.model.in_batches(compute, [centres], self.precision)))

    def of_maps(self, maps: np.ndarray, cut: Cut) -> np.ndarray:
        """Compute the features from the trunk's stored output."""
        top = Top(self.model.networks[0], cut)
        (features,) = self.model.in_batches(lambda own: [top(own).float()], [maps], self.precision)
        return self._checked(features)

    def embed(self, images: Sequence[np.ndarray]) -> np.ndarray:
        if self._session:
            return self._checked(self._session.embed(images))
        return self._checked(self.model.embed(images, self.precision))

    def _checked(self, features: np.ndarray) -> np.ndarray:
        if not np.isfinite(features).all():
            backbones = some(network.spec.backbone for network in self.model.networks)
            raise StageError(
                f"the features of {backbones} are not finite in {self.precision}. Its weights are "
                "damaged, or its training diverged."
            )
        return features


def local_extractor(model: str, reading: Reading) -> Extractor:
    """Make a named model ready on this machine's GPU, or else on its CPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Extractor(open_model(model, None, reading.pixel_max), device, reading.precision)
