"""A frozen representation: networks whose features are normalised and concatenated."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from PIL import Image
from torch import nn

from univ_ray.data.contents import pixel_max_of
from univ_ray.data.images import View, upright_rgb
from univ_ray.data.samples import Samples
from univ_ray.data.shards import fuse
from univ_ray.models.devices import as_input, autocast, on_device, upload
from univ_ray.models.folding import folded
from univ_ray.models.names import is_saved_model, members, resolve
from univ_ray.models.network import Network
from univ_ray.models.spec import ModelSpec
from univ_ray.models.winograd import with_winograd
from univ_ray.storage import Location

# A batch's activations stay near the CPU's cache; a GPU wants far more at once.
_BATCH_PIXELS = {"cpu": 2**18, "cuda": 2**24}


@dataclass(frozen=True)
class Preprocess:
    """Turns an image, its file or its bytes into a 3 x size x size tensor in [0, 1].

    Where fused networks see different views, it gives a tuple with a tensor for each.
    """

    views: list[View]

    def __call__(
        self, image: Image.Image | bytes | str | os.PathLike[str]
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        tensors = tuple(as_input(torch.from_numpy(one)[None])[0] for one in self.pixels(image))
        return tensors[0] if len(tensors) == 1 else tensors

    def pixels(self, image: Image.Image | bytes | str | os.PathLike[str]) -> list[np.ndarray]:
        """Cut each view out of the image, as uint8."""
        if isinstance(image, Image.Image):
            return [view.cut(upright_rgb(image, view.pixel_max)) for view in self.views]
        content = image if isinstance(image, bytes) else Location.of(image).read_bytes()
        return [view.read(content) for view in self.views]


class Representation(nn.Module):
    def __init__(
        self, networks: Sequence[Network], normalize: bool, pixel_max: float | None = None
    ) -> None:
        super().__init__()
        self.networks = cast(list[Network], nn.ModuleList(networks))
        self.normalize = normalize
        self.pixel_max = pixel_max
        views = [network.spec.view.ranged(pixel_max) for network in networks]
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
        return cls(networks, spec.normalize, spec.pixel_max)

    def for_inference(self, device: torch.device) -> Representation:
        """Make a copy that gives the same features, sooner. It is not to be saved or trained."""
        faster = [folded(network, network.spec.view.size) for network in self.networks]
        if device.type == "cpu":
            faster = [with_winograd(network) for network in faster]
        return on_device(Representation(faster, self.normalize, self.pixel_max), device)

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
        return features

    @torch.inference_mode()
    def in_batches(
        self,
        compute: Callable[..., Sequence[torch.Tensor]],
        inputs: Sequence[np.ndarray],
        precision: str,
    ) -> list[np.ndarray]:
        """Call `compute` on the device, with as many rows of each input as suit it."""
        device = next(self.buffers()).device
        step = max(1, _BATCH_PIXELS[device.type] // max(view.size for view in self.views) ** 2)
        outputs = []
        start = 0
        while start < len(inputs[0]):
            try:
                with autocast(device, precision):
                    batch = [upload(one[start : start + step], device) for one in inputs]
                    outputs.append(compute(*batch))
                start += step
            except torch.OutOfMemoryError:  # No setting holds this batch size, so it adapts.
                if not (step := min(step, len(inputs[0]) - start) // 2):
                    raise
        return [torch.cat(batches).cpu().numpy() for batches in zip(*outputs, strict=True)]


def open_model(
    name: str, images: Samples | None = None, pixel_max: float | None = None
) -> Representation:
    """Open a saved model's folder, a pretrained model or a descriptor, or several joined by `+`.

    A descriptor that names no data set of its own learns its vocabulary from `images`. Deep
    images' white is `pixel_max`, else a saved model's, else what suits `images`.
    """
    networks, normalize = resolve(name, images)
    saved = (ModelSpec.read(Location.of(part)) for part in members(name) if is_saved_model(part))
    pixel_max = pixel_max or next((spec.pixel_max for spec in saved if spec.pixel_max), None)
    if images and not pixel_max:
        pixel_max = pixel_max_of(images)
    return Representation([network.load() for network in networks], normalize, pixel_max)
