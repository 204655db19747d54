"""Decoding any image file to upright 8-bit RGB, and cutting it to a network's input."""

import io
import warnings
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

    def read(self, content: bytes) -> np.ndarray:
        # Twice the needed size keeps JPEG's fast scaled decoding from changing the result visibly.
        return self.cut(decode(content, at_least=2 * self.resize))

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
        resample = Image.Resampling[self.interpolation.upper()]
        image = image.resize((width, height), resample, (left, top, right, bottom))
        if image.size != (self.size, self.size):
            x, y = (-((self.size - length) // 2) for length in lengths)
            image = image.crop((x, y, x + self.size, y + self.size))
        return np.array(image)


def central(images: ArrayT, size: int) -> ArrayT:
    """Crop n x side x side x 3 to its centre, dropping the margin that a source is stored with."""
    start = round((images.shape[1] - size) / 2)
    return images[:, start : start + size, start : start + size]


def is_image_name(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def decode(content: bytes, at_least: int | None = None) -> Image.Image:
    """Decode by content. With `at_least`, a large JPEG may come back smaller, down to that side."""
    if not content:
        raise UnreadableImage("the file is empty")
    try:
        with warnings.catch_warnings(action="ignore"):
            image = Image.open(io.BytesIO(content), formats=_DECODERS)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            image.load()
            return upright_rgb(image)
    except UnidentifiedImageError:
        raise UnreadableImage("not an image in a supported format") from None
    except Image.DecompressionBombError:
        raise UnreadableImage(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except Exception as error:  # Pillow's decoders raise many types on damaged files.
        raise UnreadableImage(f"damaged: {error}") from None


def upright_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    return image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips everything above 255 to white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(min=0)
    peak = float(values.max())
    # Floating-point files do not state their range, so take the first usual one that fits.
    ranges = (1, 255, 65535) if image.mode == "F" else (65535,)
    white = next((top for top in ranges if peak <= top), peak)
    return Image.fromarray((values * (255 / white)).round().astype(np.uint8))
