"""The training loop. It knows nothing of Ray: it takes batches and says how far it is."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import torch
from torch import distributed, nn

from univ_ray.data.images import central
from univ_ray.data.shards import Batch
from univ_ray.errors import StageError
from univ_ray.networks.augment import augment
from univ_ray.networks.devices import as_input, autocast, on_device, upload
from univ_ray.networks.network import Network, to_safetensors
from univ_ray.networks.optimizers import build_optimizers, schedule
from univ_ray.networks.tasks import Task
from univ_ray.settings import TrainSettings


@dataclass(frozen=True)
class Validation:
    top1: float
    images: int


class Learner:
    """A network with a linear head for its task, and the state of their training.

    What was trained before learns at `kept_rate` times the rate of the rest: FSFT's alpha. That
    is the backbone and, in a network that has grown, the old neck.
    """

    def __init__(
        self,
        network: Network,
        task: Task,
        settings: TrainSettings,
        steps: int,
        device: torch.device,
        kept_rate: float = 1.0,
    ) -> None:
        self.network, self.settings, self.steps, self.device = network, settings, steps, device
        self.task, self.step, self.frozen = task, 0, kept_rate == 0
        self.kept = nn.ModuleList([network.backbone, *([network.neck] if network.grown else [])])
        self.kept.requires_grad_(not self.frozen)
        head = nn.Linear(network.width, task.outputs)
        self.model = on_device(nn.Sequential(network, head), device)
        self.parallel: nn.Module = self.model
        self.workers = distributed.get_world_size() if distributed.is_initialized() else 1
        if self.workers > 1:
            # static_graph copes with parameters that a backbone never uses.
            self.parallel = nn.parallel.DistributedDataParallel(self.model, static_graph=True)
        body = [(self.kept, kept_rate), (network.grown or network.neck, 1.0)]
        self.optimizers = build_optimizers(settings, body, head)

    def train_epoch(self, batches: Iterable[Batch], log: Callable[[float], None]) -> None:
        """`log` gets the mean loss since its last call; rarely, as reading it waits for the GPU."""
        self.model.train()
        self.kept.train(not self.frozen)
        losses, every = [], min(100, max(1, self.steps // 100))
        for images, labels in batches:
            inputs = augment(upload(images, self.device), self._size, self.settings.flip)
            inputs, truth = self.task.pose(inputs, upload(labels, self.device))
            with autocast(self.device, self.settings.precision):
                loss = self.task.loss(self.parallel(inputs), truth, inputs)
            loss.backward()
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * schedule(self.step, self.steps)
                optimizer.step()
            self.model.zero_grad()
            losses.append(loss.detach())
            self.step += 1
            if len(losses) == every:
                log(_finite_mean(losses))
                losses = []
        if losses:
            log(_finite_mean(losses))

    @torch.no_grad()
    def validate(self, batches: Iterable[Batch]) -> Validation:
        self.model.eval()
        correct = seen = 0
        for images, labels in batches:
            with autocast(self.device, self.settings.precision):
                scores = self.model(as_input(upload(central(images, self._size), self.device)))
            correct += int(np.sum(self.task.guess(scores).cpu().numpy() == labels[:, 0]))
            seen += len(labels)
        return Validation(100 * correct / max(1, seen), seen)

    def checkpoint(self) -> bytes:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        return to_safetensors(tensors | {"step": torch.tensor(self.step)})

    def restore(self, checkpoint: bytes) -> None:
        tensors = safetensors.torch.load(checkpoint)
        self.step = int(tensors.pop("step"))
        weights, states = {}, [optimizer.state_dict() for optimizer in self.optimizers]
        for key, value in tensors.items():
            owner, name = key.split("/", 1)
            if owner == "model":
                weights[name] = value
                continue
            index, name = name.split("/")
            if value.ndim == 4:  # Fused optimisers need their state laid out as the weights are.
                value = value.to(memory_format=torch.channels_last)
            states[int(owner)]["state"].setdefault(int(index), {})[name] = value
        self.model.load_state_dict(weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    @property
    def _size(self) -> int:
        return self.network.spec.view.size


def _finite_mean(losses: list[torch.Tensor]) -> float:
    mean = torch.stack(losses).mean().item()
    if not math.isfinite(mean):
        raise StageError(f"the loss became {mean}. Lower train.learning_rate.")
    return mean
