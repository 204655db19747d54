"""What of a stage's settings goes into its key, so that a new option leaves old keys alone."""

import dataclasses
from collections.abc import Container, Mapping
from typing import Any

from pydantic import BaseModel


def key_values(value: Any, only: Container[str] | None = None) -> Any:
    """Turn settings into JSON values, without the fields that are at their defaults.

    So a new option's default must mean what the code did before it. A class names the exceptions:
    `always_keyed` fields count even at their defaults, and `never_keyed` ones do not count at all.
    """
    if isinstance(value, Mapping):
        return {name: key_values(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [key_values(inner) for inner in value]
    if isinstance(value, BaseModel):
        fields = type(value).model_fields.items()
        defaults = {n: f.get_default(call_default_factory=True) for n, f in fields}
    elif dataclasses.is_dataclass(value):
        defaults = {
            f.name: f.default_factory() if callable(f.default_factory) else f.default
            for f in dataclasses.fields(value)
        }
    else:
        return value
    always = getattr(value, "always_keyed", "").split()
    never = getattr(value, "never_keyed", "").split()
    return {
        name: key_values(getattr(value, name))
        for name, default in defaults.items()
        if (name in always or getattr(value, name) != default) and (only is None or name in only)
        if name not in never
    }
