"""A frozen representation: networks whose features are normalised and concatenated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import nn

from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.image_objects import open_image
from univ_ray.data.images import View, upright_rgb
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.samples import Samples
from univ_ray.data.shards import fuse
from univ_ray.errors import InputError
from univ_ray.models.devices import as_input, autocast, on_device, upload
from univ_ray.models.folding import fold_batch_norm
from univ_ray.models.names import is_saved_model, members, resolve
from univ_ray.models.network import Network
from univ_ray.models.spec import ModelSpec
from univ_ray.models.winograd import with_winograd
from univ_ray.storage import Location

# A batch's activations stay near the CPU's cache; a GPU wants far more at once.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}


@dataclass(frozen=True)
class Preprocess:
    """Turns an image into a 3 x size x size tensor in [0, 1].

    The image is a path, bytes, a Pillow image, an array or a tensor. Where fused networks see
    different views, the result is a tuple with a tensor for each.
    """

    views: list[View]

    def __call__(self, image: Any) -> torch.Tensor | tuple[torch.Tensor, ...]:
        tensors = tuple(as_input(torch.from_numpy(view)[None])[0] for view in self.pixels(image))
        return tensors[0] if len(tensors) == 1 else tensors

    def pixels(self, image: Any) -> list[np.ndarray]:
        """Return each view of the image, as size x size x 3 uint8."""
        opened = open_image(image, is_photo=self.views[0].pixel_scale is None)
        if isinstance(opened, bytes):
            return [view.read(opened) for view in self.views]
        picture = upright_rgb(opened)
        return [view.cut(picture) for view in self.views]


class Representation(nn.Module):
    """One or more networks, whose features are concatenated and, if `normalize`, rescaled."""

    def __init__(
        self, networks: Sequence[Network], normalize: bool, pixel_scale: PixelScale | None = None
    ) -> None:
        super().__init__()
        self.networks = cast(list[Network], nn.ModuleList(networks))
        self.normalize = normalize
        self.pixel_scale = pixel_scale
        views = [network.spec.view.with_scale(pixel_scale) for network in networks]
        self.views = list(dict.fromkeys(views))
        self.view_of = list(map(self.views.index, views))
        self.width = sum(network.width for network in networks)
        self.is_sparse = any(network.spec.is_sparse for network in networks)
        self.preprocess = Preprocess(self.views)
        self.eval()

    @classmethod
    def load(cls, folder: Location) -> Representation:
        spec = ModelSpec.of_networks(folder)
        networks = [Network.load(folder, index) for index in range(len(spec.networks))]
        return cls(networks, spec.normalize, spec.pixel_scale)

    def with_scale(self, pixel_scale: PixelScale | None) -> Representation:
        """Return the same networks, for scientific images of another scale."""
        return Representation(self.networks, self.normalize, pixel_scale)

    def for_inference(self, device: torch.device) -> Representation:
        """Return a faster copy on the device, for inference only: it cannot be saved or trained."""
        faster = [fold_batch_norm(network, network.spec.view.size) for network in self.networks]
        if device.type == "cpu":
            faster = [with_winograd(network) for network in faster]
        return on_device(Representation(faster, self.normalize, self.pixel_scale), device)

    def forward(self, images: torch.Tensor | Sequence[torch.Tensor]) -> torch.Tensor:
        inputs = [images] if isinstance(images, torch.Tensor) else images
        pairs = zip(self.networks, self.view_of, strict=True)
        features = [network(inputs[view]).float() for network, view in pairs]
        return fuse(features, self.normalize, torch)

    def embed(self, images: Sequence[np.ndarray], precision: str = "fp32") -> np.ndarray:
        """Compute the features of uint8 images, n x size x size x 3, given once for each view."""
        (features,) = self.in_batches(
            lambda *views: [self([as_input(view) for view in views])], images, precision
        )
        return features.cpu().numpy()

    @torch.inference_mode()
    def in_batches(
        self,
        compute: Callable[..., Sequence[torch.Tensor]],
        inputs: Sequence[np.ndarray],
        precision: str,
    ) -> list[torch.Tensor]:
        """Run `compute` on batches of the inputs, and join each of its outputs on the device."""
        device = next(self.buffers()).device
        step = max(1, _BATCH_PIXELS[device.type] // max(view.size for view in self.views) ** 2)
        outputs = []
        start = 0
        while start < len(inputs[0]):
            try:
                with autocast(device, precision):
                    batch = [upload(rows[start : start + step], device) for rows in inputs]
                    outputs.append(compute(*batch))
                start += step
            except torch.OutOfMemoryError:  # No setting holds this batch size, so it adapts.
                if not (step := min(step, len(inputs[0]) - start) // 2):
                    raise
        return [torch.cat(batches) for batches in zip(*outputs, strict=True)]


def open_model(
    name: str, images: Samples | None = None, pixel_scale: PixelScale | None = None
) -> Representation:
    """Open a saved model's folder, a pretrained model or a descriptor, or several joined by `+`.

    A descriptor that names no data set of its own learns its vocabulary from `images`. The scale
    of scientific images is the given one, else a saved model's, else what suits `images`.
    """
    networks, normalize = resolve(name, images)
    saved = (ModelSpec.read(Location.of(part)) for part in members(name) if is_saved_model(part))
    pixel_scale = pixel_scale or next(
        (spec.pixel_scale for spec in saved if spec.pixel_scale), None
    )
    if images and not (pixel_scale and pixel_scale.white):
        pixel_scale = choose_pixel_scale(images, pixel_scale)
    return Representation([network.load() for network in networks], normalize, pixel_scale)


def choose_device(given: str | torch.device | None) -> str:
    """Check a caller's device. Without one, take the GPU if there is one."""
    if given is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    available = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if str(given) not in available:
        raise InputError(f"device={str(given)!r} is not available. Choose from {available}.")
    return str(given)
