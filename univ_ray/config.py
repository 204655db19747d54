"""How a config file, flags and KEY=VALUE pairs combine into settings."""

import copy
import difflib
import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError

from univ_ray.errors import InputError, suggest
from univ_ray.settings import Section

SettingsT = TypeVar("SettingsT", bound=Section)
_FLAGGED = ("source", "targets", "models", "out")  # the required settings that have a flag
# What other tools call some of our settings.
_OTHER_NAMES = {
    "lr": "learning_rate",
    "wd": "weight_decay",
    "output": "out",
    "output_dir": "out",
    "device": "gpu",
}


def gather(
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> dict[str, Any]:
    """Merge the config file, the flags that were given, and KEY=VALUE. The later one wins."""
    values = read_config(config) if config else {}
    values = apply_changes(
        values, {k: value for k, value in (flags or {}).items() if value is not None}
    )
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not KEY=VALUE. For example: train.epochs=5")
        _assign(values, key.strip(), _parse_yaml(text, override))
    return values


def apply_changes(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Copy nested values, and apply `changes` by dotted name."""
    result = copy.deepcopy(dict(values))
    for key, value in changes.items():
        _assign(result, key, value)
    return result


def validate_settings(
    kind: type[SettingsT], values: Mapping[str, Any], origin: str = ""
) -> SettingsT:
    """Build settings from values, or raise an `InputError` whose lines start with `origin`."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        raise InputError("\n".join(origin + _explain(kind, e) for e in error.errors())) from None


@dataclass(frozen=True)
class Preset:
    """A named choice, such as a method: what it is, and the settings that it changes."""

    about: str
    options: Mapping[str, Any] = field(default_factory=dict)


PresetT = TypeVar("PresetT", bound=Preset)


def variant(
    text: str, presets: Mapping[str, PresetT], base: SettingsT
) -> tuple[PresetT, SettingsT]:
    """Parse `NAME:KEY=VALUE:...`. Return NAME's preset, and `base` with it and the options set."""
    name, *options = re.split(r":(?=[a-z_]+=)", text)
    if name not in presets:
        remedy = "Write options as NAME:KEY=VALUE." if ":" in name else suggest(name, presets)
        raise InputError(f"There is no method {name!r}. {remedy}")
    values = {**base.model_dump(), **presets[name].options, **gather(overrides=options)}
    return presets[name], validate_settings(type(base), values, f"{text}: ")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested values into one dictionary with dotted names."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {f"{prefix}{key}": value}
    return flat


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. The usual one silently keeps the last.

    Values stay text until a setting's type is known: `out=1.10` is not the number 1.1.
    """

    yaml_implicit_resolvers = {
        start: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for start, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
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


class Setting(NamedTuple):
    name: str  # dotted, as in `train.epochs`
    default: Any
    is_required: bool
    description: str


def list_settings(kind: type[BaseModel]) -> list[Setting]:
    """List a class's settings: its own, then those that it inherits, then those of its sections."""
    classes = [base for base in kind.__mro__ if issubclass(base, Section)]
    declared = (name for base in classes for name in inspect.get_annotations(base))
    settings, nested = [], []
    for name in dict.fromkeys(name for name in declared if name in kind.model_fields):
        info = kind.model_fields[name]
        if isinstance(info.default, Section):
            for inner in list_settings(type(info.default)):
                default = attrgetter(inner.name)(info.default)
                nested.append(inner._replace(name=f"{name}.{inner.name}", default=default))
            continue
        # A field that only changes its default keeps the docstring of its base class.
        versions = (base.model_fields[name] for base in classes if name in base.model_fields)
        text = next((version.description for version in versions if version.description), "")
        settings.append(Setting(name, info.default, info.is_required(), " ".join(text.split())))
    return settings + nested


def setting_names(kind: type[BaseModel]) -> list[str]:
    return [setting.name for setting in list_settings(kind)]


def nearest_settings(key: str, names: Iterable[str]) -> list[str]:
    """List the setting that an unknown `key` most likely means, or a few that tie, or none.

    The key may be mistyped, lack its section (`epochs`), or be in the wrong one (`train.gpu`).
    """

    def similarity(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first, second).ratio()

    section, _, field_name = key.lower().replace("-", "_").rpartition(".")
    field_name = _OTHER_NAMES.get(field_name, field_name)
    scores = {}
    for name in names:
        known_section, _, known_field = name.rpartition(".")
        # Without a dot, the key may also be a section's name, or `train_epochs`.
        forms = [known_field] if section else [known_field, known_section, name]
        if (alike := max(similarity(field_name, form) for form in forms)) >= 0.65:
            scores[name] = alike + similarity(section, known_section) / 4
    return [name for name, score in scores.items() if score == max(scores.values())][:3]


def _explain(kind: type[Section], error: Mapping[str, Any]) -> str:
    """Word one of pydantic's errors for the user."""
    key = ".".join(part for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        key = next(iter(flatten({key: error["input"]})), key)
        known = setting_names(kind)
        if (first := error["loc"][0]) in known:  # It holds sections that the user names.
            inner = get_args(kind.model_fields[first].annotation)[-1]
            known = [f"{key.rpartition('.')[0]}.{name}" for name in inner.model_fields]
        nearest = " or ".join(map(repr, nearest_settings(key, known)))
        remedy = f"Did you mean {nearest}?" if nearest else "The command's --help lists them."
        return f"unknown setting {key!r}. {remedy}"
    if error["type"] == "missing":
        how = f"--{key.removesuffix('s')}" if key in _FLAGGED else f"{key}=..."
        return f"{key!r} is not set. Give {how}, or set it in a config file."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}.".removeprefix(": ")
    if error["type"] == "model_type":
        keys = [name for name in setting_names(kind) if name.startswith(f"{key}.")]
        return f"{key!r} is a section, not a value. Set one of {', '.join(keys)}."
    return f"{key}={error['input']}: {error['msg']}."
