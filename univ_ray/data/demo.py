"""The demo's data, made from matplotlib's fonts and scikit-learn's handwritten digits."""

import functools
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from univ_ray.data.tables import to_csv
from univ_ray.errors import InputError, suggest

VERSION = 1  # Raise it when the images change, so that cached copies are not used.
DEMO_ORIGINS = {
    "demo:glyphs": "Generated: Latin letters, drawn with matplotlib's fonts.",
    "demo:greek": "Generated: Greek letters, drawn with matplotlib's fonts.",
    "demo:symbols": "Generated: digits and signs, drawn with matplotlib's fonts.",
    "demo:digits": "Real: scikit-learn's handwritten digits (Alpaydin and Kaynak, UCI).",
}
_LATIN = "AÀÂÄaàâäEÈÊËeèêëNÑnñOÒÔÖoòôöUÙÛÜuùûüCÇcçSŠsšZŽzž"
_GREEK = "αβγδεζηθικλμνξπρστφχψω"
_SYMBOLS = "0123456789#$%&?@£¥§¶"
_FONTS = (
    *("DejaVuSans", "DejaVuSans-Bold", "DejaVuSans-Oblique", "DejaVuSansMono"),
    *("DejaVuSerif", "DejaVuSerif-Bold", "DejaVuSerif-Italic", "STIXGeneral", "STIXGeneralBol"),
)
_CANVAS = 64


def generator(name: str) -> Callable[[Path], None]:
    generators: dict[str, Callable[[Path], None]] = {
        "glyphs": _write_glyphs,
        "greek": functools.partial(_write_target, _GREEK),
        "symbols": functools.partial(_write_target, _SYMBOLS),
        "digits": _write_digits,
    }
    if name not in generators:
        raise InputError(f"demo:{name}: unknown demo data. {suggest(name, generators)}")
    return generators[name]


def _class_name(character: str) -> str:
    return unicodedata.name(character).lower()


def _write_glyphs(folder: Path) -> None:
    """The hierarchy is Unicode's: each letter belongs to the one that it decomposes into."""
    _write_characters(_LATIN, 48, folder)
    groups = [(_class_name(c), unicodedata.normalize("NFD", c)[0].upper()) for c in _LATIN]
    (folder / "letters.csv").write_text(to_csv([("class", "group"), *groups]), "utf-8")


def _write_target(characters: Sequence[str], folder: Path) -> None:
    """Few training images, as where transfer matters; with many, every method nears 100%."""
    _write_characters(characters, 5, folder / "train")
    _write_characters(characters, 30, folder / "test")


def _write_characters(characters: Sequence[str], count: int, folder: Path) -> None:
    import matplotlib

    font_folder = Path(matplotlib.get_data_path()) / "fonts" / "ttf"
    fonts = [
        ImageFont.truetype(font_folder / f"{name}.ttf", size)
        for name in _FONTS
        for size in (40, 46, 52)
    ]
    for character in characters:
        rng = np.random.default_rng([ord(character), count])
        class_folder = folder / _class_name(character)
        class_folder.mkdir(parents=True)
        for index in range(count):
            image = _draw(character, fonts[rng.integers(len(fonts))], rng)
            image.save(class_folder / f"{index:03}.png", compress_level=1)


def _draw(character: str, font: ImageFont.FreeTypeFont, rng: np.random.Generator) -> Image.Image:
    mask = Image.new("L", (_CANVAS, _CANVAS))
    x, y = _CANVAS / 2 + rng.uniform(-5, 5, 2)
    ImageDraw.Draw(mask).text((x, y), character, fill=255, font=font, anchor="mm")
    mask = mask.rotate(rng.uniform(-20, 20), Image.Resampling.BILINEAR).reduce(2)
    ink = np.asarray(mask)[..., None] / 255
    pixels = ink * rng.uniform(0, 110, 3) + (1 - ink) * rng.uniform(150, 255, 3)
    pixels += rng.normal(0, 12, pixels.shape)
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def _write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        class_folder = folder / ("train" if index < 100 else "test") / str(digit)
        class_folder.mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((255 - pixels * 15).astype(np.uint8))
        ImageOps.expand(image, 2, fill=255).save(class_folder / f"{index:04}.png")
