"""Fine-tuning a pretrained network from pixels: its defaults, and the stage that does it."""

import functools
import math
from collections.abc import Sequence

from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.spec import ModelSpec, NetworkSpec
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.training.data import TrainingSet
from univ_ray.training.imitation import TeacherComponents
from univ_ray.training.settings import (
    IMAGES_PER_WORKER,
    Depth,
    FineTuneSettings,
    TrainingSpec,
    TrainSettings,
)
from univ_ray.training.stage import Train

_BASE_BATCH = 64
_MAX_BATCH = 2048
_MIN_STEPS_AN_EPOCH = 32
# Peak rates at `_BASE_BATCH`. Batch normalisation makes a network tolerate far larger steps.
_RATES: dict[Depth, float] = {"top": 1e-4, "lora": 5e-4, "all": 1e-4}
_BATCH_NORM_RATE = 1e-3
_LAYER_DECAY, _BATCH_NORM_LAYER_DECAY = 0.75, 0.9
_IMAGES_TO_SEE, _MIN_EPOCHS, _MAX_EPOCHS = 400_000, 10, 30
_MIN_CROP_AREA = 0.6
_MIN_IMAGES_FOR_ALL = 50_000  # With fewer, LoRA does as well on a transformer, and costs less.


def fine_tune(
    label: str,
    sets: Sequence[TrainingSet],
    start: NetworkStage,
    settings: FineTuneSettings,
    seed: int,
    resources: ResourceSettings,
    precision: str = "auto",
    seconds: float | None = None,
    components: TeacherComponents | None = None,
    asks_teacher: bool = False,
) -> Train:
    """Describe a fine-tuning that streams pixels, with a head that starts as a linear probe.

    Args:
        label: Its name in the terminal and in Ray's dashboard.
        sets: What it learns. Each needs `frozen_features`, from `start`, for the probe.
        start: The pretrained network. For the depth `top` it must be an `Import`; any other kind
            of stage must have run.
        settings: What is unset there gets its default for this network and so many images.
        seed: Of the order of the images, their augmentation and any new weights.
        resources: The job's.
        precision: Of its forward and backward passes.
        seconds: The most time to train for. The schedule is shortened to end within it.
        components: A teacher's features of the `sets`, which it learns beside any labels.
        asks_teacher: Whether that teacher also runs on each augmented image.
    """
    spec = start.spec if isinstance(start, Import) else ModelSpec.read(start.folder).networks[0]
    images = int(sum(training_set.planned_images for training_set in sets))
    depth = settings.depth or "all"
    batch_size = settings.batch_size or default_batch_size(images, resources.workers or 1)
    training = TrainSettings().model_copy(
        update={
            "backbone": spec.backbone,
            "pretrained": True,
            "epochs": settings.epochs or default_epochs(images),
            "batch_size": batch_size,
            "optimizer": "adamw",
            "learning_rate": settings.learning_rate or default_rate(spec, depth, batch_size),
            "flip": bool(settings.flip),
            "precision": "auto" if precision == "int8" else precision,
        }
    )
    usual_decay = _BATCH_NORM_LAYER_DECAY if has_batch_norm(spec) else _LAYER_DECAY
    recipe = TrainingSpec(
        spec,
        training,
        seed,
        width=None,
        trainable=depth,
        head="probe",
        layer_decay=(settings.layer_decay or usual_decay) if depth == "all" else None,
        lora_rank=settings.lora_rank if depth == "lora" else None,
        averages_weights=depth == "all",
        min_crop_area=_MIN_CROP_AREA,
        seconds=seconds,
    )
    search = None
    if depth == "top":
        assert isinstance(start, Import)
        search = SplitPointSearch(start, settings.share)
    teachers = components.teachers if components and asks_teacher else ()
    return Train(label, sets, recipe, start, teachers, resources, search, components)


def default_depth(spec: NetworkSpec, images: int) -> Depth:
    return "all" if images >= _MIN_IMAGES_FOR_ALL or has_batch_norm(spec) else "lora"


def default_batch_size(images: int, workers: int) -> int:
    """Return a batch that keeps each worker busy, as far as an epoch still has enough steps."""
    largest = max(IMAGES_PER_WORKER, images // _MIN_STEPS_AN_EPOCH)
    return min(_BASE_BATCH * workers, largest, _MAX_BATCH)


def default_epochs(images: int) -> int:
    """Return the epochs after which more seldom help."""
    return min(max(round(_IMAGES_TO_SEE / images), _MIN_EPOCHS), _MAX_EPOCHS)


def default_rate(spec: NetworkSpec, depth: Depth, batch_size: int) -> float:
    """Return the peak learning rate. It grows with the square root of the batch, as suits Adam."""
    rate = _BATCH_NORM_RATE if has_batch_norm(spec) else _RATES[depth]
    return float(f"{rate * math.sqrt(batch_size / _BASE_BATCH):.2g}")


def has_batch_norm(spec: NetworkSpec) -> bool:
    return _has_batch_norm(spec.model_dump_json())


@functools.cache
def _has_batch_norm(spec: str) -> bool:
    from univ_ray.models.backbones import build_backbone
    from univ_ray.models.initialization import SkipRandomInit

    with SkipRandomInit():
        backbone = build_backbone(NetworkSpec.model_validate_json(spec))
    return any(name.endswith("running_mean") for name, _ in backbone.named_buffers())
