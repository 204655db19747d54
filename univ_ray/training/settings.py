"""The settings of a network's training, and the complete recipe that is made from them."""

from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from univ_ray.models.spec import NetworkSpec
from univ_ray.settings import PathText, Precision, Section, Share

Loss = Literal["softmax", "sigmoid"]  # the keys of `losses.LOSSES`
Depth = Literal["top", "lora", "all"]  # the cases of `trainable.prepare_network`
# The functions of `variations`, each with the number of labels that it makes of a class.
VARIATIONS = {"turned": 4, "recoloured": 1, "zoomed": 1}
# Below this, batch normalisation needs the other workers' statistics too (Goyal et al., 2017).
IMAGES_PER_WORKER = 32

_MAX_BATCH = 256
# The smallest default batch, and the steps that an epoch must have before the batch grows.
_DEFAULT_BATCH: dict[Depth, tuple[int, int]] = {"all": (16, 32), "top": (32, 512)}
_TOP_STEPS, _MAX_TOP_EPOCHS = 100, 8
# Learning rate and weight decay, at a batch size of 256.
_OPTIMIZER_DEFAULTS = {"muon": (0.04, 0.1), "adamw": (1e-3, 0.05), "sgd": (0.1, 5e-4)}


class OptimizerChoice(NamedTuple):
    name: str
    learning_rate: float
    weight_decay: float


class TrainSettings(Section):
    """How a whole network is trained."""

    backbone: PathText = "small"
    """small, or a timm or torchvision name. A bare name is timm's if timm has it."""
    pretrained: bool = False
    """Start from the backbone's published weights."""
    width: PositiveInt | None = None
    """The width of one network's features. By default 512 for small, and else the backbone's."""
    epochs: PositiveInt = 10
    """Epochs of the first phase."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """For all of a network's workers together. By default 1/32 of the source, from 16 to 256."""
    optimizer: Literal["muon", "adamw", "sgd"] | None = None
    """muon, adamw or sgd. By default muon for small, and else adamw."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. By default 0.04 for muon, 0.001 for adamw and 0.1 for sgd."""
    weight_decay: NonNegativeFloat | None = None
    """On matrices and kernels only. By default 0.1 for muon, 0.05 for adamw and 0.0005 for sgd."""
    label_smoothing: Share = 0.1
    """The share of each label's probability that is spread over all classes."""
    flip: bool = True
    """Mirror half of the training images."""
    precision: Literal[Precision, "fp16"] = "auto"
    """fp32, bf16, fp16, or [auto](gpus.md#precision-and-memory)."""
    always_keyed = (
        "backbone pretrained width epochs batch_size optimizer learning_rate weight_decay "
        "label_smoothing flip precision"
    )

    def choose_optimizer(self) -> OptimizerChoice:
        """Return the optimiser's settings, with the defaults in place of those that are unset."""
        name = self.optimizer or ("muon" if self.backbone == "small" else "adamw")
        rate, decay = _OPTIMIZER_DEFAULTS[name]
        decay = decay if self.weight_decay is None else self.weight_decay
        return OptimizerChoice(name, self.learning_rate or rate, decay)


