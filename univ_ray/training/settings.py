"""The settings of a network's training."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from univ_ray.models.spec import NetworkSpec
from univ_ray.settings import PathText, Precision, Section, Share

Loss = Literal["softmax", "sigmoid"]  # the keys of `losses.LOSSES`
# The functions of `variations`, each with the number of labels that it makes of a class.
VARIATIONS = {"turned": 4, "recoloured": 1, "zoomed": 1}
_TOP_STEPS, _MOST_TOP_EPOCHS = 100, 8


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
    precision: Literal[Precision, "fp16"] = "auto"
    always_keyed = (
        "backbone pretrained width epochs batch_size optimizer learning_rate weight_decay "
        "label_smoothing flip precision"
    )


class TopSettings(Section):
    """How the top of a pretrained network is tuned."""

    share: Annotated[float, Field(gt=0, lt=1)] = 0.75
    epochs: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    learning_rate: PositiveFloat = 6e-5
    mix: Annotated[float, Field(gt=0, le=1)] = 0.5

    def batch_for(self, images: int) -> int:
        """Give the batch of all workers together: a large source has steps enough with more."""
        return min(images, self.batch_size or min(256, max(32, images // 512)))

    def epochs_for(self, images: int) -> int:
        """Give the epochs: a small source needs several to take enough steps."""
        steps = images // self.batch_for(images)
        return self.epochs or min(_MOST_TOP_EPOCHS, -(-_TOP_STEPS // steps))


@dataclass(frozen=True)
class TrainingSpec:
    """How a network is trained. With a network to start from, its backbone is kept."""

    spec: NetworkSpec
    settings: TrainSettings
    seed: int
    width: int  # of the neck
    kept_rate: float = 1.0
    loss: Loss = "softmax"
    variation: str | None = None  # of the images: a key of `VARIATIONS`
    grow: int = 0  # how many of the last layers are widened; the neck is then kept too
    always_keyed = "kept_rate loss variation grow"
