"""How a config file, flags and KEY=VALUE pairs combine into settings."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from univ_ray.errors import InputError, suggest
from univ_ray.settings import JOBS, MethodRecipe, Section

T = TypeVar("T")
SettingsT = TypeVar("SettingsT", bound=Section)


def load_settings(
    kind: type[SettingsT],
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> SettingsT:
    return validated(kind, gather(config, flags, overrides), f"{config}: " if config else "")


def gather(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """The config file, then the flags that were given, then KEY=VALUE: the later one wins."""
    values = read_config(config) if config else {}
    values = changed(values, {k: value for k, value in (flags or {}).items() if value is not None})
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not KEY=VALUE. For example: train.epochs=5")
        _assign(values, key.strip(), _parse_yaml(text, override))
    return values


def changed(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested values, with `changes` by dotted name."""
    result = copy.deepcopy(dict(values))
    for key, value in changes.items():
        _assign(result, key, value)
    return result


def validated(kind: type[SettingsT], values: Mapping[str, Any], origin: str = "") -> SettingsT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(origin + _explain(kind, e) for e in error.errors())) from None


def job_for(values: Mapping[str, Any]) -> str:
    """The job that these settings fit best."""

    def faults(job: str) -> int:
        try:
            JOBS[job].model_validate(values)
        except ValidationError as error:
            return error.error_count()
        return 0

    return min(JOBS, key=faults)


def with_options(text: str) -> tuple[str, dict[str, Any]]:
    """`fisher:words=64:size=96` as a name and its options."""
    name, *options = re.split(r":(?=[a-z_]+=)", text)
    return name, gather(overrides=options)


def variant(method: str, recipes: Mapping[str, T], section: SettingsT) -> tuple[T, SettingsT]:
    """`NAME:KEY=VALUE` is that recipe, with the section's settings changed by its `options` and
    then by those in the name.
    """
    name, options = with_options(method)
    if name not in recipes:
        raise InputError(f"methods: there is no method {name!r}. {suggest(name, recipes)}")
    values = {**section.model_dump(), **getattr(recipes[name], "options", {}), **options}
    return recipes[name], validated(type(section), values, f"{method}: ")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested values by their dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


class _StrictLoader(yaml.SafeLoader):
    """Refuses a repeated key, which YAML would settle silently in favour of the last.

    Values stay text until a setting's type is known: `out=1.10` is not the number 1.1.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value!r} is set twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _parse_yaml(content: str | bytes, origin: object) -> Any:
    try:
        return yaml.load(content, _StrictLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin}: not valid YAML: {' '.join(str(error).split())}") from None


def read_config(config: Path) -> dict[str, Any]:
    if not config.is_file():
        raise InputError(f"{config}: no such config file. Check the path.")
    content = _parse_yaml(config.read_bytes(), config) or {}
    if not isinstance(content, dict):
        raise InputError(f"{config}: expected lines of `key: value`. See docs/configuration.md.")
    values: dict[str, Any] = {}
    for key, value in content.items():
        if value is not None:
            _assign(values, str(key), value)
    return values


def _assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    if isinstance(value, dict) and value:
        for key, inner in value.items():
            _assign(values, f"{dotted}.{key}", inner)
        return
    *sections, last = dotted.split(".")
    for section in sections:
        if not isinstance(values.get(section), dict):
            values[section] = {}
        values = values[section]
    values[last] = value


def setting_names(kind: type[BaseModel]) -> list[str]:
    names = []
    for name, field in kind.model_fields.items():
        if isinstance(field.default, Section):
            names += [f"{name}.{inner}" for inner in setting_names(type(field.default))]
        else:
            names.append(name)
    return names


def _explain(kind: type[Section], error: Mapping[str, Any]) -> str:
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})), key)
        known = setting_names(kind)
        if key.startswith("recipes."):
            known = [f"{key.rpartition('.')[0]}.{name}" for name in MethodRecipe.model_fields]
        return f"unknown setting {key!r}. {suggest(key, known)}"
    if error["type"] == "missing" and key == "captions":
        return "'captions' is not set. Give captions=FILE."
    if error["type"] == "missing":
        return f"{key!r} is not set. Give --{key.removesuffix('s')}, or set it in a config file."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}.".removeprefix(": ")
    if error["type"] == "model_type":
        keys = [name for name in setting_names(kind) if name.startswith(f"{key}.")]
        return f"{key!r} is a section, not a value. Set one of {', '.join(keys)}."
    return f"{key}={error['input']}: {error['msg']}."