class TopSettings(Section):
    """The shortcut for small sets on CPUs: the top blocks learn from cached activations."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of the network's multiply-adds that lies in the fine-tuned blocks."""
    epochs: PositiveInt | None = None
    """By default enough for 100 steps, and at most 8; `fit` then tries other numbers too."""
    batch_size: PositiveInt | None = None
    """For all workers together. By default 1/512 of the source, from 32 to 256."""
    learning_rate: PositiveFloat = 6e-5
    """The peak rate. The head's is five times that."""
    mix: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The fine-tuned weights' share in the average with the pretrained ones. `fit` varies it."""

    def epochs_for(self, images: int) -> int:
        """Return the number of epochs: a small source needs several to take enough steps."""
        steps = images // choose_batch_size(images, self.batch_size, "top")
        return self.epochs or min(_MAX_TOP_EPOCHS, -(-_TOP_STEPS // steps))


class FineTuneSettings(Section):
    """[Fine-tuning](fine-tuning.md) from pixels. `fit` chooses or searches what is left unset."""

    depth: Depth | None = None
    """top, lora or all: what `fit` trains. In `muldip`, a recipe's `finetune` says so."""
    epochs: PositiveInt | None = None
    """By default from 30 for a small set to 10 for a large one; fewer if `fit` has no time."""
    batch_size: Annotated[int, Field(ge=2)] | None = None
    """For all workers together. By default 64 for each, if an epoch then has 32 steps."""
    learning_rate: PositiveFloat | None = None
    """The peak rate. By default it follows from the network, the depth and the batch."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] | None = None
    """At the depth all, each block's rate over that of the next. By default 0.75, and 0.9 for a
    network with batch normalisation."""
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    """At the depth top, the trained blocks' share of the network's multiply-adds."""
    lora_rank: PositiveInt = 16
    """At the depth lora, the rank of each layer's update."""
    flip: bool | None = None
    """Mirror half of the training images. By default not, unless the search finds that it helps."""


class HierarchySettings(Section):
    """The files that define groupings of the source's classes."""

    groups: PathText | None = None
    """A class-to-group table: see [hierarchies](data.md#hierarchies)."""
    is_a: PathText | None = None
    """An is-a graph."""
    names: PathText | None = None
    """Names for the graph's nodes."""
    nodes: PathText | None = None
    """The graph's nodes at one categorical level."""
    level: PositiveInt | None = None
    """The depth of the hierarchical grouping; the root is 0. By default, the one whose number of
    groups is nearest to a fifth of the classes."""
    super_groups: PathText | None = None
    """As `hierarchy.groups`, for the superordinate level."""
    super_nodes: PathText | None = None
    """As `hierarchy.nodes`, for the superordinate level."""
    extra_groups: PathText | None = None
    """As `hierarchy.groups`, for the classes of `extra`."""

    def files(self) -> list[str]:
        return list(self.model_dump(exclude={"level"}, exclude_none=True).values())


@dataclass(frozen=True)
class TrainingSpec:
    """The recipe of one training. With a network to start from, that one's backbone is kept."""

    spec: NetworkSpec
    settings: TrainSettings
    seed: int
    width: int | None  # of a new neck; None keeps the network's own last layer
    lr_multiplier: float = 1.0  # for the layers that were trained before: FSFT's alpha
    loss: Loss = "softmax"
    variation: str | None = None  # of the images: a key of `VARIATIONS`
    grow: int = 0  # how many of the last layers are widened; the neck is then kept too
    trainable: Depth = "all"
    head: Literal["linear", "cosine", "probe"] = "linear"
    # For a fine-tuning from pixels, whose head is the probe:
    layer_decay: float | None = None
    lora_rank: int | None = None
    averages_weights: bool = False  # whether their moving average (EMA) is saved in their place
    min_crop_area: float | None = None
    seconds: float | None = None  # within which the schedule ends, with fewer epochs if need be
    always_keyed = "lr_multiplier loss variation grow"

    @classmethod
    def for_top_blocks(
        cls, spec: NetworkSpec, top: TopSettings, seed: int, precision: str
    ) -> "TrainingSpec":
        """Build the recipe of partial fine-tuning. `top.epochs` must be set."""
        settings = TrainSettings().model_copy(
            update={
                **top.model_dump(include={"epochs", "batch_size", "learning_rate"}),
                "backbone": spec.backbone,
                "pretrained": True,
                "optimizer": "adamw",
                "weight_decay": 0.0,
                "label_smoothing": 0.0,
                "flip": False,
                "precision": "auto" if precision == "int8" else precision,
            }
        )
        return cls(spec, settings, seed, width=None, trainable="top", head="cosine")


def choose_batch_size(images: int, given: int | None, trainable: Depth) -> int:
    """Return the batch of all workers together. A small source gets a small one, for more steps.

    It does not depend on the workers, whose number may differ when a run resumes.
    """
    if given:
        return min(images, given)
    smallest, steps = _DEFAULT_BATCH[trainable]
    return min(images, _MAX_BATCH, max(smallest, images // steps))
