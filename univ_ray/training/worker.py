"""What each worker of a `Train` stage runs. torch is imported only there."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from univ_ray.data.loader import Loader
from univ_ray.data.shards import Shards
from univ_ray.models.spec import NetworkSize, SplitPoint
from univ_ray.runtime import clock
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.runtime.worker import Worker
from univ_ray.storage import Location
from univ_ray.training.data import LabelEncoder, mean_features, read_features
from univ_ray.training.imitation import UNIT, StoredComponents
from univ_ray.training.pace import TimeLimit
from univ_ray.training.settings import TrainingSpec

if TYPE_CHECKING:
    from torch import Tensor

    from univ_ray.models.network import Network
    from univ_ray.training.heads import Head
    from univ_ray.training.losses import Task

_VALIDATION_BATCH = 128
# The most work in one forward pass of a fine-tuning, which bounds its memory: 64 images of a ViT-B.
_MULTIPLY_ADDS_A_PASS = 1.5e12


def train_network(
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
    time_limit: TimeLimit | None,
    resources: ResourceSettings,
) -> NetworkSize | None:
    """Train on one worker. The first one saves the network, and returns its size."""
    import torch

    from univ_ray.models.extractor import load_quickly
    from univ_ray.models.network import Network
    from univ_ray.training.image_trainer import ImageTrainer
    from univ_ray.training.trainable import prepare_network

    started = clock.now()
    torch.manual_seed(recipe.seed)
    is_fine_tuning = recipe.head == "probe"
    load = load_quickly if is_fine_tuning else Network.load
    network = load(start) if start else Network(recipe.spec)
    size = network.size() if is_fine_tuning else None  # Fine-tuning does not change it.
    trainable = prepare_network(network, recipe, split_point)
    task = _build_task(recipe, encoder, teachers, worker)
    head = None
    if initial_features:
        head = _build_head(recipe, task, initial_features, encoder, worker)
    trainer = ImageTrainer(
        network,
        task,
        recipe.settings,
        loader.steps_per_epoch * recipe.settings.epochs,
        worker.device,
        trainable=trainable,
        head=head,
        activations_at=None if reads_pixels else split_point,
        min_crop_area=recipe.min_crop_area,
        compiled=resources.compile and reads_pixels,
    )
    if size:
        images_per_pass = max(2, int(_MULTIPLY_ADDS_A_PASS / size.multiply_adds))
        trainer.accumulate_gradients(loader.batch_size, images_per_pass)
    if recipe.averages_weights:
        trainer.average_weights()

    def validate() -> dict[str, float]:
        if not loader.shards.of("val").rows:
            return {}
        # It follows the training batch, so that one setting cures a lack of memory.
        rows = min(_VALIDATION_BATCH, 4 * loader.batch_size // worker.size)
        return {"val_top1": trainer.top1(loader.every_row("val", rows, worker.rank, worker.size))}

    if time_limit:
        time_limit = time_limit._replace(seconds=time_limit.seconds - (clock.now() - started))
    trainer.fit(loader, worker, validate, resources.checkpoint_minutes, time_limit)
    if worker.rank:
        return None
    trainable.before_saving()
    network.save(worker.folder)
    return size or network.size()


def _build_task(
    recipe: TrainingSpec, encoder: LabelEncoder, teachers: list[Location], worker: Worker
) -> Task:
    from univ_ray.models.devices import on_device
    from univ_ray.models.network import Network
    from univ_ray.training.losses import LOSSES, Distillation, Imitation

    problems = encoder.classes, recipe.settings.label_smoothing
    loaded = [on_device(Network.load(folder), worker.device) for folder in teachers]
    if components := encoder.components:
        teacher = _build_teacher(loaded, components, worker) if loaded else None
        return Imitation(*problems, encoder.multi_label, components.count, UNIT, teacher)
    if loaded:
        return Distillation(*problems, loaded, encoder.multi_label)
    return LOSSES[recipe.loss](*problems, recipe.variation, encoder.multi_label)


def _build_teacher(
    networks: list[Network], components: StoredComponents, worker: Worker
) -> Callable[[Tensor], Tensor]:
    """Return the function from images to the principal components of the networks' features."""
    import torch

    from univ_ray.models.network import Fusion

    fusion = Fusion(networks, normalize=False).eval()
    mean, matrix = (torch.tensor(a, device=worker.device) for a in components.read_projection())
    return lambda images: (fusion(images) - mean) @ matrix


def _build_head(
    recipe: TrainingSpec, task: Task, features: Shards, encoder: LabelEncoder, worker: Worker
) -> Head:
    """Build a head that starts from the features which the network gave before its training."""
    import torch

    from univ_ray.models.devices import upload
    from univ_ray.training.heads import CosineHead, ProbeHead

    if recipe.head == "cosine":
        return CosineHead(task, *map(torch.from_numpy, mean_features(features, encoder)))
    vectors, labels = (upload(array, worker.device) for array in read_features(features, encoder))
    rate = recipe.settings.choose_optimizer().learning_rate
    head = ProbeHead(vectors.shape[1], task, rate).to(worker.device)
    head.fit(vectors, labels.long())
    return head
