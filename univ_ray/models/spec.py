"""How a saved model is described: model.json, beside one safetensors file per network."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from univ_ray.data.images import View
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.errors import InputError, check_format, some
from univ_ray.migrate import upgrade_model
from univ_ray.settings import Section
from univ_ray.storage import Location

MODEL_FORMAT = 3
INT8_FILE = "int8.onnx"  # the networks in int8, beside their weights
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TEXT_SPACE = "text_space"  # the backbone that gives a CLIP-style model's unit image vectors
SMALL_WIDTH = 512  # of the neck on the `small` backbone


class ReadOut(Section):
    layers: NonNegativeInt = 4
    """How many of the backbone's last inner layers add their features."""
    grid: Annotated[int, Field(ge=1, le=8)] = 2
    """Each is pooled to this many cells a side."""
    flip: bool = True
    """Average with the mirrored image's features."""
    tokens: bool = False
    """Add the class token of each of a transformer's inner layers too."""
    always_keyed = "layers grid flip"


EVERY_LAYER = ReadOut(layers=100, grid=1, flip=False, tokens=True)


class SplitPoint(BaseModel, frozen=True, extra="forbid"):
    """The split point between a network's frozen prefix and the part that is fine-tuned."""

    layer: str
    shape: tuple[int, ...]  # of that layer's output, for one image
    share: float  # of the network's multiply-adds after the split point
    last_mlp: str | None = None  # a layer of which the features need only the first token


class Growth(BaseModel, frozen=True, extra="forbid"):
    """The units that GrowBrain added to the neck and to the layer below it."""

    neck: int
    hidden: int = 0
    always_keyed: ClassVar[str] = "hidden"


class NetworkSpec(BaseModel, frozen=True, extra="forbid"):
    """All that is needed to build a network and to prepare its input."""

    # `small`, `timm/NAME`, `torchvision/NAME`, `transformers/NAME`, or `descriptor`;
    # or, over its `members`, `fusion`, `regions`, `signature`, `branch` or `text_space`
    backbone: str
    view: View
    mean: tuple[float, float, float] = IMAGENET_MEAN
    std: tuple[float, float, float] = IMAGENET_STD
    neck: int | None = None  # the width of the dense layer on top of the backbone
    config: dict[str, Any] | None = None  # of a transformers model, a descriptor or a head
    growth: Growth | None = None
    readout: ReadOut | None = None
    members: list[NetworkSpec] = []
    projection: int | None = None  # the width of a last, linear layer
    scales: tuple[float, ...] | None = None  # of the read-out's parts; one at zero is left out
    commit: str | None = None  # on the Hugging Face Hub, of the weights that it started from
    always_keyed: ClassVar[str] = "mean std neck config growth readout members projection"
    never_keyed: ClassVar[str] = "commit"  # The key of its import holds that.

    @property
    def is_sparse(self) -> bool:
        return self.backbone == "signature" and (self.config or {})["rule"] != "dense"


@dataclass(frozen=True, kw_only=True)
class NetworkSize:
    width: int
    parameters: int
    multiply_adds: int  # for one image
    sparse: bool = False
    parts: tuple[int, ...] = ()  # the widths of a read-out's parts


class SignatureSpec(BaseModel, frozen=True, extra="forbid"):
    """A bank's concepts, and the rule that keeps some of their scores."""

    names: list[str]
    nodes: list[str]  # in a hierarchy; without one, the names again
    levels: list[str]
    # So many first concepts are a classifier's outputs, and go through a softmax together.
    exclusive: int = 0
    rule: Literal["dense", "topk", "cbs", "dcl"] = "dense"
    count: int | None = None  # of concepts for topk, and of subordinate ones for dcl
    alpha: float = 0
    kept_levels: list[str] = []
    descendants: dict[int, list[int]] = {}  # of each superordinate concept
    pooling: Literal["max", "sum"] | None = None  # over regions
    power: float = 1  # to which the kept scores are raised

    def to_config(self) -> dict[str, Any]:
        """Give it as a network's `config`. The usual power is left out, and so is in no key."""
        return self.model_dump(mode="json", exclude={"power"} if self.power == 1 else None)


