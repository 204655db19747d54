"""The settings of `muldip` and `analyze`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from univ_ray.jobs.settings import TargetSettings
from univ_ray.models.spec import ReadOut
from univ_ray.settings import SENTENCE_ENCODER, Listed, Names, PathText, Section, Several, Share
from univ_ray.training.settings import (
    Depth,
    FineTuneSettings,
    HierarchySettings,
    Loss,
    TopSettings,
    TrainSettings,
)


class FsftSettings(Section):
    """FSFT: a second phase that trains a new last layer, and the others at a lower rate."""

    alpha: Share = 0.1
    """The learning-rate multiplier of the layers that are kept."""
    epochs: PositiveInt | None = None
    """Epochs of the second phase. By default half of `train.epochs`, rounded up."""
    narrow: bool = True
    """Divide one network's width among the fused networks."""


class FtdgSettings(Section):
    """FTDG: how classes are selected for a second phase."""

    min_images: PositiveInt | None = None
    """The fewest images of a selected class. By default half of the median class's."""
    accuracy: Share = 0.75
    """The accuracy that a class must exceed against as many random negatives."""
    classes: Several | None = None
    """How many classes to select. By default 80% of those that pass."""
    always_keyed = "min_images accuracy classes"


class MethodRecipe(Section):
    """The steps of a method, in the order in which they are taken."""

    about: str = ""
    """A sentence for the report."""
    problems: Names = ["original"]
    """A network is trained on each. One that is named twice gets a second seed."""
    top: bool = False
    """In place of training whole networks: fine-tune the pretrained one's top blocks on each
    problem, and interpolate its weights towards their mean."""
    finetune: Depth | None = None
    """top, lora or all: [fine-tune](fine-tuning.md) the pretrained network to this depth on each
    problem, as `fit` does, with the `finetune` settings in place of those of `train`."""
    joint: Loss | None = None
    """softmax or sigmoid: train one network on all of the problems instead."""
    then: str | None = None
    """A second phase for each network: fsft, grow, grow-deeper, or another source problem."""
    alpha: Share | None = None
    """The learning-rate multiplier of the kept layers in that phase. By default `fsft.alpha`, and
    for a student that of the first phase."""
    epochs: PositiveInt | Literal["all"] | None = None
    """The length of that phase; all is `train.epochs`. By default `fsft.epochs`."""
    narrow: bool | None = None
    """Divide one network's width among the new necks. By default `fsft.narrow`."""
    distil: bool = False
    """Teach one student the features of all the networks."""
    readout: bool = False
    """Take each network's features from several layers."""
    reduce: PositiveInt | Literal["reference"] | None = None
    """Project the fusion to this width; reference is one network's."""
    control_of: str | None = None
    """In place of all the above: an ensemble of seeds with that method's training cost, and with
    its `readout` and `reduce`."""


class MuldipSettings(TargetSettings):
    source: PathText
    """The data set to train on (`--source`)."""
    extra: PathText | None = None
    """A second data set: the classes that `adding` adds, and FTDG's pool."""
    out: PathText = "runs/muldip"
    image_size: Annotated[int, Field(ge=8, le=1024)] | None = None
    """The side of the networks' input. By default 32 for small, a pretrained model's own, and
    else 224."""
    methods: Listed[str] = ["reference", "ensemble", "muldip"]
    """The [methods](methods.md#methods) to compare. The reference is always included."""
    recipes: dict[str, MethodRecipe] = {}
    """Your own methods, by name. A method's name may also carry these keys, as in
    `muldip:narrow=false`."""
    groupings: Names | None = None
    """The [source problems](methods.md#source-problems) that `muldip` fuses with the original one.
    By default those that the `hierarchy` files define, and clustering."""
    clusters: Several | None = None
    """The number of groups for clustering, names and random. By default a fifth of the classes."""
    subclasses: Several = 3
    """Clusters within each class, for finer."""
    parts: Several = 2
    """Disjoint parts of the classes, for splitting."""
    encoder: PathText = SENTENCE_ENCODER
    """The Hugging Face model that embeds the class names, for names."""
    hierarchy: HierarchySettings = HierarchySettings()
    train: TrainSettings = TrainSettings()
    top: TopSettings = TopSettings()
    finetune: FineTuneSettings = FineTuneSettings()
    fsft: FsftSettings = FsftSettings()
    ftdg: FtdgSettings = FtdgSettings()
    readout: ReadOut = ReadOut()


class AnalyzeSettings(MuldipSettings):
    out: PathText = "runs/analyze"
    methods: Listed[str] = ["mucale"]
    analysed_images: Annotated[int, Field(ge=16, le=50_000)] = 2000
    """The most validation images of the source on which the filters are compared."""
