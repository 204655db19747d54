"""The training loop. It takes batches and says how far it is, and needs only torch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import safetensors.torch
import torch
from torch import nn

from univ_ray.errors import StageError
from univ_ray.networks.devices import has_bf16, on_device, to_safetensors, uploaded
from univ_ray.networks.optimizers import schedule
from univ_ray.networks.parallel import gathered, world_size

# torch's own 65,536 overflows at first, and a short training cannot spare the skipped steps.
_FIRST_LOSS_SCALE = 1024.0


class Loop:
    """A model and the state of its training. A subclass adds the optimisers and the loss."""

    optimizers: list[torch.optim.Optimizer]

    def __init__(
        self,
        model: nn.Module,
        steps: int,
        device: torch.device,
        compiled: bool = False,
        precision: str = "fp32",
    ) -> None:
        # On all workers or none: their gradients are averaged, so their scales must be equal.
        lacks_bf16 = device.type == "cuda" and not all(gathered(has_bf16(device)))
        self.precision = "fp16" if precision == "auto" and lacks_bf16 else precision
        self.scaler = torch.amp.GradScaler(
            device.type, _FIRST_LOSS_SCALE, enabled=self.precision == "fp16"
        )
        self.steps, self.device, self.step = steps, device, 0
        self.model = self.parallel = on_device(model, device)
        if world_size() > 1:
            # static_graph copes with parameters that a backbone never uses.
            self.parallel = nn.parallel.DistributedDataParallel(self.model, static_graph=True)
        if compiled:
            self.parallel.compile()
        self._random: dict[str, torch.Tensor] = {}

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def start_training(self) -> None:
        self.model.train()

    def train_epoch(
        self, batches: Iterable[Sequence[np.ndarray]], log: Callable[[float], None]
    ) -> None:
        """`log` gets the mean loss since its last call; rarely, as reading it waits for the GPU."""
        self.start_training()
        losses, every = [], min(100, max(1, self.steps // 100))
        for batch in uploaded(batches, self.device):
            loss = self.loss(*batch)
            self.scaler.scale(loss).backward()
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * schedule(self.step, self.steps)
                self.scaler.step(optimizer)
            self.scaler.update()
            self.model.zero_grad()
            losses.append(loss.detach())
            self.step += 1
            if len(losses) == every:
                log(self._finite_mean(losses))
                losses = []
        if losses:
            log(self._finite_mean(losses))

    def random_state(self) -> torch.Tensor:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_rng_state(self.device) if on_gpu else torch.get_rng_state()

    def continue_randomness(self, rank: int) -> None:
        """As it was on that rank at the restored checkpoint, if that had such a worker."""
        state = self._random.get(str(rank))
        if state is not None and state.shape == self.random_state().shape:
            (torch.cuda.set_rng_state if self.device.type == "cuda" else torch.set_rng_state)(state)

    def checkpoint(self, random_states: Sequence[torch.Tensor] = ()) -> bytes:
        tensors = {f"model/{name}": value for name, value in self.model.state_dict().items()}
        tensors |= {f"random/{rank}": state for rank, state in enumerate(random_states)}
        tensors |= {
            f"scaler/{name}": torch.tensor(value, dtype=torch.float64)
            for name, value in self.scaler.state_dict().items()
            if name in ("scale", "_growth_tracker")
        }
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        return to_safetensors(tensors | {"step": torch.tensor(self.step)})

    def restore(self, checkpoint: bytes) -> None:
        tensors = safetensors.torch.load(checkpoint)
        self.step = int(tensors.pop("step"))
        weights: dict[str, torch.Tensor] = {}
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        for key, value in tensors.items():
            owner, name = key.split("/", 1)
            if owner == "scaler":
                self.scaler.load_state_dict(self.scaler.state_dict() | {name: value.item()})
                continue
            if owner in ("model", "random"):
                (weights if owner == "model" else self._random)[name] = value
                continue
            index, name = name.split("/")
            if value.ndim == 4:  # Fused optimisers need their state laid out as the weights are.
                value = value.to(memory_format=torch.channels_last)
            states[int(owner)]["state"].setdefault(int(index), {})[name] = value
        self.model.load_state_dict(weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def _finite_mean(self, losses: list[torch.Tensor]) -> float:
        mean = torch.stack(losses).mean().item()
        if not math.isfinite(mean):
            overflow = ", or set train.precision=fp32" * (self.precision == "fp16")
            raise StageError(f"the loss became {mean}. Lower the learning rate{overflow}.")
        return mean
