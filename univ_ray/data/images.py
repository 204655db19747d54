"""Decoding any image file to upright 8-bit RGB, and cutting it to a network's input."""

from __future__ import annotations

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from univ_ray.data import tiff
from univ_ray.data.pixel_scale import PixelScale, value_range

# Formats that Pillow cannot decode are here too, so that such files are listed, not overlooked.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif", ".heic", ".heif", ".jxl"),
)
_DECODERS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "JPEG2000", "AVIF")
MAX_PIXELS = 175_000_000
_PNG_SIGNATURE, _PNG_BIT_DEPTH_AT = b"\x89PNG", 24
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

    def uncropped(self) -> View:
        """Return the view of the same size that shows the whole image, squashed to a square."""
        return View(self.size, self.size, self.interpolation, squash=True)

    def with_scale(self, scale: PixelScale | None) -> View:
        """Return this view with a data set's `PixelScale`, which `read` then applies."""
        fields = self.size, self.resize, self.interpolation, self.squash
        return _ScaledView(*fields, scale) if scale else self

    @property
    def pixel_scale(self) -> PixelScale | None:
        return getattr(self, "scale", None)

    def read(self, content: bytes) -> np.ndarray:
        """Decode a file, and cut this view out of it."""
        # Twice the needed size keeps JPEG's fast scaled decoding from changing the result visibly.
        return self.cut(decode(content, 2 * self.resize, self.pixel_scale))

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
class _ScaledView(View):
    scale: PixelScale | None = None  # It belongs to a data set, so a network's view has none.


def central(images: ArrayT, size: int) -> ArrayT:
    """Crop n x side x side x 3 to its centre, dropping the margin that a source is stored with."""
    start = round((images.shape[1] - size) / 2)
    return images[:, start : start + size, start : start + size]


def square_of(image: ArrayT) -> ArrayT:
    """Crop height x width x 3 to its central square."""
    side = min(image.shape[:2])
    top, left = (round((length - side) / 2) for length in image.shape[:2])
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


class Decoded(NamedTuple):
    """A decoded image, and what a data set's `PixelScale` is chosen from."""

    image: Image.Image
    values: np.ndarray | None = None  # before scaling, unless it is an ordinary 8-bit picture
    bands: int = 0  # of a scientific TIFF file

    @property
    def value_range(self) -> np.ndarray | None:
        is_deep = self.values is not None and self.values.dtype != np.uint8
        return value_range(self.values) if self.values is not None and is_deep else None


def decode(
    content: bytes, at_least: int | None = None, scale: PixelScale | None = None
) -> Image.Image:
    """Decode a file of any format to upright 8-bit RGB.

    With `at_least`, a large JPEG file may come back smaller, down to that side. Without a `scale`,
    a 16-bit or floating-point image is scaled by its own values.
    """
    return decode_with_values(content, at_least, scale).image


def decode_with_values(
    content: bytes, at_least: int | None = None, scale: PixelScale | None = None
) -> Decoded:
    """Decode as `decode` does, and also return a scientific image's unscaled values."""
    scale = scale or PixelScale()
    with _decoding(content):
        is_tiff = content.startswith(tiff.SIGNATURES)
        if is_tiff and (bands := tiff.read_bands(content, scale, MAX_PIXELS)):
            image = _from_values(bands.values, bands.alpha, bands.orientation, scale)
            return Decoded(image, bands.values, bands.total)
        image = Image.open(io.BytesIO(content), formats=decoders())
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if content.startswith(_PNG_SIGNATURE) and content[_PNG_BIT_DEPTH_AT] == 16:
            return _from_array(_png_values(content), _orientation(image), scale)
        if _is_deep_grey(image):
            return _from_array(np.asarray(image), _orientation(image), scale)
        has_alpha = is_tiff and image.mode in ("RGBA", "LA")
        if has_alpha and not tiff.is_transparency(np.asarray(image.getchannel("A"))):
            image = image.convert(image.mode.removesuffix("A"))
        if at_least:
            image.draft(None, (at_least, at_least))
        return Decoded(upright_rgb(image))


def upright_rgb(image: Image.Image, scale: PixelScale | None = None) -> Image.Image:
    """Apply a Pillow image's EXIF orientation, put it on white, and convert it to 8-bit RGB."""
    if _is_deep_grey(image):
        return _from_array(np.asarray(image), _orientation(image), scale or PixelScale()).image
    image = ImageOps.exif_transpose(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


@contextlib.contextmanager
def _decoding(content: bytes) -> Iterator[None]:
    """Turn whatever a decoder raises into an `UnreadableImage` with the reason."""
    if not content:
        raise UnreadableImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except UnidentifiedImageError:
        if re.match(rb"ftyp(hei|hev|mif1)", content[4:]) and "HEIF" not in decoders():
            raise UnreadableImage("HEIC needs the `heic` extra: pip install pillow-heif") from None
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except ModuleNotFoundError as error:  # A served model has few packages.
        raise UnreadableImage(f"this kind of file needs: pip install {error.name}") from None
    except tiff.BandError as error:
        raise UnreadableImage(str(error)) from None
    except Exception as error:  # The decoders raise many types on damaged files.
        raise UnreadableImage(f"damaged: {error}") from None


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def _png_values(content: bytes) -> np.ndarray:
    import imagecodecs  # Pillow keeps only the high byte of 16-bit colour.

    return imagecodecs.png_decode(content)


def _from_array(array: np.ndarray, orientation: int, scale: PixelScale) -> Decoded:
    """Convert grey or RGB values, with or without alpha, as height x width x channels."""
    planes = np.moveaxis(np.atleast_3d(array), -1, 0)
    has_alpha = len(planes) in (2, 4)
    values = tiff.as_three_channels(planes[: len(planes) - has_alpha])
    alpha = planes[-1] if has_alpha else None
    return Decoded(_from_values(values, alpha, orientation, scale), values)


def _from_values(
    values: np.ndarray, alpha: np.ndarray | None, orientation: int, scale: PixelScale
) -> Image.Image:
    image = Image.fromarray(scale.to_eight_bits(values))
    if alpha is not None and tiff.is_transparency(alpha):
        image.putalpha(Image.fromarray((alpha // (alpha.max() // 255)).astype(np.uint8)))
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return upright_rgb(image)
