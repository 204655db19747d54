"""Feature extraction in one process: the set-up that every stage and command shares."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch

from univ_ray.data.images import central
from univ_ray.data.reading import Part, read_views
from univ_ray.errors import StageError, some
from univ_ray.models.bf16 import pack_for_bf16
from univ_ray.models.devices import as_input, autocast, has_bf16
from univ_ray.models.initialization import SkipRandomInit
from univ_ray.models.int8 import Session
from univ_ray.models.network import Network
from univ_ray.models.representation import Representation, open_model
from univ_ray.models.spec import Reading, ReadOut, SplitPoint
from univ_ray.models.split_point import TopBlocks, capture_activations
from univ_ray.storage import Location

_LENGTH_SCALE = 2**-24


def join_layers(layers: Sequence[torch.Tensor]) -> torch.Tensor:
    """Concatenate the layers at unit length, and then their lengths, scaled to next to nothing.

    So the check of int8, a cosine, is not decided by the layer with the largest values.
    """
    lengths = [layer.norm(dim=1, keepdim=True).clamp(min=1e-12) for layer in layers]
    units = [layer / length for layer, length in zip(layers, lengths, strict=True)]
    return torch.cat([*units, _LENGTH_SCALE * torch.cat(lengths, 1)], 1)


def load_quickly(folder: Location, readout: ReadOut | None = None) -> Network:
    """Load a network without drawing its weights first, which a training's seed would notice."""
    with SkipRandomInit():
        network = Network.load(folder)
    if readout:
        with autocast(torch.device("cpu")):  # It is run only for its shapes, and bf16 is faster.
            network.read_out(readout)
    return network


class Extractor:
    """A model, made ready for inference on a device. A stage's folder gives raw features.

    The methods that return tensors leave them on the device, and do not wait for it. Any thread
    can then `fetch` them.
    """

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
            model = Representation([load_quickly(model, readout)], normalize=False)
        self.model = model.for_inference(torch.device(device))
        automatic = "bf16" if has_bf16(torch.device(device)) else "fp32"
        self.precision = automatic if precision in ("auto", "int8") else precision
        self._session = Session(graph, torch.get_num_threads()) if graph else None
        if graph:
            self.precision = "int8"
        elif device == "cpu" and self.precision == automatic == "bf16":
            self.model = pack_for_bf16(self.model)

    def of_pixels(self, images: np.ndarray) -> np.ndarray:
        """Embed the centres of stored images, uint8 n x side x side x 3."""
        return self.fetch(self.from_pixels(images))[0]

    def from_pixels(self, images: np.ndarray) -> list[torch.Tensor]:
        """Compute the features of stored images."""
        (view,) = self.model.views
        centres = central(images, view.size)
        if self._session:
            return [torch.from_numpy(self._session.embed([centres]))]
        return self.model.in_batches(
            lambda pixels: [self.model([as_input(pixels)])], [centres], self.precision
        )

    def of_files(self, root: Location, rows: pa.Table, threads: int = 1) -> Part:
        """Read and embed the images that these rows list."""
        kept, images, skipped = read_views(root, rows, self.model.views, threads)
        if not images:
            return [], np.empty((0, self.model.width), np.float32), skipped
        return kept["id"].to_pylist(), self.embed(images), skipped

    def with_layers(
        self, images: np.ndarray, split_point: SplitPoint | None, mirror: bool
    ) -> list[torch.Tensor]:
        """Compute the features, the layers' pooled outputs and any split point's activations.

        The activations come as `capture_activations` gives them, followed by their scales.
        """
        (network,) = self.model.networks
        centres = central(images, network.spec.view.size)
        if self._session:
            joined, widths = self.embed([centres[:, :, ::-1] if mirror else centres]), self._widths
            units, lengths = np.split(joined, [sum(widths)], axis=1)
            restored = units * np.repeat(lengths / _LENGTH_SCALE, widths, axis=1)
            return [torch.from_numpy(restored[:, : widths[0]]), torch.from_numpy(restored)]
        captured = [split_point.layer] if split_point else []

        def compute(pixels: torch.Tensor) -> list[torch.Tensor]:
            inputs = as_input(pixels.flip(2) if mirror else pixels)
            with capture_activations(network, captured) as activations:
                layers = network.raw_parts(inputs)
            return [layers[0], torch.cat(layers, 1), *activations]

        return self.model.in_batches(compute, [centres], self.precision)

    def from_activations(
        self, activations: np.ndarray, split_point: SplitPoint
    ) -> list[torch.Tensor]:
        """Compute the features from cached activations, running only the top blocks."""
        top = TopBlocks(self.model.networks[0], split_point)
        return self.model.in_batches(
            lambda batch: [top(batch).float()], [activations], self.precision
        )

    def fetch(self, outputs: Sequence[torch.Tensor]) -> list[np.ndarray]:
        """Wait for the device, copy the outputs from it, and check them."""
        copies = [output.cpu() for output in outputs]
        # Not NumPy's test, which takes a millisecond for one image's activations in fp16.
        if not all(copy.isfinite().all() for copy in copies):
            backbones = some(network.spec.backbone for network in self.model.networks)
            cause = "Its weights are damaged, or its training diverged."
            if self.precision == "fp16":
                cause = "Its values may be too large for that. Set precision=auto."
            raise StageError(
                f"the features of {backbones} are not finite in {self.precision}. {cause}"
            )
        return [copy.numpy() for copy in copies]

    def embed(self, images: Sequence[np.ndarray]) -> np.ndarray:
        if self._session:
            features = self._session.embed(images)
        else:
            features = self.model.embed(images, self.precision)
        return self.fetch([torch.from_numpy(features)])[0]

    @cached_property
    def _widths(self) -> tuple[int, ...]:
        return self.model.networks[0].part_widths()


def local_extractor(model: str, reading: Reading) -> Extractor:
    """Make a named model ready on this machine's GPU, or else on its CPU."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return Extractor(open_model(model, None, reading.pixel_scale), device, reading.precision)
