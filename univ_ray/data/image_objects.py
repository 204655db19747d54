"""Images as a Python caller gives them: paths, bytes, Pillow images, arrays and tensors."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from univ_ray.data.images import UnreadableImage, upright_rgb
from univ_ray.errors import InputError
from univ_ray.storage import Location

_CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
_OVERSHOOT = 0.25  # Bicubic resizing leaves values this far outside their range.
_NORMALIZED_MAX = 4  # Values that a mean and a deviation have normalised stay below this.


def is_image(value: Any) -> bool:
    """Return whether a value holds an image itself, as opposed to naming one."""
    if isinstance(value, Mapping):
        return "bytes" in value
    return isinstance(value, bytes | bytearray | Image.Image) or getattr(value, "ndim", 0) > 1


def path_of(image: Any) -> str | None:
    """Return the image's path, if that is how it is given."""
    if isinstance(image, Mapping) and not image.get("bytes"):  # a cell of Hugging Face's `datasets`
        image = image.get("path")
    return os.fspath(image) if isinstance(image, str | os.PathLike) else None


def unstack(images: Any) -> Iterator[Any]:
    """Iterate over a collection of images, or over the first axis of a stacked batch."""
    if isinstance(images, str | bytes | os.PathLike | Image.Image):
        raise InputError("Give a list of images, even for one: [image].")
    shape = tuple(getattr(images, "shape", ()))
    could_be_one = len(shape) == 3 and (
        shape[-1] in _CHANNELS or (_is_tensor(images) and shape[0] in _CHANNELS[1:])
    )
    if len(shape) == 2 or could_be_one:
        raise InputError(
            f"An array of shape {shape} could be one image or several. Give [image] for one, "
            "and list(images) for several."
        )
    try:
        return iter(images)
    except TypeError:
        raise InputError(f"Give a list of images, not a {type(images).__name__}.") from None


def open_image(image: Any, is_photo: bool = False) -> bytes | Image.Image:
    """Return an image as a file's content, or as a Pillow image.

    Values that 8 bits cannot hold become a TIFF file, which is scaled as its data set's others are.
    With `is_photo`, there is no such scale: floats run from 0 to 1, or else from 0 to 255.
    """
    if (path := path_of(image)) is not None:
        return Location.of(path).read_bytes()
    if isinstance(image, Mapping):
        image = image.get("bytes")
    if isinstance(image, bytes | bytearray):
        return bytes(image)
    if isinstance(image, Image.Image):
        if not (image.mode.startswith("I") or image.mode == "F"):
            return image
        image = np.asarray(ImageOps.exif_transpose(image))
    values = _channels_last(image)
    pixels = _to_uint8(values, is_photo)
    return _encode_tiff(values) if pixels is None else Image.fromarray(pixels)


def encode_image(image: Any) -> bytes:
    """Return an image as the content of a file, without loss."""
    opened = open_image(image)
    if isinstance(opened, bytes):
        return opened
    file = io.BytesIO()
    upright_rgb(opened).save(file, "PNG", compress_level=1, icc_profile=None)
    return file.getvalue()


def unreadable(number: int, image: Any, cause: object) -> InputError:
    """Build the error for a caller's image that cannot be read."""
    return InputError(f"{path_of(image) or f'image {number}'}: cannot be read ({cause}).")


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")  # Importing torch would take seconds.


def _channels_last(image: Any) -> np.ndarray:
    """Return height x width for a grey image, and else height x width x channels."""
    is_tensor = _is_tensor(image)
    if is_tensor:
        image = image.detach().cpu()
        image = image.float() if image.is_floating_point() else image
    elif not (hasattr(image, "__array__") or isinstance(image, list)):
        raise UnreadableImage(
            f"it is of type {type(image).__name__}; give a path, bytes, a Pillow image, an array "
            "or a tensor"
        )
    values = np.asarray(image)
    if values.dtype.kind not in "buif" or values.ndim not in (2, 3) or not values.size:
        raise UnreadableImage(f"an array of {values.dtype} and shape {values.shape} is no image")
    if values.ndim == 2:
        return values
    could_be_first, could_be_last = values.shape[0] in _CHANNELS, values.shape[2] in _CHANNELS
    if not (could_be_first or could_be_last):
        raise UnreadableImage(
            f"its shape is {values.shape}, and its first or last axis must hold 1, 3 or 4 "
            "channels; choose three for red, green and blue"
        )
    if could_be_first and (is_tensor or not could_be_last):
        values = np.moveaxis(values, 0, 2)
    return values[:, :, 0] if values.shape[2] == 1 else values


def _to_uint8(values: np.ndarray, is_photo: bool) -> np.ndarray | None:
    """Return the values in 8 bits, or None if that takes a data set's scale."""
    if values.dtype == np.uint8:
        return values
    if values.dtype == bool:
        return values * np.uint8(255)
    if values.dtype.itemsize == 2 and values.dtype.kind != "f":
        return None
    low, high = float(values.min()), float(values.max())
    is_float = values.dtype.kind == "f"
    if is_float and -_OVERSHOOT <= low <= high <= 1 + _OVERSHOOT:
        levels = values.astype(np.float32) * 255
        # As torchvision's ToTensor makes them. A faint scientific image lies between the levels.
        rounding = max(1e-6, float(np.finfo(values.dtype).eps))
        is_exact = low >= 0 and high <= 1 and np.allclose(levels, levels.round(), rounding, 0)
        return levels.round().clip(0, 255).astype(np.uint8) if is_exact or is_photo else None
    if not is_photo:
        return None
    if is_float and high < _NORMALIZED_MAX and low > -_NORMALIZED_MAX:
        raise UnreadableImage(
            f"its values run from {low:.3g} to {high:.3g}, as if normalised; give them from 0 to 1"
        )
    if -_OVERSHOOT * 255 <= low <= high <= (1 + _OVERSHOOT) * 255:
        return values.round().clip(0, 255).astype(np.uint8)
    return None


def _encode_tiff(values: np.ndarray) -> bytes:
    import tifffile

    file = io.BytesIO()
    tifffile.imwrite(
        file,
        values.astype(np.float32) if values.dtype.itemsize == 8 else values,
        photometric="minisblack" if values.ndim == 2 else "rgb",
        planarconfig=None if values.ndim == 2 else "contig",
        compression="zlib",
        metadata=None,
    )
    return file.getvalue()
