"""Decoding any image file to upright 8-bit RGB, and cutting it to a network's input."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

# Formats that Pillow cannot decode are here too, so that such files are listed, not overlooked.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
_DECODERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
MAX_PIXELS = 175_000_000
_LONGEST = 2  # times the short side
_USUAL_MAXIMA = (1, 4, 16, 255, 1023, 4095, 16383, 65535)
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B"}

ArrayT = TypeVar("ArrayT", bound=Any)  # of NumPy or of torch


class UnreadableImage(ValueError):
    """An image that cannot be decoded. The message is the reason."""


@dataclass(frozen=True)
class View:
    """Resize the short side to `resize` (both sides if `squash`), then keep the central `size`."""

    size: int
    resize: int
    interpolation: str = "bicubic"
    squash: bool = False
    always_keyed = "interpolation squash"

    def ranged(self, pixel_max: float | None) -> View:
        """Give this view for deep images in which `pixel_max` is white."""
        fields = self.size, self.resize, self.interpolation, self.squash
        return _RangedView(*fields, pixel_max) if pixel_max else self

    @property
    def pixel_max(self) -> float | None:
        return getattr(self, "white", None)

    def read(self, content: bytes) -> np.ndarray:
        # Twice the needed size keeps JPEG's fast scaled decoding from changing the result visibly.
        return self.cut(decode(content, 2 * self.resize, self.pixel_max))

    def read_whole(self, content: bytes) -> np.ndarray:
        """Resize the short side and keep the long one, up to a panorama's middle."""
        image = decode(content, 2 * self.resize, self.pixel_max)
        short = min(image.size)
        width, height = (
            min(side * self.resize // short, _LONGEST * self.resize) for side in image.size
        )
        return np.array(ImageOps.fit(image, (width, height), self._resample))

    @property
    def _resample(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def cut(self, image: Image.Image) -> np.ndarray:
        """Resize and crop to size x size x 3 uint8, rounding sizes and offsets as torchvision.

        As there, a side that is resized to less than `size` is padded with black.
        """
        corners, lengths = [], []
        for side in image.size:
            resized = self.resize if self.squash else self.resize * side // min(image.size)
            kept = min(self.size, resized)
            start = round((resized - kept) / 2)
            corners.append((start * side / resized, (start + kept) * side / resized))
            lengths.append(kept)
        (left, right), (top, bottom) = corners
        width, height = lengths
        image = image.resize((width, height), self._resample, (left, top, right, bottom))
        if image.size != (self.size, self.size):
            x, y = (-((self.size - length) // 2) for length in lengths)
            image = image.crop((x, y, x + self.size, y + self.size))
        return np.array(image)


@dataclass(frozen=True)
class _RangedView(View):
    white: float = 0  # It belongs to a data set, so a network's own view leaves it out.


def central(images: ArrayT, size: int) -> ArrayT:
    """Crop n x side x side x 3 to its centre, dropping the margin that a source is stored with."""
    start = round((images.shape[1] - size) / 2)
    return images[:, start : start + size, start : start + size]


def square_of(image: ArrayT, place: float = 0.5) -> ArrayT:
    """Crop height x width x 3 to a square, at a `place` from 0 to 1 along its long side."""
    side = min(image.shape[:2])
    top, left = (round((length - side) * place) for length in image.shape[:2])
    return image[top : top + side, left : left + side]


@functools.cache
def decoders() -> tuple[str, ...]:
    """Name the formats that may be decoded. HEIC is among them if its extra is installed."""
    try:
        import pillow_heif
    except ImportError:
        return _DECODERS
    pillow_heif.register_heif_opener()
    return (*_DECODERS, "HEIF")


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def decode(
    content: bytes, at_least: int | None = None, pixel_max: float | None = None
) -> Image.Image:
    """Decode by content. With `at_least`, a large JPEG may come back smaller, down to that side."""
    with _opened(content, at_least) as image:
        if pixel_max and _is_deep_colour(image):
            return _to_eight_bits(_deep_colour(content), pixel_max)
        return upright_rgb(image, pixel_max)


def peak_of(content: bytes) -> float | None:
    """Find the brightest value of a 16-bit or floating-point image, a few stray pixels aside."""
    with _opened(content) as image:
        if not (_is_deep_grey(image) or _is_deep_colour(image)):
            return None
        return _peak(np.asarray(image) if _is_deep_grey(image) else _deep_colour(content))


def usual_maximum(peak: float) -> float:
    """Choose the value for white: the least usual one that the peak hardly exceeds."""
    return next((top for top in _USUAL_MAXIMA if peak <= 1.25 * top), peak)


@contextlib.contextmanager
def _opened(content: bytes, at_least: int | None = None) -> Iterator[Image.Image]:
    if not content:
        raise UnreadableImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=decoders())
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            yield image
    except UnidentifiedImageError:
        if re.match(rb"ftyp(hei|hev|mif1)", content[4:]) and "HEIF" not in decoders():
            raise UnreadableImage("HEIC needs the `heic` extra: pip install pillow-heif") from None
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadableImage(f"damaged: {error}") from None


def upright_rgb(image: Image.Image, pixel_max: float | None = None) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if _is_deep_grey(image):
        values = np.asarray(image)
        # A floating-point file does not state its range.
        own = usual_maximum(_peak(values)) if image.mode == "F" else 65535
        image = _to_eight_bits(values, pixel_max or own)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_deep_colour(image: Image.Image) -> bool:
    return any(re.search("RGB;16[BLN]", str(tile.args)) for tile in getattr(image, "tile", []))


def _deep_colour(content: bytes) -> np.ndarray:
    """Pillow keeps only the high byte of 16-bit colour, so decode again for the other one."""

    def swapped(args: Any) -> Any:
        """A decoder's arguments are its mode, or begin with it."""
        if isinstance(args, str):
            return args[:-3] + _OTHER_BYTE[args[-3:]]
        return swapped(args[0]), *args[1:]

    high, low = (Image.open(io.BytesIO(content)) for _ in range(2))
    for index, tile in enumerate(low.tile):
        low.tile[index] = tile._replace(args=swapped(tile.args))
    upper, lower = (np.asarray(ImageOps.exif_transpose(one), np.uint16) for one in (high, low))
    return upper << 8 | lower


def _peak(values: np.ndarray) -> float:
    finite = values[np.isfinite(values)]
    return float(np.quantile(finite, 0.995)) if finite.size else 0.0


def _to_eight_bits(values: np.ndarray, white: float) -> Image.Image:
    """Pillow's own conversion clips everything above 255 to white."""
    scaled = np.nan_to_num(values.astype(np.float32)).clip(0, white) * (255 / white)
    return Image.fromarray(scaled.round().astype(np.uint8))
