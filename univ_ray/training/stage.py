"""The stage that trains an image network, in whole or in part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from univ_ray.data.loader import Loader
from univ_ray.data.shards import JoinedShards, Shards
from univ_ray.keys import key_values
from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.features import Features, count_multiply_adds
from univ_ray.models.spec import NetworkSize, SplitPoint
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, Work, Worker
from univ_ray.storage import Location
from univ_ray.training.data import LabelEncoder, TrainingSet, mean_features
from univ_ray.training.problems import ProblemStage
from univ_ray.training.settings import (
    IMAGES_PER_WORKER,
    TopSettings,
    TrainingSpec,
    choose_batch_size,
)

SHUFFLE_BYTES = 2**29
_VALIDATION_BATCH = 128
_MIN_IMAGES_PER_WORKER = 4  # `turned` needs one for each quarter turn.
_MIN_STEP_SECONDS = 0.01


@dataclass(frozen=True, kw_only=True)
class Trained(NetworkSize, History):
    """A network's size, and how its training went."""


class Train(TrainingStage[Trained], NetworkStage):
    """Trains a network on some data sets: from scratch, or from the network `start`.

    Three choices are independent: `sets` says what it is fed (pixels or cached activations) and
    which problems it learns; `recipe` gives the loss and the head; and `recipe.trainable` says
    which layers learn. Training only the top blocks needs a `split_point_search`. Cached
    activations allow nothing else, and cannot be augmented or shown to `teachers`.
    """

    outlived_by = ("train", "problem")

    def __init__(
        self,
        label: str,
        sets: Sequence[TrainingSet],
        recipe: TrainingSpec,
        start: NetworkStage | None = None,
        teachers: Sequence[NetworkStage] = (),
        resources: ResourceSettings | None = None,
        split_point_search: SplitPointSearch | None = None,
    ) -> None:
        self.sets = sets
        self.recipe = recipe
        self.start = start
        self.teachers = teachers
        self.resources = resources or ResourceSettings()
        self.split_point_search = split_point_search
        self.view = recipe.spec.view
        self.epochs = recipe.settings.epochs
        self.reads_pixels = not isinstance(sets[0].data, Features)
        self.validates = self.reads_pixels  # whether its curve has `val_top1`
        self.kind = "train" if self.reads_pixels else "top"

        needs: list[Stage] = [stage for s in sets for stage in (s.data, *s.problems)]
        # A forward and a backward pass through what learns are worth three forward passes.
        trained_share = split_point_search.share if split_point_search else 1
        passes = 3 * trained_share
        if self.reads_pixels:  # Cached activations already rest on the start and the split point.
            needs += filter(None, [start, *teachers, split_point_search])
            passes += 1 - trained_share + sum(teacher.passes for teacher in teachers)
        cost = passes * self.forward_cost(sum(s.planned_images for s in sets) * self.epochs)
        super().__init__(sets[0].data.store, label, self._key_fields(), needs, cost)

    @classmethod
    def from_activations(
        cls,
        label: str,
        sets: Sequence[TrainingSet],
        settings: TopSettings,
        seed: int,
        resources: ResourceSettings,
    ) -> "Train":
        """Describe the partial fine-tuning of the network whose activations `sets` have cached."""
        cached = sets[0].data
        assert isinstance(cached, Features)
        search = cached.split_point_search
        epochs = settings.epochs_for(sum(s.images for s in sets))
        settings = settings.model_copy(update={"epochs": epochs})
        recipe = TrainingSpec.for_top_blocks(search.network.spec, settings, seed, cached.precision)
        return cls(label, sets, recipe, search.network, (), resources, search)

    def _key_fields(self) -> dict[str, Any]:
        recipe, first = self.recipe, self.sets[0]
        fields = key_values(recipe) | {
            "spec": recipe.spec.model_dump(mode="json", exclude_defaults=True),
            "teachers": len(self.teachers),
        }
        fields["kept_rate"] = fields.pop("lr_multiplier")
        sets = [[bool(s.problems), s.limit, s.spares_validation] for s in self.sets]
        if not isinstance(first.data, Features):
            return fields | {"sources": sets} if len(sets) > 1 or first.limit else fields
        # The usual recipe for top blocks follows from these few settings.
        top = recipe.settings.model_dump(include={"epochs", "batch_size", "learning_rate"})
        usual = TrainingSpec.for_top_blocks(
            recipe.spec, TopSettings.model_construct(**top), recipe.seed, first.data.precision
        )
        short = {**top, "sources": sets, "seed": recipe.seed}
        return short if recipe == usual else short | {"recipe": fields}

    @property
    def problems(self) -> list[ProblemStage]:
        return [problem for training_set in self.sets for problem in training_set.problems]

    @property
    def classes(self) -> list[int]:
        """The number of classes of each problem."""
        counts = []
        for training_set in self.sets:
            given = [len(problem.result.groups) for problem in training_set.problems]
            counts += given or [len(training_set.samples.classes)]
        return counts

    @property
    def continues(self) -> "Train | None":
        """The training whose weights it starts from."""
        return self.start if isinstance(self.start, Train) else None

    @property
    def images(self) -> int:
        return sum(training_set.images for training_set in self.sets)

    @property
    def batch_size(self) -> int:
        """The batch of all workers together."""
        recipe = self.recipe
        return choose_batch_size(self.images, recipe.settings.batch_size, recipe.trainable)

    @property
    def max_workers(self) -> int:
        fewest = _MIN_IMAGES_PER_WORKER if self.resources.workers else IMAGES_PER_WORKER
        return max(1, self.batch_size // fewest)

    @property
    def memory_remedy(self) -> str:
        if self.recipe.trainable == "top":
            return f"Lower top.batch_size from {self.batch_size}, or top.share."
        return (
            f"Lower train.batch_size from {self.batch_size}, or raise resources.workers to share "
            "each batch among more GPUs."
        )

    def parameters(self) -> dict[str, Any]:
        parameters = {
            **self.recipe.settings.model_dump(),
            "batch_size": self.batch_size,
            "images": self.images,
            "problem": "+".join(problem.label for problem in self.problems) or "original",
            "classes": self.classes[0],
            "kept_rate": self.recipe.lr_multiplier,
            "network_seed": self.recipe.seed,
        }
        if self.split_point_search:
            parameters["share"] = self.split_point_search.share
        return parameters

    def estimate_seconds(self, units: int, rate: float) -> float:
        steps = self.epochs * (self.images // self.batch_size)
        computing = max(count_multiply_adds(self) / (rate * units), steps * _MIN_STEP_SECONDS)
        return computing + super().estimate_seconds(units, rate) / units

    def run(self, plan: Plan) -> Trained:
        return self.fit(plan, self.work(plan))

    def work(self, plan: Plan) -> Work:
        """Return the function that each worker runs. `continues` need not have run yet."""
        if plan.workers < (self.resources.workers or 1):
            section = "top" if self.recipe.trainable == "top" else "train"
            self.notes.append(
                f"a batch of {self.batch_size} images has room for only {plan.workers} worker(s). "
                f"Raise {section}.batch_size to use more."
            )
        inputs = JoinedShards.of_members([s.inputs() for s in self.sets])
        in_memory = inputs.rows * inputs.row_bytes <= self.resources.hold_gb * 2**30
        batch_size = max(plan.workers, min(self.batch_size, inputs.of("train").rows))
        encoder = LabelEncoder(self.sets)
        features = None
        if self.recipe.head == "cosine":
            features = JoinedShards.of_members([s.features() for s in self.sets])
        search = self.split_point_search
        return partial(
            _train,
            recipe=self.recipe,
            start=self.start.folder if self.start else None,
            teachers=[teacher.folder for teacher in self.teachers],
            split_point=search.split_point if search else None,
            reads_pixels=self.reads_pixels,
            loader=Loader(inputs, encoder, batch_size, in_memory, self.recipe.seed, SHUFFLE_BYTES),
            encoder=encoder,
            initial_features=features,
            resources=self.resources,
        )


def _train(
    worker: Worker,
    *,
    recipe: TrainingSpec,
    start: Location | None,
    teachers: list[Location],
    split_point: SplitPoint | None,
    reads_pixels: bool,
    loader: Loader,
    encoder: LabelEncoder,
    initial_features: Shards | None,
    resources: ResourceSettings,
) -> NetworkSize | None:
    """Train on one worker. The first one saves the network, and returns its size."""
    import torch

    from univ_ray.models.devices import on_device
    from univ_ray.models.network import Network
    from univ_ray.training.image_trainer import ImageTrainer
    from univ_ray.training.losses import LOSSES, CosineHead, Distillation, Task
    from univ_ray.training.trainable import prepare_network

    torch.manual_seed(recipe.seed)
    network = Network.load(start) if start else Network(recipe.spec)
    trainable = prepare_network(network, recipe, split_point)

    settings = recipe.settings
    task: Task
    if teachers:
        loaded = [on_device(Network.load(folder), worker.device) for folder in teachers]
        task = Distillation(encoder.classes, settings.label_smoothing, loaded, encoder.multi_label)
    else:
        task = LOSSES[recipe.loss](
            encoder.classes, settings.label_smoothing, recipe.variation, encoder.multi_label
        )
    head = None
    if initial_features:
        head = CosineHead(task, *map(torch.from_numpy, mean_features(initial_features, encoder)))

    trainer = ImageTrainer(
        network,
        task,
        settings,
        loader.steps_per_epoch * settings.epochs,
        worker.device,
        trainable=trainable,
        head=head,
        activations_at=None if reads_pixels else split_point,
        compiled=resources.compile and reads_pixels,
    )

    def validate() -> dict[str, float]:
        if not reads_pixels:
            return {}
        # It follows the training batch, so that one setting cures a lack of memory.
        size = min(_VALIDATION_BATCH, 4 * loader.batch_size // worker.size)
        return {"val_top1": trainer.top1(loader.every_row("val", size, worker.rank, worker.size))}

    trainer.fit(loader, worker, validate, resources.checkpoint_minutes)
    if worker.rank:
        return None
    network.save(worker.folder)
    return network.size()
