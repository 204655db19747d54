"""The settings of `muldip` and `analyze`."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from univ_ray.jobs.settings import TargetSettings
from univ_ray.models.spec import ReadOut
from univ_ray.settings import SENTENCE_ENCODER, Listed, Names, PathText, Section, Several, Share
from univ_ray.training.settings import Loss, TopSettings, TrainSettings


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
    top: bool = False
    joint: Loss | None = None
    then: str | None = None
    alpha: Share | None = None
    epochs: PositiveInt | Literal["all"] | None = None
    narrow: bool | None = None
    distil: bool = False
    readout: bool = False
    reduce: PositiveInt | Literal["reference"] | None = None
    control_of: str | None = None


class MuldipSettings(TargetSettings):
    source: PathText
    extra: PathText | None = None
    out: PathText = "runs/muldip"
    image_size: Annotated[int, Field(ge=8, le=1024)] | None = None
    methods: Listed[str] = ["reference", "ensemble", "muldip"]
    recipes: dict[str, MethodRecipe] = {}
    groupings: Names | None = None
    clusters: Several | None = None
    subclasses: Several = 3
    parts: Several = 2
    encoder: PathText = SENTENCE_ENCODER
    hierarchy: HierarchySettings = HierarchySettings()
    train: TrainSettings = TrainSettings()
    top: TopSettings = TopSettings()
    fsft: FsftSettings = FsftSettings()
    ftdg: FtdgSettings = FtdgSettings()
    readout: ReadOut = ReadOut()


class AnalyzeSettings(MuldipSettings):
    out: PathText = "runs/analyze"
    methods: Listed[str] = ["mucale"]
    analysed_images: Annotated[int, Field(ge=16, le=50_000)] = 2000
