"""Collective operations that make a training the same on any number of DDP workers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed
from torch.nn import functional
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def all_gather(value: T) -> list[T]:
    """Collect every worker's value, by rank. All workers call it together."""
    values = [value] * world_size()
    if len(values) > 1:
        distributed.all_gather_object(values, value)
    return values


def share_buffers(model: torch.nn.Module) -> None:
    """Give every worker the first one's buffers. All workers call it together."""
    for buffer in model.buffers() if world_size() > 1 else ():
        distributed.broadcast(shared := buffer.contiguous(), 0)
        buffer.copy_(shared)


def batch_moments(values: torch.Tensor, dims: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute the unbiased variance and the mean over all workers' equal shares of a batch."""
    if world_size() == 1:
        return torch.var_mean(values, list(dims), keepdim=True)
    mean = _MeanOverWorkers.apply(values.mean(list(dims), keepdim=True))
    variance = _MeanOverWorkers.apply((values - mean).square().mean(list(dims), keepdim=True))
    count = world_size() * values.numel() // mean.numel()
    return variance * count / (count - 1), mean


class WholeBatchNorm(TorchFunctionMode):
    """Makes batch normalisation take its statistics from all workers' images.

    `nn.SyncBatchNorm` runs only on CUDA, and would drop what timm's subclasses add to the layer.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.batch_norm and kwargs["training"]:
            func = _batch_norm
        return func(*args, **(kwargs or {}))


def _batch_norm(
    maps: torch.Tensor,
    running_mean: torch.Tensor | None,
    running_var: torch.Tensor | None,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> torch.Tensor:
    variance, mean = batch_moments(maps.float(), [0, *range(2, maps.ndim)])
    for running, now in ((running_mean, mean), (running_var, variance)):
        if running is not None:
            running.lerp_(now.detach().flatten(), momentum)
    count = world_size() * maps.numel() // mean.numel()
    result = (maps - mean) * (variance * (count - 1) / count + eps).rsqrt()
    if weight is not None:
        result = result * weight.view_as(mean)
    if bias is not None:
        result = result + bias.view_as(mean)
    return result.to(maps.dtype)


class _MeanOverWorkers(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, local: torch.Tensor) -> torch.Tensor:
        total = local.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total / world_size()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return _MeanOverWorkers.forward(context, *gradients)
