"""The base class and the field types of all settings."""

import os
import re
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _expand_variables(text: str) -> str:
    for name in re.findall(r"\$\{(\w+)\}", text):
        if not os.environ.get(name):
            raise ValueError(f"{text} needs the environment variable {name}; set it")
        text = text.replace(f"${{{name}}}", os.environ[name])
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float | os.PathLike) else value


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


PathText = Annotated[
    str, Field(min_length=1), BeforeValidator(_as_text), AfterValidator(_expand_variables)
]
T = TypeVar("T")
Listed = Annotated[list[T], BeforeValidator(_as_list)]  # A single value stands for a list of one.
PathList = Annotated[Listed[PathText], Field(min_length=1)]
Names = Annotated[Listed[str], Field(min_length=1)]
OneModel = Annotated[Listed[PathText], Field(max_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["auto", "fp32", "bf16"]
Several = Annotated[int, Field(ge=2)]
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Section(BaseModel):
    """A group of settings. The docstring under each field goes into `--help` and the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
    always_keyed: ClassVar[str] = ""  # see `keys.key_values`
