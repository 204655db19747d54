"""The state of a training, and its checkpoints, from which a resumed run continues exactly."""

from collections.abc import Mapping, Sequence

import safetensors.torch
import torch
from torch import nn

from univ_ray.models.devices import to_safetensors


class TrainingState:
    """All that changes while a model trains."""

    model: nn.Module
    optimizers: list[torch.optim.Optimizer]
    scaler: torch.amp.GradScaler
    device: torch.device
    step = 0
    steps: int  # at which the schedule ends
    average: Mapping[str, torch.Tensor] = {}  # a moving average of the weights, if one is kept

    def changing_weights(self) -> dict[str, torch.Tensor]:
        return self.model.state_dict()

    def random_state(self) -> torch.Tensor:
        on_gpu = self.device.type == "cuda"
        return torch.cuda.get_rng_state(self.device) if on_gpu else torch.get_rng_state()

    def continue_randomness(self, rank: int) -> None:
        """Restore this rank's random generator from the checkpoint, if that has its state."""
        state = self._random.get(str(rank))
        if state is not None and state.shape == self.random_state().shape:
            (torch.cuda.set_rng_state if self.device.type == "cuda" else torch.set_rng_state)(state)

    def checkpoint(self, random_states: Sequence[torch.Tensor] = ()) -> bytes:
        tensors = {f"model/{name}": value for name, value in self.changing_weights().items()}
        tensors |= {f"average/{name}": value for name, value in self.average.items()}
        tensors |= {f"random/{rank}": state for rank, state in enumerate(random_states)}
        tensors |= {
            f"scaler/{name}": torch.tensor(value, dtype=torch.float64)
            for name, value in self.scaler.state_dict().items()
            if name in ("scale", "_growth_tracker")
        }
        for number, optimizer in enumerate(self.optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {f"{number}/{index}/{name}": value for name, value in state.items()}
        return to_safetensors(
            tensors | {"step": torch.tensor(self.step), "steps": torch.tensor(self.steps)}
        )

    def restore(self, checkpoint: bytes) -> None:
        tensors = safetensors.torch.load(checkpoint)
        self.step = int(tensors.pop("step"))
        self.steps = int(tensors.pop("steps", self.steps))
        weights: dict[str, torch.Tensor] = {}
        self._random: dict[str, torch.Tensor] = {}
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        for key, value in tensors.items():
            owner, name = key.split("/", 1)
            if owner == "scaler":
                self.scaler.load_state_dict(self.scaler.state_dict() | {name: value.item()})
            elif owner == "model":
                weights[name] = value
            elif owner == "average":
                self.average[name].copy_(value)
            elif owner == "random":
                self._random[name] = value
            else:
                index, name = name.split("/")
                if value.ndim == 4:  # Fused optimisers need their state in the weights' layout.
                    value = value.to(memory_format=torch.channels_last)
                states[int(owner)]["state"].setdefault(int(index), {})[name] = value
        self.model.load_state_dict(self.model.state_dict() | weights)
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
