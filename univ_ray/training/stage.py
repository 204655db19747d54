"""The stage that trains an image network, in whole or in part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from univ_ray.data.loader import ElasticLoader, Loader
from univ_ray.data.shards import JoinedShards
from univ_ray.keys import key_values
from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.features import Features, count_multiply_adds
from univ_ray.models.spec import NetworkSize
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, Work
from univ_ray.training.data import LabelEncoder, TrainingSet
from univ_ray.training.imitation import TeacherComponents
from univ_ray.training.pace import TimeLimit
from univ_ray.training.problems import ProblemStage
from univ_ray.training.settings import (
    IMAGES_PER_WORKER,
    TopSettings,
    TrainingSpec,
    choose_batch_size,
)
from univ_ray.training.worker import train_network

SHUFFLE_BYTES = 2**29
_MIN_IMAGES_PER_WORKER = 4  # `turned` needs one for each quarter turn.
_MIN_STEP_SECONDS = 0.01
_LORA_PASSES = 2.3  # It computes no gradients of the frozen weights.
_PROBE_ROWS, _PROBE_ROWS_A_CLASS = 10_000, 20


@dataclass(frozen=True, kw_only=True)
class Trained(NetworkSize, History):
    """A network's size, and how its training went."""


class Train(TrainingStage[Trained], NetworkStage):
    """Trains a network on some data sets: from scratch, or from the network `start`.

    Three choices are independent: `sets` says what it is fed (pixels or cached activations) and
    which problems it learns; `recipe` gives the loss and the head; and `recipe.trainable` says
    which layers learn. Training only the top blocks needs a `split_point_search`. Cached
    activations allow nothing else, and cannot be augmented or shown to `teachers`. A student
    learns a teacher's stored `components`, which its `teachers`, if given, compute anew.
    """

    outlived_by = ("train", "problem")
    finish_by = math.inf  # a time by `clock.now()`, for which it would shorten its schedule

    def __init__(
        self,
        label: str,
        sets: Sequence[TrainingSet],
        recipe: TrainingSpec,
        start: NetworkStage | None = None,
        teachers: Sequence[NetworkStage] = (),
        resources: ResourceSettings | None = None,
        split_point_search: SplitPointSearch | None = None,
        components: TeacherComponents | None = None,
    ) -> None:
        self.sets = sets
        self.recipe = recipe
        self.start = start
        self.teachers = teachers
        self.components = components
        self.resources = resources or ResourceSettings()
        self.split_point_search = split_point_search
        self.view = recipe.spec.view
        self.epochs = recipe.settings.epochs
        self.reads_pixels = not isinstance(sets[0].data, Features)
        self.is_fine_tuning = recipe.head == "probe"
        self.is_elastic = self.is_fine_tuning and not self.resources.workers
        self.validates = self.reads_pixels and not self.is_fine_tuning  # for `val_top1`
        self.kind = "train" if self.reads_pixels else "top"

        needs: list[Stage] = [stage for training_set in sets for stage in training_set.needs]
        # A forward and a backward pass through what learns are worth three forward passes.
        trained_share = split_point_search.share if split_point_search else 1
        passes = _LORA_PASSES if recipe.lora_rank else 3 * trained_share
        if self.reads_pixels:  # Cached activations already rest on the start and the split point.
            needs += filter(None, [start, *teachers, split_point_search, components])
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
            return fields | {"sources": sets} if len(sets) > 1 or any(sets[0][1:]) else fields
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
    def epochs_run(self) -> float:
        """The epochs that it took, which a time limit may have made fewer than `epochs`."""
        return self.result.curve[-1]["epoch"]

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
        if self.is_fine_tuning:
            return f"Lower finetune.batch_size from {self.batch_size}, or set finetune.depth=top."
        if self.recipe.trainable == "top":
            return f"Lower top.batch_size from {self.batch_size}, or top.share."
        return (
            f"Lower train.batch_size from {self.batch_size}, or raise resources.workers to share "
            "each batch among more GPUs."
        )

    def parameters(self) -> dict[str, Any]:
        recipe, optimizer = self.recipe, self.recipe.settings.choose_optimizer()
        parameters = {
            **recipe.settings.model_dump(),
            "optimizer": optimizer.name,
            "learning_rate": optimizer.learning_rate,
            "weight_decay": optimizer.weight_decay,
            "width": recipe.width or (self.result.width if self.done else None),
            "depth": recipe.trainable,
            "layer_decay": recipe.layer_decay,
            "lora_rank": recipe.lora_rank,
            "batch_size": self.batch_size,
            "images": self.images,
            "problem": "+".join(problem.label for problem in self.problems) or "original",
            "classes": self.classes[0],
            "kept_rate": self.recipe.lr_multiplier,
            "network_seed": self.recipe.seed,
        }
        if self.split_point_search:
            parameters["share"] = self.split_point_search.share
        return {name: value for name, value in parameters.items() if value is not None}

    def estimate_seconds(self, units: int, rate: float) -> float:
        """Estimate the time of all its epochs or, once it is done, of those that it took."""
        steps = self.epochs * (self.images // self.batch_size)
        computing = max(count_multiply_adds(self) / (rate * units), steps * _MIN_STEP_SECONDS)
        share = self.epochs_run / self.epochs if self.done else 1
        return share * computing + super().estimate_seconds(units, rate) / units

    def run(self, plan: Plan) -> Trained:
        return self.fit(plan, self.work(plan))

    def work(self, plan: Plan) -> Work:
        """Return the function that each worker runs. `continues` need not have run yet."""
        if plan.workers < (self.resources.workers or 1):
            section = "finetune" if self.is_fine_tuning else self.kind
            self.notes.append(
                f"a batch of {self.batch_size} images has room for only {plan.workers} worker(s). "
                f"Raise {section}.batch_size to use more."
            )
        inputs = JoinedShards.of_members([s.inputs() for s in self.sets])
        in_memory = inputs.rows * inputs.row_bytes <= self.resources.hold_gb * 2**30
        batch_size = max(plan.workers, min(self.batch_size, inputs.of("train").rows))
        encoder = LabelEncoder(self.sets, self.components.stored if self.components else None)
        dealer = ElasticLoader if self.is_fine_tuning else Loader
        search = self.split_point_search
        limit = TimeLimit(self.recipe.seconds or math.inf, self.finish_by)
        return partial(
            train_network,
            recipe=self.recipe,
            start=self.start.folder if self.start else None,
            teachers=[teacher.folder for teacher in self.teachers],
            split_point=search.split_point if search else None,
            reads_pixels=self.reads_pixels,
            loader=dealer(inputs, encoder, batch_size, in_memory, self.recipe.seed, SHUFFLE_BYTES),
            encoder=encoder,
            initial_features=self._initial_features(),
            time_limit=limit if min(limit) < math.inf else None,
            resources=self.resources,
        )

    def _initial_features(self) -> JoinedShards | None:
        """Return the features from which the head starts. A probe needs only a sample of them."""
        if self.recipe.head == "linear":
            return None
        features = [training_set.features() for training_set in self.sets]
        if self.is_fine_tuning:
            rows = count_probe_rows(max(self.classes))
            features = [shards.span(0, rows) for shards in features]
        return JoinedShards.of_members(features)


def count_probe_rows(classes: int) -> int:
    """Count the images of one set from which a fine-tuning's head starts."""
    return max(_PROBE_ROWS, _PROBE_ROWS_A_CLASS * classes)
