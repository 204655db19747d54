"""Confirming that two images are one picture: align them, match their tones, compare the pixels."""

import functools
from enum import IntEnum

import cv2
import numpy as np
from PIL import Image

from univ_ray.data.images import decode
from univ_ray.data.pixel_scale import PixelScale

_SIDE = 128  # Images are compared at the area of this square at most.
_ALIGNED_SIDE = 48
# Steps of each pass of alignment, and the correlation that it must reach. After three steps, 1,700
# pairs of copies from five data sets all had 0.85, and most other pairs had under 0.8.
_PASSES = ((3, 0.8), (12, 0.75))
_ALIGNED_BLUR = 3.0
_MAX_STRETCH = 1.25  # of one side against the other
_UNMOVED = 0.03  # of a side
_TONES = 32
_MIN_PIXELS = 200
_MIN_CORRELATION = 0.7
_MAX_CORRELATION = 0.999
_MIN_ISOTROPY = 0.005
# Different solar cells of one make mostly stay under the first, glyphs of one font the second.
_MIN_SPECTRAL_EVIDENCE = 110
_MIN_EVIDENCE = 550
_NOISE = 8  # grey levels
_MAX_DIFFERENCE_IN_PLACE = 1.4
_MAX_DIFFERENCE_MOVED = 2.0
_MAX_DIFFERENCE_OVEREXPOSED = 3.5


class Verdict(IntEnum):
    DIFFERENT = 0
    IN_PLACE = 1  # resized, saved again, brighter or darker
    MOVED = 2  # cropped, turned or mirrored


def grey_levels(content: bytes, pixel_scale: PixelScale | None = None) -> np.ndarray:
    """Decode an image file to the grey levels that `compare` takes."""
    image = decode(content, _SIDE, pixel_scale).convert("L")
    scale = min(1, _SIDE / (image.width * image.height) ** 0.5)
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    return np.asarray(image.resize(size, Image.Resampling.BICUBIC))


def compare(first: np.ndarray, second: np.ndarray, pose: np.ndarray | None) -> Verdict:
    """Judge whether two grey images are one picture.

    `pose` roughly takes the second's coordinates to the first's, from the centre and in units of
    the short side. It is None for images whose sketches are near-identical as they stand.
    """
    first, second = first.astype(np.float32), second.astype(np.float32)
    if pose is None:
        frame_to_frame = _from_unit_square(first) @ np.linalg.inv(_from_unit_square(second))
        difference = _local_difference(*_overlay(first, second, frame_to_frame))
        return Verdict.IN_PLACE if difference <= _MAX_DIFFERENCE_IN_PLACE else Verdict.DIFFERENT
    warp = _from_centre(first) @ np.vstack([pose, [0, 0, 1]]) @ np.linalg.inv(_from_centre(second))
    # The second pass compares the right pixels, where the first had only a guess at the overlap.
    for steps, min_correlation in _PASSES:
        warp, correlation = _align(first, second, warp, steps)
        if not correlation >= min_correlation:
            return Verdict.DIFFERENT
    overlay = _overlay(first, second, warp)
    if not _share_detail(*overlay):
        return Verdict.DIFFERENT
    if _is_in_place(first, second, warp):
        verdict, limit = Verdict.IN_PLACE, _MAX_DIFFERENCE_IN_PLACE
    else:
        verdict, limit = Verdict.MOVED, _MAX_DIFFERENCE_MOVED
    if _is_overexposed(first, second) or _is_overexposed(second, first):
        limit = _MAX_DIFFERENCE_OVEREXPOSED
    return verdict if _local_difference(*overlay) <= limit else Verdict.DIFFERENT


def _is_overexposed(image: np.ndarray, other: np.ndarray) -> bool:
    """Return whether the image is a brightened `other` whose highlights were clipped."""
    return bool(image.mean() > 1.1 * other.mean() and np.mean(image > 250) > 0.01)


def _is_in_place(first: np.ndarray, second: np.ndarray, warp: np.ndarray) -> bool:
    motion = np.linalg.inv(_from_unit_square(first)) @ warp @ _from_unit_square(second) - np.eye(3)
    return bool(np.abs(motion).max() < _UNMOVED)


def _from_unit_square(image: np.ndarray) -> np.ndarray:
    height, width = image.shape
    return np.array([[width, 0, (width - 1) / 2], [0, height, (height - 1) / 2], [0, 0, 1]])


def _from_centre(image: np.ndarray) -> np.ndarray:
    matrix = _from_unit_square(image)
    matrix[0, 0] = matrix[1, 1] = min(image.shape)
    return matrix


def _warp(image: np.ndarray, warp: np.ndarray, shape: tuple[int, ...], border: int) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, warp[:2], shape[::-1], flags=flags, borderMode=border)


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(image, (0, 0), sigma)


def _detail(image: np.ndarray, mask: np.ndarray, sigma: float) -> np.ndarray:
    """Subtract the local mean of the masked pixels from them, and set the others to zero."""
    weights = mask.astype(np.float32)
    return (image - _blur(image * weights, sigma) / (_blur(weights, sigma) + 1e-6)) * weights


def _overlap(first: np.ndarray, second: np.ndarray, warp: np.ndarray, whole: bool) -> np.ndarray:
    """Mask the second's pixels that both show. Unless `whole`, leave out both images' corners."""
    warped = _warp(_usable(first.shape, whole), warp, second.shape, cv2.BORDER_CONSTANT)
    return warped * _usable(second.shape, whole) > 0.9


@functools.lru_cache(256)
def _usable(shape: tuple[int, ...], whole: bool) -> np.ndarray:
    y, x = (np.linspace(-1, 1, side, dtype=np.float32) ** 2 for side in shape)
    return (x + y[:, None] <= (3 if whole else 0.8)).astype(np.float32)


