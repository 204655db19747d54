"""The settings that say how data sets are read."""

import re
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from univ_ray.data.pixel_scale import PixelScale
from univ_ray.settings import Listed, PathText, Section

_Band = Annotated[str, BeforeValidator(str), Field(pattern=r"^[1-9]\d*(-[1-9]\d*)?$")]


class PixelSettings(Section):
    pixel_min: float | None = None
    """Black, in 16-bit and floating-point files. By default it is chosen for each data set."""
    pixel_max: float | None = None
    """White, in those files. By default it is chosen for each data set."""
    bands: Annotated[Listed[_Band], Field(max_length=3)] = []
    """The bands or pages of TIFF files to use as red, green and blue, from 1: `[4,3,2]`. One alone
    is grey, and `1-8` averages a run of them. Needed only where a file has more than three."""

    @model_validator(mode="after")
    def _check_scale(self) -> Self:
        if self.pixel_min is not None and self.pixel_max is None:
            raise ValueError("pixel_min needs pixel_max too")
        if self.pixel_max is not None and self.pixel_max <= (self.pixel_min or 0):
            raise ValueError(f"pixel_max must be above {self.pixel_min or 0:g}, which is black")
        return self

    @property
    def pixel_scale(self) -> PixelScale | None:
        """What these settings fix of the scale of scientific images, if anything."""
        numbers = ([int(end) for end in band.split("-")] for band in self.bands)
        bands = tuple((min(ends), max(ends)) for ends in numbers)
        if self.pixel_max is None:
            return PixelScale(bands=bands) if bands else None
        black, white = self.pixel_min or 0, self.pixel_max
        return PixelScale((white, white, white), (black, black, black), bands=bands)


class DataSettings(PixelSettings):
    corrections: Listed[PathText] = []
    """Tables of corrected labels and excluded images, such as the accepted findings of `review`."""
    group_column: str | None = None
    """The column that names each image's group, such as its patient. `none` infers no groups."""
    group_pattern: str | None = None
    """A regular expression that finds an image's group in its path. `none` infers none there."""

    @property
    def model_names(self) -> list[str]:
        """The ready models that the job starts from. None is scored on its own training images."""
        return []

    @field_validator("group_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression ({error})") from None
        return pattern
