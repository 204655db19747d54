"""Typed settings, and how a config file, flags and KEY=VALUE pairs combine into them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from univ_ray.errors import InputError, suggest

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")


def _expand_variables(text: str) -> str:
    for name in re.findall(r"\$\{(\w+)\}", text):
        if not os.environ.get(name):
            raise ValueError(f"{text} needs the environment variable {name}; set it")
        text = text.replace(f"${{{name}}}", os.environ[name])
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


PathText = Annotated[str, Field(min_length=1), AfterValidator(_expand_variables)]
PathList = Annotated[list[PathText], BeforeValidator(_as_list), Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Precision = Literal["auto", "fp32", "bf16"]
Grouping = Literal["categorical", "hierarchical", "clustering"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class HierarchySettings(Section):
    groups: PathText | None = None
    is_a: PathText | None = None
    names: PathText | None = None
    nodes: PathText | None = None
    level: PositiveInt | None = None


class TrainSettings(Section):
    backbone: PathText = "small"
    pretrained: bool = False
    width: PositiveInt | None = None
    epochs: PositiveInt = 10
    batch_size: Annotated[int, Field(ge=2)] | None = None
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    learning_rate: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    label_smoothing: Share = 0.1
    flip: bool = True
    precision: Precision = "auto"


class FsftSettings(Section):
    alpha: Share = 0.1
    epochs: PositiveInt | None = None
    narrow: bool = True


class ProbeSettings(Section):
    protocol: Literal["svm", "logistic", "knn", "kshot", "retrieval"] = "svm"
    metric: Literal["accuracy", "mean_per_class_accuracy"] = "accuracy"
    lam: PositiveFloat | None = None
    shots: PositiveInt = 5
    draws: Annotated[int, Field(ge=2)] = 10
    retrieved: PositiveInt = 10


class ResourceSettings(Section):
    gpu: bool | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    concurrent: PositiveInt | None = None
    cpus: PositiveInt | None = None
    hold_gb: NonNegativeFloat = 1.0


class TrackingSettings(Section):
    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=500)] = "univ-ray"


class RunSettings(Section):
    """What every command that reads images on Ray has in common."""

    max_unreadable: Share = 0.1
    precision: Precision = "auto"
    resources: ResourceSettings = ResourceSettings()


class JobSettings(RunSettings):
    """What every job that scores representations has in common."""

    targets: PathList
    out: PathText
    cache: PathText | None = None
    seed: NonNegativeInt = 0
    split_seed: NonNegativeInt = 0
    probe: ProbeSettings = ProbeSettings()
    tracking: TrackingSettings = TrackingSettings()


class MuldipSettings(JobSettings):
    source: PathText
    out: PathText = "runs/muldip"
    image_size: Annotated[int, Field(ge=8, le=1024)] | None = None
    methods: Annotated[list[str], BeforeValidator(_as_list)] = ["reference", "ensemble", "muldip"]
    groupings: Annotated[list[Grouping], BeforeValidator(_as_list), Field(min_length=1)] | None = (
        None
    )
    clusters: Annotated[int, Field(ge=2)] | None = None
    hierarchy: HierarchySettings = HierarchySettings()
    train: TrainSettings = TrainSettings()
    fsft: FsftSettings = FsftSettings()


class TransferSettings(JobSettings):
    models: PathList
    out: PathText = "runs/transfer"
    reference: str | None = None


SettingsT = TypeVar("SettingsT", bound=Section)


def load_settings(
    kind: type[SettingsT],
    config: Path | None = None,
    flags: Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
) -> SettingsT:
    """The config file, then the flags that were given, then KEY=VALUE: the later one wins."""
    values = _read_config(config) if config else {}
    values |= {key: value for key, value in (flags or {}).items() if value is not None}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not KEY=VALUE. For example: train.epochs=5")
        _assign(values, key.strip(), _parse_yaml(text, override))
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        origin = f"{config}: " if config else ""
        raise InputError("\n".join(origin + _explain(kind, e) for e in error.errors())) from None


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


def _read_config(config: Path) -> dict[str, Any]:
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
        return f"unknown setting {key!r}. {suggest(key, setting_names(kind))}"
    if error["type"] == "missing":
        return f"{key!r} is not set. Give --{key.removesuffix('s')}, or set it in a config file."
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}."
    if error["type"] == "model_type":
        keys = [name for name in setting_names(kind) if name.startswith(f"{key}.")]
        return f"{key!r} is a section, not a value. Set one of {', '.join(keys)}."
    return f"{key}={error['input']}: {error['msg']}."