def _align(
    first: np.ndarray, second: np.ndarray, guess: np.ndarray, steps: int
) -> tuple[np.ndarray, float]:
    """Refine the affine map from the second's pixels to the first's, and give its correlation.

    That is zero if the map diverged or is stretched.
    """

    def shrink(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        scale = min(1, _ALIGNED_SIDE / min(image.shape))
        small = cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        offset = (1 / scale - 1) / 2
        return small, np.array([[1 / scale, 0, offset], [0, 1 / scale, offset], [0, 0, 1]])

    (first, to_first), (second, to_second) = shrink(first), shrink(second)
    small_guess = np.linalg.inv(to_first) @ guess @ to_second
    mask = _overlap(first, second, small_guess, whole=False)
    first = _warp(first, small_guess, second.shape, cv2.BORDER_REPLICATE)
    template, moving = (_detail(image, mask, _ALIGNED_BLUR) for image in (first, second))
    start = np.eye(2, 3, dtype=np.float32)
    stop = cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, steps, 1e-4
    try:
        correlation, step = cv2.findTransformECC(
            template, moving, start, cv2.MOTION_AFFINE, stop, mask.astype(np.uint8), 3
        )
    except cv2.error:
        return guess, 0.0
    longest, shortest = np.linalg.svd(step[:, :2], compute_uv=False)
    if not longest < _MAX_STRETCH * shortest:
        return guess, 0.0
    refined = to_first @ small_guess @ np.linalg.inv(to_second @ np.vstack([step, [0, 0, 1]]))
    return refined, correlation


def _overlay(
    first: np.ndarray, second: np.ndarray, warp: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return both images in the coarser one's frame and in equal tones, and where they overlap."""
    if abs(np.linalg.det(warp)) < 1:
        first, second, warp = second, first, np.linalg.inv(warp)
    mask = _overlap(first, second, warp, whole=_is_in_place(first, second, warp))
    if (scale := abs(np.linalg.det(warp)) ** 0.5) > 1.2:
        first = _blur(first, 0.4 * scale)
    first = _blur(_warp(first, warp, second.shape, cv2.BORDER_REPLICATE), 0.8)
    second = _blur(second, 0.8)
    if not mask.any():
        return first, second, mask
    # Brightening clips, so only one of the two can be mapped to the other's tones.
    options = [(_match_tones(a, b, mask), b) for a, b in ((first, second), (second, first))]
    errors = [(a - b)[mask].var() / (b[mask].var() + 1e-3) for a, b in options]
    return (*options[int(np.argmin(errors))], mask)


def _match_tones(image: np.ndarray, reference: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Map the image's grey levels to the reference's, by a rising curve through their quantiles."""
    places = np.linspace(0.005, 0.995, _TONES) * (mask.sum() - 1)
    levels, wanted = (np.sort(each[mask])[places.astype(int)] for each in (image, reference))
    # Beyond the outer quantiles, where a small defect would lie, the curve is a straight line.
    gain = np.clip(wanted.std() / (levels.std() + 1e-3), 0.5, 2)
    tones = np.arange(256)
    curve = (gain * tones + np.interp(tones, levels, wanted - gain * levels)).clip(0, 255)
    return image + (curve - tones).astype(np.float32)[np.rint(image).astype(np.uint8)]


def _share_detail(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether fine detail agrees, and there is too much of it to agree by chance."""
    if mask.sum() < _MIN_PIXELS:
        return False
    details = [_detail(image, mask, 1.5) for image in (first, second)]
    # Each region counts alike, so that one strong outline does not decide.
    a, b = ((detail / np.sqrt(_blur(detail**2, 3) + 0.3))[mask] for detail in details)
    correlation = float(a @ b) / float(np.linalg.norm(a) * np.linalg.norm(b) + 1e-6)
    if correlation < _MIN_CORRELATION:
        return False
    # The information that each independent value of one image gives about the other.
    information = -np.log(1 - min(correlation, _MAX_CORRELATION) ** 2)
    shared = details[0] + details[1]
    inner = cv2.erode(mask.astype(np.uint8), np.ones((7, 7), np.uint8)).astype(bool)
    slopes = np.stack([slope[inner] for slope in np.gradient(shared)])
    least, most = np.linalg.eigvalsh(slopes @ slopes.T)
    if least <= _MIN_ISOTROPY * most:  # Any stripes can be scaled to match any others.
        return False
    frequencies = _effective_count(np.abs(np.fft.rfft2(shared)) ** 2)
    pixels = _effective_count(_blur(shared**2, 2))
    return bool(
        information * frequencies >= _MIN_SPECTRAL_EVIDENCE
        and information * (frequencies * pixels) ** 0.5 >= _MIN_EVIDENCE
    )


def _effective_count(weights: np.ndarray) -> float:
    """Return how many of the weights matter (Kish's effective sample size)."""
    weights = weights.astype(np.float64)
    return float(weights.sum() ** 2 / (np.square(weights).sum() + 1e-9))


def _local_difference(first: np.ndarray, second: np.ndarray, mask: np.ndarray) -> float:
    """Return the worst pixel difference, relative to the noise that is expected at that pixel."""
    square = np.ones((3, 3), np.uint8)
    edges = [cv2.morphologyEx(image, cv2.MORPH_GRADIENT, square) for image in (first, second)]
    contrast = cv2.dilate(np.minimum(*edges), square)[mask]
    difference = np.abs(first - second)[mask]
    if not len(difference):
        return 0.0
    return float((difference / (_NOISE + 0.3 * contrast + 2 * difference.mean())).max())
