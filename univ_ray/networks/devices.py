"""Putting modules and images on a device, in its fastest layout and precision."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
import torch
from torch import nn

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def on_device(module: ModuleT, device: torch.device) -> ModuleT:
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
