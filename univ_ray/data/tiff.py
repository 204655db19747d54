"""Reading the pages, planes and bands of a scientific TIFF file, with tifffile."""

from __future__ import annotations

import io
import math
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageSequence

from univ_ray.data.pixel_scale import PixelScale

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
BAND_QUESTION = "Choose three for red, green and blue, as in bands=[4,3,2]"
_OTHER_COLOUR_SPACES = (3, 5, 6, 8)  # palette, CMYK, YCbCr and CIELAB, as TIFF numbers them


class BandError(ValueError):
    """A file's bands cannot be made into three channels unless the user chooses among them."""


class Bands(NamedTuple):
    values: np.ndarray  # height x width x 3, in the file's own type
    alpha: np.ndarray | None
    total: int  # of the file's bands, over all its pages
    orientation: int  # as in EXIF


def read_bands(content: bytes, scale: PixelScale, max_pixels: int) -> Bands | None:
    """Read the bands that `scale` chooses. Return None for an ordinary 8-bit picture."""
    import tifffile

    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page: Any = file.pages.first
        size = page.imagelength, page.imagewidth
        # Thumbnails and the smaller levels of a pyramid are other series, of other sizes.
        stacks = [series for series in file.series if _plane_size(series) == size]
        count = sum(series.size for series in stacks) // math.prod(size)
        if math.prod(size) > max_pixels or count * math.prod(size) > 4 * max_pixels:
            raise Image.DecompressionBombError
        samples = page.samplesperpixel
        count = min(count, samples * (scale.pages or count))
        is_grey = page.photometric in (0, 1)
        has_alpha = count == samples == (2 if is_grey else 4) and page.extrasamples in ((1,), (2,))
        # In ImageJ's stacks, a palette only tints the measured values for display.
        needs_converting = page.photometric in _OTHER_COLOUR_SPACES
        needs_converting &= not (file.is_imagej and count > samples)
        is_eight_bit = page.bitspersample <= 8 and page.dtype.kind in "bu"
        is_picture = is_eight_bit and samples == (1 if is_grey else 3) + has_alpha
        if count == samples and (is_picture or needs_converting) and not scale.bands:
            return None
        if needs_converting:
            planes = _rgb_planes(content)[: 3 * count // samples]
            count, samples, has_alpha, orientation = len(planes), 3, False, 1
        else:
            planes = np.concatenate([_planes(series) for series in stacks])[:count]
            orientation = int(page.tags.valueof("Orientation", 1))
    if planes.dtype == bool:
        planes = planes * np.uint8(255)
    if page.photometric == 0 and planes.dtype.kind == "u":  # Zero is white.
        planes = np.iinfo(planes.dtype).max - planes
    last_wanted = max((last for _, last in scale.bands), default=0)
    if 0 < last_wanted <= count:
        chosen = [planes[first - 1 : last].mean(0) for first, last in scale.bands]
        return Bands(as_three_channels(np.array(chosen, planes.dtype)), None, count, orientation)
    alpha = planes[-1] if has_alpha else None
    colours = 3 if count == samples and not is_grey else count - has_alpha
    if last_wanted and count - has_alpha > 3:
        raise BandError(f"it has only {count} bands, and no band {last_wanted}. {BAND_QUESTION}")
    if colours > 3:
        raise BandError(
            f"it has {count} bands or pages. {BAND_QUESTION}, or average them with bands=1-{count}"
        )
    return Bands(as_three_channels(planes[:colours]), alpha, count - has_alpha, orientation)


def as_three_channels(planes: np.ndarray) -> np.ndarray:
    """Turn 1, 2 or 3 planes into height x width x 3. The last one fills the other channels."""
    return np.stack([planes[min(channel, len(planes) - 1)] for channel in range(3)], axis=-1)


def is_transparency(alpha: np.ndarray) -> bool:
    """Tell real alpha from the infrared band that satellite images often store under that name.

    Real alpha is fully opaque somewhere, and mostly either that or fully clear.
    """
    if alpha.dtype.kind != "u":
        return False
    is_opaque = alpha == np.iinfo(alpha.dtype).max
    return bool(is_opaque.any() and np.mean(is_opaque | (alpha == 0)) >= 0.5)


def _rgb_planes(content: bytes) -> np.ndarray:
    """Convert the full-size pages to upright RGB with Pillow: planes x height x width."""
    image = Image.open(io.BytesIO(content), formats=["TIFF"])
    size = image.size
    pages = (page.convert("RGB") for page in ImageSequence.Iterator(image) if page.size == size)
    return np.concatenate([np.moveaxis(np.asarray(page), -1, 0) for page in pages])


def _plane_size(series: Any) -> tuple[int, ...]:
    return tuple(series.shape[series.axes.index(axis)] for axis in "YX" if axis in series.axes)


def _planes(series: Any) -> np.ndarray:
    """Read a series as planes x height x width, whatever the order of its axes."""
    axes = [series.axes.index(axis) for axis in "YX"]
    return np.moveaxis(series.asarray(), axes, [-2, -1]).reshape(-1, *_plane_size(series))
