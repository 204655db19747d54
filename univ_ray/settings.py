"""Typed settings. docs/configuration.md explains each."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args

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
    model_validator,
)

DEMO_CONFIG = Path(__file__).with_name("demo.yaml")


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
PathList = Annotated[list[PathText], BeforeValidator(_as_list), Field(min_length=1)]
Names = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
OneModel = Annotated[list[PathText], BeforeValidator(_as_list), Field(max_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Objective = Literal["u-ovr", "w-ovr", "mul", "rnk", "war"]
Precision = Literal["auto", "fp32", "bf16"]
Texts = Annotated[list[str], BeforeValidator(_as_list)]
Several = Annotated[int, Field(ge=2)]
# Of a batch, for batch normalisation to go by one worker's own (Goyal et al., 2017).
IMAGES_PER_WORKER = 32
SENTENCE_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
    always_keyed: ClassVar[str] = ""  # see `keyed`


class HierarchySettings(Section):
    groups: PathText | None = None
    is_a: PathText | None = None
    names: PathText | None = None
    nodes: PathText | None = None
    level: PositiveInt | None = None
    super_groups: PathText | None = None
    super_nodes: PathText | None = None
    extra_groups: PathText | None = None

    def files(self) -> list[str]:
        return list(self.model_dump(exclude={"level"}, exclude_none=True).values())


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


class FsftSettings(Section):
    alpha: Share = 0.1
    epochs: PositiveInt | None = None
    narrow: bool = True


class FtdgSettings(Section):
    min_images: PositiveInt | None = None
    accuracy: Share = 0.75
    classes: Several | None = None
    always_keyed = "min_images accuracy classes"


class MethodRecipe(Section):
    """The steps of a method, in the order in which they are taken."""

    about: str = ""
    problems: Names = ["original"]
    joint: Literal["softmax", "sigmoid"] | None = None
    then: str | None = None
    alpha: Share | None = None
    epochs: PositiveInt | Literal["all"] | None = None
    narrow: bool | None = None
    distil: bool = False
    readout: bool = False
    reduce: PositiveInt | Literal["reference"] | None = None
    control_of: str | None = None


class ReadOut(Section):
    layers: NonNegativeInt = 4
    grid: Annotated[int, Field(ge=1, le=8)] = 2
    flip: bool = True
    always_keyed = "layers grid flip"


class ProbeSettings(Section):
    protocol: Literal["svm", "logistic", "knn", "kshot", "retrieval", Objective] = "svm"
    metric: Literal["accuracy", "mean_per_class_accuracy"] = "accuracy"
    lam: PositiveFloat | None = None
    rho: Annotated[float, Field(gt=0, lt=1)] = 0.1
    step: Annotated[list[PositiveFloat], BeforeValidator(_as_list), Field(min_length=1)] | None = (
        None
    )
    decay: bool = False
    average: bool = True
    epochs: PositiveInt = 50
    patience: NonNegativeInt = 3
    shots: PositiveInt = 5
    draws: Annotated[int, Field(ge=2)] = 10
    retrieved: PositiveInt = 10
    always_keyed = (
        "protocol metric lam rho step decay average epochs patience shots draws retrieved"
    )

    @model_validator(mode="after")
    def _consistent(self) -> ProbeSettings:
        if self.decay and not self.lam:
            raise ValueError("a decaying step is 1 / (lam * t), so decay needs lam. Set it")
        if not self.patience and len(self.step or ()) > 1:
            raise ValueError("choosing among steps needs validation, so patience must be above 0")
        return self

    @property
    def measures(self) -> str:
        return f"map@{self.retrieved}" if self.protocol == "retrieval" else self.metric

    def in_effect(self) -> dict[str, Any]:
        """Only what the protocol reads, so that changing the rest computes nothing anew."""
        descent = {"lam", "step", "decay", "average", "epochs", "patience"}
        own = {
            **dict.fromkeys(get_args(Objective), descent),
            "w-ovr": descent | {"rho"},
            "kshot": {"lam", "shots", "draws"},
            "knn": set(),
            "retrieval": {"retrieved"},
        }.get(self.protocol, {"lam"})
        return self.model_dump(include={"protocol", "metric", *own})


class ResourceSettings(Section):
    gpu: bool | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    concurrent: PositiveInt | None = None
    cpus: PositiveInt | None = None
    hold_gb: NonNegativeFloat = 1.0
    object_store_gb: Annotated[float, Field(ge=0.08)] | None = None
    checkpoint_minutes: NonNegativeFloat = 5
    compile: bool = False


class TrackingSettings(Section):
    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=500)] = "univ-ray"
    wait_minutes: NonNegativeFloat = 10


class RunSettings(Section):
    """What every command that reads images on Ray has in common."""

    max_unreadable: Share = 0.1
    precision: Precision = "auto"
    resources: ResourceSettings = ResourceSettings()


class DoctorSettings(Section):
    out: PathText | None = None
    resources: ResourceSettings = ResourceSettings()
    tracking: TrackingSettings = TrackingSettings()


class JobSettings(RunSettings):
    """What every job has in common."""

    out: PathText
    cache: PathText | None = None
    seed: NonNegativeInt = 0
    seeds: Annotated[list[NonNegativeInt], BeforeValidator(_as_list)] = []
    split_seed: NonNegativeInt = 0
    score_on: Literal["test", "val"] = "test"
    tracking: TrackingSettings = TrackingSettings()

    @property
    def every_seed(self) -> list[int]:
        return list(dict.fromkeys(self.seeds)) or [self.seed]


class TargetSettings(JobSettings):
    """Of the jobs that fit classifiers on targets."""

    targets: PathList
    probe: ProbeSettings = ProbeSettings()


class MuldipSettings(TargetSettings):
    source: PathText
    extra: PathText | None = None
    out: PathText = "runs/muldip"
    image_size: Annotated[int, Field(ge=8, le=1024)] | None = None
    methods: Texts = ["reference", "ensemble", "muldip"]
    recipes: dict[str, MethodRecipe] = {}
    groupings: Names | None = None
    clusters: Several | None = None
    subclasses: Several = 3
    parts: Several = 2
    encoder: PathText = SENTENCE_ENCODER
    hierarchy: HierarchySettings = HierarchySettings()
    train: TrainSettings = TrainSettings()
    fsft: FsftSettings = FsftSettings()
    ftdg: FtdgSettings = FtdgSettings()
    readout: ReadOut = ReadOut()


class AnalyzeSettings(MuldipSettings):
    out: PathText = "runs/analyze"
    methods: Texts = ["mucale"]
    analysed_images: Annotated[int, Field(ge=16, le=50_000)] = 2000


class TransferSettings(TargetSettings):
    models: PathList
    out: PathText = "runs/transfer"
    reference: str | None = None


class LinearSettings(TargetSettings):
    models: Annotated[list[PathText], BeforeValidator(_as_list)] = []
    out: PathText = "runs/linear"
    methods: Names = list(get_args(Objective))
    pq: PositiveInt | None = None


class TaxonomySettings(Section):
    is_a: PathText | None = None
    names: PathText | None = None
    class_nodes: PathText | None = None
    under: str | None = None


class EmbeddingSettings(Section):
    objective: Literal["war", "mul", "rnk", "ridge", "dap"] = "war"
    lam: PositiveFloat | None = None
    step: PositiveFloat = 0.02
    epochs: PositiveInt | None = None
    mu: NonNegativeFloat | None = 0.01
    values: Literal["continuous", "binary", "signed"] = "continuous"
    centre: bool = True
    normalize: bool = True
    dimensions: PositiveInt | None = None
    shorten: Literal["svd", "sample"] = "svd"
    always_keyed = "objective lam step epochs mu values centre normalize dimensions shorten"

    def in_effect(self, few_shot: bool) -> dict[str, Any]:
        if self.objective == "dap":
            return self.model_dump(include={"objective", "lam"})
        unused = {"step", "epochs", "mu"} if self.objective == "ridge" else set()
        return self.model_dump(exclude=unused if few_shot else unused | {"mu"})


class ZeroshotSettings(JobSettings):
    targets: Annotated[PathList, Field(max_length=1)]
    models: OneModel = []
    out: PathText = "runs/zeroshot"
    methods: Names | None = None
    attributes: PathText | None = None
    descriptions: PathText | None = None
    unseen: PathText | None = None
    encoder: PathText = SENTENCE_ENCODER
    hierarchy: TaxonomySettings = TaxonomySettings()
    embedding: EmbeddingSettings = EmbeddingSettings()
    generalised: bool = True
    shots: Annotated[list[PositiveInt], BeforeValidator(_as_list)] = []
    draws: PositiveInt = 3


Level = Literal["superordinate", "basic", "subordinate"]


class SignatureSettings(Section):
    top_k: PositiveInt = 50
    alpha: PositiveFloat | None = None
    subordinates: PositiveInt | None = 50
    levels: Annotated[list[Level], BeforeValidator(_as_list), Field(min_length=1)] = list(
        get_args(Level)
    )
    pooling: Literal["max", "sum"] = "max"
    boxes: PathText | None = None


class DetectorSettings(Section):
    lam: PositiveFloat | None = None
    positives: PositiveInt = 1000
    negatives: PositiveInt = 100
    always_keyed = "lam positives negatives"


class SemanticSettings(TargetSettings):
    source: PathText | None = None
    models: OneModel = []
    bank: PathText | None = None
    out: PathText = "runs/semantic"
    methods: Names | None = None
    hierarchy: TaxonomySettings = TaxonomySettings()
    detectors: DetectorSettings = DetectorSettings()
    signature: SignatureSettings = SignatureSettings()


class TextSettings(Section):
    features: Literal["tfidf", "words", "sentence"] = "tfidf"
    vectors: PathText | None = None
    vocabulary: PositiveInt = 5000


class AlignmentSettings(Section):
    loss: Literal["ranking", "infonce", "image-to-text", "text-to-image", "two-way", "cca"] = (
        "ranking"
    )
    lam_pairs: NonNegativeFloat = 1
    lam_reverse: NonNegativeFloat = 1
    lam_visual: NonNegativeFloat = 0.001
    lam_textual: NonNegativeFloat = 0.001
    schedule: Literal["parallel", "sequential", "sequential-parallel", "alternating"] = (
        "sequential-parallel"
    )
    shared: bool = True
    visual_clusters: Several | None = None
    textual_clusters: Several | None = None
    nearest: PositiveInt = 1
    margin: PositiveFloat = 0.15
    temperature: PositiveFloat = 0.05
    ridge: PositiveFloat = 0.3
    directions: PositiveInt = 128
    hidden: PositiveInt = 2048
    width: PositiveInt = 512
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3
    input_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    epochs: PositiveInt = 12
    batch_size: Several = 128
    learning_rate: PositiveFloat = 0.003
    always_keyed = (
        "loss lam_pairs lam_reverse lam_visual lam_textual schedule shared visual_clusters "
        "textual_clusters nearest margin temperature ridge directions hidden width dropout "
        "input_dropout epochs batch_size learning_rate"
    )

    @property
    def uses_namecons(self) -> bool:
        return self.loss in ("ranking", "infonce") and bool(self.lam_visual or self.lam_textual)

    def in_effect(self) -> dict[str, Any]:
        if self.loss == "cca":
            return self.model_dump(include={"loss", "ridge", "directions"})
        used = {"loss", "hidden", "dropout", "input_dropout", "epochs", "batch_size"}
        used |= {"learning_rate"} | {
            "ranking": {"width", "lam_pairs", "lam_reverse", "margin"},
            "infonce": {"width", "lam_pairs", "lam_reverse", "temperature"},
            "two-way": {"width"},
        }.get(self.loss, set())
        if self.uses_namecons:
            used |= {"lam_visual", "lam_textual", "schedule", "shared", "nearest"}
            used |= {"visual_clusters", "textual_clusters"}
        return self.model_dump(include=used)


class NamrankSettings(JobSettings):
    targets: Annotated[PathList, Field(max_length=1)]
    captions: PathText
    models: OneModel = []
    made_by: PathText | None = None
    out: PathText = "runs/namrank"
    methods: Names = ["ranking", "namrank", "infonce"]
    encoder: PathText = SENTENCE_ENCODER
    text: TextSettings = TextSettings()
    alignment: AlignmentSettings = AlignmentSettings()


class SearchSettings(Section):
    job: str | None = None
    over: Texts = []
    space: dict[str, Any] = {}
    method: str | None = None
    trials: PositiveInt = 16
    concurrent: PositiveInt | None = None
    stop_early: bool = True


class TuneSettings(Section):
    """Beside these, a search takes the settings of the job that it searches."""

    search: SearchSettings = SearchSettings()


# A job's module in `pipelines` has its name, and a function `plan` that takes these settings.
JOBS: dict[str, type[JobSettings]] = {
    "muldip": MuldipSettings,
    "transfer": TransferSettings,
    "linear": LinearSettings,
    "analyze": AnalyzeSettings,
    "zeroshot": ZeroshotSettings,
    "semantic": SemanticSettings,
    "namrank": NamrankSettings,
}
