"""Holding a spec's view, mean and std to what a model's own library does with a picture."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from PIL import Image

from univ_ray.data.images import View

Transform = Callable[[Image.Image], torch.Tensor]  # to 3 x height x width, as the model takes it

RGB = (0, 1, 2)
_WIDTH, _HEIGHT = 480, 360
_RAMPS = 3  # along each side of the picture


class Unsupported(Exception):
    """A model whose own features cannot be reproduced. The message is the reason."""


def picture() -> Image.Image:
    """Draw ramps across, down and aslant, so that a difference in colour measures one in place."""
    across, down = np.meshgrid(np.linspace(0, _RAMPS, _WIDTH), np.linspace(0, _RAMPS, _HEIGHT))
    phases = np.stack([across, down, (across + down) / 2], axis=2)
    return Image.fromarray((255 * np.abs(phases % 2 - 1)).round().astype(np.uint8))


def colour_map(transform: Transform) -> tuple[list[float], list[float], list[int]]:
    """Measure the mean and std that it applies to red, green and blue, and their order."""
    colours = ("black", "red", "lime", "blue")
    outputs = torch.stack([transform(Image.new("RGB", (64, 64), colour)) for colour in colours])
    if outputs.ndim != 4 or outputs.shape[1] != 3:
        raise Unsupported("its input is not one RGB image")
    centres = outputs[:, :, outputs.shape[2] // 2, outputs.shape[3] // 2].double().numpy()
    gains = centres[1:] - centres[0]
    order = np.abs(gains).argmax(0)
    places = np.argsort(order)
    std = 1 / gains[RGB, places]
    return _rounded(-centres[0, places] * std), _rounded(std), order.tolist()


def _rounded(values: np.ndarray) -> list[float]:
    """Round off float32's noise, which would make cache keys differ between machines."""
    return [float(f"{value:.5g}") + 0 for value in values]


def matching_view(
    transform: Transform,
    views: Iterable[View],
    mean: Sequence[float],
    std: Sequence[float],
    order: Sequence[int] = RGB,
) -> View:
    """Find the first of the views that, with this normalisation, does what the transform does."""
    image = picture()
    theirs = transform(image).permute(1, 2, 0).numpy()
    pixels = theirs[..., np.argsort(order)] * std + mean
    for view in views:
        ours = view.cut(image) / 255
        # Libraries round a crop's offset differently, which moves it by a pixel.
        tolerance = _RAMPS * (1.25 / view.resize + 1 / _HEIGHT)
        if ours.shape == pixels.shape and np.abs(ours - pixels).max() <= tolerance:
            return view
    raise Unsupported(
        "its own preprocessing is not a resize, a square central crop and a scaling of each "
        f"colour (it turns {_WIDTH} x {_HEIGHT} pixels into {theirs.shape[1]} x {theirs.shape[0]})"
    )
