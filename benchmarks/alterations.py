"""The ways in which people augment images before they split them."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Alteration = Callable[[Image.Image, np.random.Generator], Image.Image]


def resize(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale = rng.uniform(0.6, 0.9)
    return image.resize((round(image.width * scale), round(image.height * scale)))


def relight(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(1 + rng.choice([-1, 1]) * rng.uniform(0.1, 0.4))


def crop(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    size = np.array(image.size)
    kept = np.rint(size * rng.uniform(0.8, 0.9)).astype(int)
    corner = rng.integers(size - kept + 1)
    return image.crop((*corner, *(corner + kept)))


def mirror(image: Image.Image, _: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image)


def turn(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    angle, fill = rng.choice([-1, 1]) * rng.uniform(3, 15), rng.choice(["black", "white", "grey"])
    return image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=str(fill))


def quarter_turn(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image.rotate(90 * int(rng.integers(1, 4)), expand=True)


def mix(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    altered = turn(relight(crop(image, rng), rng), rng).resize(image.size)
    return mirror(altered, rng) if rng.random() < 0.5 else altered


ALTERATIONS: dict[str, Alteration] = {
    "resized": resize,
    "brighter or darker": relight,
    "cropped": crop,
    "mirrored": mirror,
    "turned": turn,
    "quarter turn": quarter_turn,
    "mix": mix,
}
