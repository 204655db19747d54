"""The settings that say how data sets are read."""

import re

from pydantic import PositiveFloat, field_validator

from univ_ray.settings import Listed, PathText, Section


class PixelSettings(Section):
    pixel_max: PositiveFloat | None = None


class DataSettings(PixelSettings):
    corrections: Listed[PathText] = []
    group_column: str | None = None
    group_pattern: str | None = None

    @field_validator("group_pattern")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"{pattern} is not a regular expression ({error})") from None
        return pattern
