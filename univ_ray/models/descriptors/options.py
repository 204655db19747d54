"""How a descriptor is named: `fisher` or `bow`, with options as in `fisher:words=64:size=96`."""

from dataclasses import replace
from typing import Annotated, Literal

import pyarrow.compute as pc
from pydantic import Field, PositiveInt

from univ_ray.config import Preset, variant
from univ_ray.data.images import View
from univ_ray.data.layouts import read_samples
from univ_ray.data.samples import UNSPLIT, Samples
from univ_ray.errors import InputError
from univ_ray.settings import PathText, Section

MAX_WIDTH = 2**20
_KINDS = {
    "fisher": Preset("Fisher vectors", {"kind": "fisher", "words": 16}),
    "bow": Preset("bags of visual words", {"kind": "bow", "words": 512}),
}


class DescriptorOptions(Section):
    kind: Literal["fisher", "bow"]
    words: PositiveInt  # Gaussians or k-means centres, for each of SIFT and colour
    size: Annotated[int, Field(ge=24, le=1024)] = 64
    dimensions: Annotated[int, Field(ge=1, le=96)] = 64  # after PCA
    colour: bool = True
    stripes: Annotated[int, Field(ge=0, le=3)] = 3  # of the pyramid, beside the whole image
    on: PathText | None = None  # the data set that the vocabulary is learnt from
    always_keyed = "size dimensions colour stripes"

    @property
    def view(self) -> View:
        return View(self.size, self.size)

    @property
    def width(self) -> int:
        each = 2 * self.dimensions if self.kind == "fisher" else 1
        return each * self.words * (1 + self.stripes) * (1 + self.colour)


def parse_descriptor(name: str) -> DescriptorOptions | None:
    """Parse a descriptor's name. Any other name gives None."""
    if name.partition(":")[0] not in _KINDS:
        return None
    _, options = variant(name, _KINDS, DescriptorOptions(kind="bow", words=1))
    if options.width > MAX_WIDTH:
        raise InputError(
            f"{name}: {options.width:,} features, more than the limit of {MAX_WIDTH:,}. "
            "Lower words."
        )
    return options


def vocabulary_images(name: str, options: DescriptorOptions, at_hand: Samples | None) -> Samples:
    """Choose the images that `on` names, else the training images at hand."""
    samples = _read_images(options.on) if options.on else at_hand
    if samples is None:
        raise InputError(
            f"{name}: it needs images to learn its vocabulary from. Write {name}:on=FOLDER, or "
            "give the folder under OUT/models in which a job saved it."
        )
    training = samples.table.filter(pc.field("split").isin(["train", UNSPLIT]))
    return replace(samples, table=training) if len(training) else samples


def _read_images(path: str) -> Samples:
    """List a data set, with its splits if it is labelled."""
    try:
        return read_samples(path)
    except InputError:
        return read_samples(path, labelled=False)
