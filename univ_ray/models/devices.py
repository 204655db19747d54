"""Putting modules and images on a device, in its fastest layout and precision."""

import functools
import platform
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import numpy as np
import safetensors.torch
import torch
from torch import nn

from univ_ray.data.images import square_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)


def on_device(module: ModuleT, device: torch.device) -> ModuleT:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Copy an array to the device. JPEG files are decoded there, to uint8 n x H x W x 3."""
    if array.dtype == object:
        return _decoded(array, device)
    tensor = torch.from_numpy(np.require(array, requirements="W"))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_batches(
    batches: Iterable[Sequence[np.ndarray]], device: torch.device
) -> Iterator[list[torch.Tensor]]:
    """Yield the batches on the device. For a GPU, another thread and stream work one ahead."""
    if device.type != "cuda":
        yield from ([upload(part, device) for part in batch] for batch in batches)
        return
    stream = torch.cuda.Stream(device)
    remaining = iter(batches)

    def fetch() -> list[torch.Tensor]:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            parts = [upload(part, device) for part in next(remaining, ())]
        stream.synchronize()
        return parts

    with ThreadPoolExecutor(1) as ahead:
        coming = ahead.submit(fetch)
        while parts := coming.result():
            coming = ahead.submit(fetch)
            for part in parts:
                part.record_stream(torch.cuda.current_stream(device))
            yield parts


def _decoded(files: np.ndarray, device: torch.device) -> torch.Tensor:
    """Decode JPEG files to their central squares, by nvJPEG on a GPU."""
    import torchvision.io

    with warnings.catch_warnings(action="ignore"):  # The bytes are read-only, and are only read.
        contents = [torch.frombuffer(file, dtype=torch.uint8) for file in files]
        images = torchvision.io.decode_jpeg(contents, device=device)
    return torch.stack([square_of(image.permute(1, 2, 0)) for image in images])


def as_input(images: torch.Tensor) -> torch.Tensor:
    """Turn uint8 n x H x W x 3 into floats n x 3 x H x W. The memory stays channels-last."""
    return images.permute(0, 3, 1, 2).float().div_(255)


def standardize(images: torch.Tensor, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
    """Subtract the mean and divide by the std, both 3 x 1 x 1."""
    # They are repeated along a row: a CPU cannot vectorise over three.
    mean, std = (
        constant.expand(1, 3, 1, images.shape[-1]).contiguous(memory_format=torch.channels_last)
        for constant in (mean, std)
    )
    return (images - mean).div_(std)


def has_bf16(device: torch.device) -> bool:
    """Say whether the hardware computes in bf16. Emulated, it is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return not cpu_flags().isdisjoint({"avx512_bf16", "amx_bf16"})


@functools.cache
def cpu_flags() -> frozenset[str]:
    """Return the CPU's instruction sets as Linux names them, or none on another system."""
    file = Path("/proc/cpuinfo")
    flags = re.search(r"^flags\s*:(.*)", file.read_text(), re.MULTILINE) if file.exists() else None
    return frozenset(flags[1].split() if flags else ())


def name_cpu() -> str:
    file = Path("/proc/cpuinfo")
    name = re.search(r"^model name\s*: (.*)", file.read_text(), re.M) if file.exists() else None
    return name[1] if name else platform.processor() or platform.machine()


def autocast(device: torch.device, precision: str = "auto") -> torch.autocast:
    """Compute in fp32, fp16 or bf16. Else it is bf16 where the hardware has it, or fp32."""
    enabled = has_bf16(device) if precision in ("auto", "int8") else precision != "fp32"
    dtype = torch.float16 if precision == "fp16" else torch.bfloat16
    return torch.autocast(device.type, dtype, enabled=enabled)


def to_safetensors(tensors: dict[str, torch.Tensor]) -> bytes:
    plain = torch.contiguous_format
    return safetensors.torch.save(
        {name: value.detach().cpu().clone(memory_format=plain) for name, value in tensors.items()}
    )


def not_finite(module: nn.Module) -> list[str]:
    """Name the weights that hold a NaN or an infinity. In a buffer, infinity may be a mask."""
    faulty = [name for name, value in module.named_parameters() if not value.isfinite().all()]
    return faulty + [name for name, value in module.named_buffers() if value.isnan().any()]