def largest_alpha(concepts: int) -> float:
    """Compute H / C for flat scores. Above it, CBS keeps only the best concept of any image."""
    return math.log2(concepts) / concepts


def gives_only_patches(config: dict[str, Any]) -> bool:
    """Say whether a transformers model's output is tokens, with no class token among them."""
    return config.get("model_type") == "ijepa" or config.get("reshape_last_stage") is False


def raw_input_spec(backbone: str, view: View, **details: Any) -> NetworkSpec:
    """Describe a backbone that takes pixels in [0, 1] as they are."""
    return NetworkSpec(backbone=backbone, view=view, mean=(0, 0, 0), std=(1, 1, 1), **details)


class Reading(BaseModel, frozen=True, extra="forbid"):
    """How a target's images became the features on which its probe was fitted and scored."""

    precision: str = "fp32"
    pixel_scale: PixelScale | None = None


class ModelSpec(BaseModel, frozen=True, extra="forbid"):
    format: int = MODEL_FORMAT
    networks: list[NetworkSpec]
    normalize: bool = True  # divide each network's features by their largest magnitude
    probes: list[str] = []  # the targets that have a saved classifier
    readings: dict[str, Reading] = {}  # by target
    pixel_scale: PixelScale | None = None  # of scientific images, where no target is named

    @classmethod
    def read(cls, folder: Location) -> ModelSpec:
        file = folder / "model.json"
        content = file.read_json() if folder.is_dir() else None
        if not isinstance(content, dict):
            raise InputError(f"{folder}: no readable model.json. {which_model(folder)}")
        check_format(content.get("format"), MODEL_FORMAT, file)
        try:
            return cls.model_validate(upgrade_model(content))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(f"{file}: damaged at {problem['loc']}: {problem['msg']}.") from None

    @classmethod
    def of_networks(cls, folder: Location) -> ModelSpec:
        spec = cls.read(folder)
        if not spec.networks:
            raise InputError(
                f"{folder}: it was fitted on ready features, so it cannot read images. "
                "`univ-ray predict` applies it to a Parquet file of such features."
            )
        return spec

    def reading_of(self, target: str) -> Reading:
        return self.readings.get(target, Reading(pixel_scale=self.pixel_scale))

    def write(self, folder: Location) -> None:
        (folder / "model.json").write_json(self.model_dump(mode="json") | {"format": MODEL_FORMAT})


def signature_of(model: str) -> SignatureSpec:
    """Read a semantic model's concepts."""
    networks = ModelSpec.read(Location.of(model)).networks
    if [network.backbone for network in networks] != ["signature"]:
        raise InputError(f"{model}: it knows no concepts. Use a model of `univ-ray semantic`.")
    return SignatureSpec.model_validate(networks[0].config)


def which_model(given: Location) -> str:
    """Word the remedy for a folder that is no model: often a job's output, with models below."""
    models = given if given.name == "models" else given / "models"
    files = models.walk() if models.is_dir() else []
    paths = (info.path for info in files if info.base_name == "model.json")
    saved = sorted(models.scheme + path.removesuffix("/model.json") for path in paths)
    return f"Choose from {some(saved)}." if saved else "Give a folder such as OUT/models/muldip."


def weights_file(folder: Location, index: int = 0) -> Location:
    return folder / f"network-{index}.safetensors"


def probe_file(folder: Location, index: int = 0) -> Location:
    return folder / f"probe-{index}.safetensors"


def space_file(folder: Location) -> Location:
    return folder / "space.safetensors"


def default_view(size: int) -> View:
    """Return the view of a network that is trained here: the whole image, squashed to a square."""
    return View(size, size, squash=True)


def split_size(name: str) -> tuple[str, int | None]:
    """Split `NAME@SIZE`."""
    match = re.fullmatch(r"(.+)@([1-9]\d{0,3})", name)
    return (match[1], int(match[2])) if match else (name, None)
