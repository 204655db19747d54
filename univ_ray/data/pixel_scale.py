"""How the 16-bit, signed and floating-point values of scientific images become 8-bit RGB."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

_USUAL_MAXIMA = (1, 4, 16, 255, 1023, 4095, 16383, 65535)
_OVERSHOOT = 1.25  # A sensor's values may exceed its nominal maximum by so much.
_NARROW = 1 / 8  # Values that fill less of their usual range are stretched.
_FLAT = 1 / 32  # Images that each fill less of their data set's range get local contrast.
NO_DATA = np.array([-9999, -32767, -32768, np.finfo(np.float32).min], np.float32)  # of GIS files

RGB = tuple[float, float, float]


@dataclass(frozen=True)
class PixelScale:
    """How a data set's scientific images are turned into 8-bit RGB. A saved model keeps it.

    Attributes:
        white: The value that becomes 255, in each channel. If unset, each image sets its own.
        black: The value that becomes 0.
        contrast: Set if each image fills little of that range. The output is then the mean of two
            scalings: over the whole range, and over a window of this width at the image's median.
        bands: For each channel, the first and last band of a TIFF file that are averaged into it,
            counted from 1. By default a file's own one, two or three bands are used.
        pages: How many of a TIFF file's pages are read. By default, all.
    """

    white: RGB | None = None
    black: RGB = (0, 0, 0)
    contrast: float | None = None
    bands: tuple[tuple[int, int], ...] = ()
    pages: int | None = None

    def fitted_to(self, ranges: np.ndarray) -> PixelScale:
        """Choose black and white from each image's `value_range`: images x 2 x 3.

        The usual range from zero, such as 0 to 4,095, is kept for each channel that it suits.
        """
        # A rare image with stray values must not flatten all the others.
        lows = np.quantile(ranges[:, 0], 0.01, axis=0, method="nearest").tolist()
        highs = np.quantile(ranges[:, 1], 0.99, axis=0, method="nearest").tolist()
        usual = next((top for top in _USUAL_MAXIMA if max(highs) <= _OVERSHOOT * top), max(highs))
        black, white = zip(*map(_channel_range, lows, highs, [usual] * 3), strict=True)
        spans = (ranges[:, 1] - ranges[:, 0]).max(1)
        typical_span = float(np.quantile(spans, 0.9, method="nearest"))
        is_flat = 0 < typical_span < _FLAT * max(np.subtract(white, black))
        contrast = 2.0 ** math.ceil(math.log2(typical_span)) if is_flat else None
        return replace(self, white=white, black=black, contrast=contrast)

    def to_eight_bits(self, values: np.ndarray) -> np.ndarray:
        """Scale height x width x 3 values to uint8. Missing values become black."""
        if values.dtype == np.uint8:
            return values
        if self.white is None:
            return self.fitted_to(value_range(values)[None]).to_eight_bits(values)
        black, white = np.array([self.black, self.white], np.float32)
        if values.dtype.kind == "f" and white.min() == 65535 and _lies_in_unit_range(values):
            black, white = np.array([[0], [1]], np.float32)  # among 16-bit integer files
        values = _with_nan_for_missing(values)
        shares = (values - black) / (white - black)
        if self.contrast and not np.isnan(values).all():
            level = np.nanmedian(values, axis=(0, 1))
            local = 0.5 + (values - level) / self.contrast
            shares = (shares.clip(0, 1) + local.clip(0, 1)) / 2
        return (255 * np.nan_to_num(shares).clip(0, 1)).round().astype(np.uint8)

    def describe(self) -> str:
        """Describe this scale to the user, as a note on a data set."""
        sentences = []
        if self.bands:
            spans = (str(low) if low == high else f"{low}-{high}" for low, high in self.bands)
            sentences.append(
                f"Its TIFF files are read as bands {', '.join(spans)} (bands=), unless they are "
                "grey or RGB and lack those."
            )
        if self.white:
            pairs = zip(self.black, self.white, strict=True)
            spans_text = ", ".join(dict.fromkeys(f"{low:g} to {high:g}" for low, high in pairs))
            local = ", with each image's contrast raised" if self.contrast else ""
            sentences.append(
                f"Its 16-bit and floating-point files run from black to white over {spans_text}"
                f"{local} (pixel_min=, pixel_max=)."
            )
        return " ".join(sentences)


def value_range(values: np.ndarray) -> np.ndarray:
    """Return each channel's least and greatest value, a few stray pixels aside: 2 x 3."""
    step = max(1, math.isqrt(values.shape[0] * values.shape[1]) // 512)
    channels = _with_nan_for_missing(values[::step, ::step]).reshape(-1, 3).T
    present = (channel[~np.isnan(channel)] for channel in channels)
    ends = [
        np.quantile(channel, [0.005, 0.995]) if channel.size else np.zeros(2) for channel in present
    ]
    return np.array(ends, np.float32).T


def _channel_range(low: float, high: float, usual: float) -> tuple[float, float]:
    span = high - low
    if not span or (low >= -0.02 * span and span >= _NARROW * usual):
        return 0, usual
    # Rounded outwards, so that a few more images do not change it and with it every feature.
    step = 2.0 ** math.floor(math.log2(span)) / 4
    return math.floor(low / step) * step, math.ceil(high / step) * step


def _lies_in_unit_range(values: np.ndarray) -> bool:
    return bool(value_range(values).max() <= _OVERSHOOT)


def _with_nan_for_missing(values: np.ndarray) -> np.ndarray:
    values = values.astype(np.float32)
    values[~np.isfinite(values) | np.isin(values, NO_DATA)] = np.nan
    return values
