"""One network: input normalisation, a backbone, and the neck whose output is the features."""

from __future__ import annotations

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn

from univ_ray.errors import InputError
from univ_ray.networks import backbones
from univ_ray.networks.spec import ModelSpec, NetworkSpec, weights_file
from univ_ray.storage import Location


class Network(nn.Module):
    """Images in [0, 1], n x 3 x size x size, to features, n x width."""

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(self, spec: NetworkSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec.model_copy(update={"neck": None})
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        self.backbone = backbones.build_backbone(spec) if backbone is None else backbone
        self.neck: nn.Module = nn.Identity()
        self.width = self._backbone_width()
        if spec.neck:
            self.renew_neck(spec.neck)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.neck(self.backbone((images - self.mean) / self.std))

    @property
    def default_width(self) -> int:
        return backbones.SMALL_WIDTH if self.spec.backbone == "small" else self.width

    def renew_neck(self, width: int) -> None:
        """Keep the backbone and put a freshly initialised neck on it."""
        if self.spec.neck is None:
            backbones.drop_last_hidden_layer(self.backbone)
        self.neck = nn.Sequential(
            nn.Linear(self._backbone_width(), width, bias=False), nn.BatchNorm1d(width), nn.ReLU()
        )
        self.width = width
        self.spec = self.spec.model_copy(update={"neck": width})

    def _backbone_width(self) -> int:
        size, was_training = self.spec.view.size, self.backbone.training
        try:
            with torch.no_grad():
                return self.backbone.eval()(torch.zeros(1, 3, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.spec.backbone} cannot take {size}-pixel images "
                f"({str(error).splitlines()[0]}). Choose a size that it can, such as 224."
            ) from None
        finally:
            self.backbone.train(was_training)

    def size(self) -> dict[str, int]:
        return {"width": self.width, "parameters": sum(p.numel() for p in self.parameters())}

    def save(self, folder: Location) -> None:
        weights_file(folder).write_bytes(to_safetensors(self.state_dict()))
        ModelSpec(networks=[self.spec]).write(folder)

    @classmethod
    def load(cls, folder: Location, index: int = 0) -> Network:
        return cls(ModelSpec.read(folder).networks[index]).load_weights(folder, index).eval()

    def load_weights(self, folder: Location, index: int = 0) -> Network:
        file = weights_file(folder, index).required()
        try:
            self.load_state_dict(safetensors.torch.load(file.read_bytes()))
        except (SafetensorError, RuntimeError) as error:
            raise InputError(
                f"{file}: damaged, or not the weights of {self.spec.backbone} at "
                f"{self.spec.view.size} pixels ({' '.join(str(error).split())[:200]})."
            ) from None
        return self


def to_safetensors(tensors: dict[str, torch.Tensor]) -> bytes:
    plain = torch.contiguous_format
    return safetensors.torch.save(
        {name: value.detach().cpu().clone(memory_format=plain) for name, value in tensors.items()}
    )


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def as_input(images: torch.Tensor) -> torch.Tensor:
    """uint8 n x H x W x 3 to floats n x 3 x H x W. The memory stays channels-last."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def autocast(device: torch.device, precision: str = "auto") -> torch.autocast:
    """bf16 only where the hardware computes in it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        capabilities = torch.cpu.get_capabilities()
        native = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    enabled = precision == "bf16" or (precision == "auto" and native)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)
