"""Looking inside any backbone: which layers it has, and what passes through them."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode


@contextlib.contextmanager
def record_layers(
    backbone: nn.Module, names: Sequence[str], inputs: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield a dictionary that holds what the named layers last gave, or were given.

    Its order is that in which they first finished.
    """
    seen: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        value = arguments if inputs else output
        seen[name] = value[0] if isinstance(value, tuple) and value else value

    with contextlib.ExitStack() as hooks:
        for name in names:
            layer = backbone.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield seen


@contextlib.contextmanager
def count_flops(module: nn.Module) -> Iterator[FlopCounterMode]:
    """Yield a counter of the operations that run meanwhile, with the module's weights frozen.

    Under `no_grad`, the counter fails on a layer that is given a trainable weight as its input,
    as is the query of attention pooling.
    """
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    try:
        module.requires_grad_(False)
        with FlopCounterMode(display=False) as counter:
            yield counter
    finally:
        for weight in trainable:
            weight.requires_grad_()


def trace(backbone: nn.Module, size: int, inputs: bool = False) -> dict[str, torch.Tensor]:
    """Record every layer's output, or input, for one blank image."""
    names = [name for name, _ in backbone.named_modules()]
    was_training = backbone.training
    like = next(backbone.parameters(), torch.zeros(()))
    try:
        with torch.no_grad(), record_layers(backbone, names, inputs) as seen:
            backbone.eval()(like.new_zeros(1, 3, size, size))
    finally:
        backbone.train(was_training)
    return {name: value for name, value in seen.items() if isinstance(value, torch.Tensor)}


def inner_layers(backbone: nn.Module, size: int) -> list[str]:
    """List the ends of its stages, in order.

    In a plain stack of convolutions they are its ReLUs; in other convolutional networks, the last
    layer at each resolution; in a transformer, its blocks; in Swin, its stages.
    """
    outputs = trace(backbone, size)
    modules = dict(backbone.named_modules())
    lists = [n for n, m in modules.items() if isinstance(m, nn.ModuleList | nn.Sequential)]
    is_swin = type(backbone).__module__.endswith(("swin_transformer", "swin_transformer_v2"))
    if is_swin:  # Its attention matrices would pass for maps below.
        return _channels_last_stages(outputs, lists)
    maps = {n: o.shape[2] for n, o in outputs.items() if o.ndim == 4 and o.shape[2] == o.shape[3]}
    stack = "" if isinstance(backbone, nn.Sequential) else "features"
    relus = [n for n in maps if isinstance(modules[n], nn.ReLU) and n.rpartition(".")[0] == stack]
    by_side = {side: name for name, side in maps.items() if side > 1}
    for candidates in (relus, list(by_side.values())):
        if len(candidates) > 2:
            return candidates
    blocks = [
        [n for n, o in outputs.items() if n.rpartition(".")[0] == parent and o.ndim == 3]
        for parent in lists
    ]
    return max(blocks, key=len, default=[])


def _channels_last_stages(outputs: dict[str, torch.Tensor], lists: list[str]) -> list[str]:
    """Find the list of layers that spans the most resolutions, and its last layer at each."""
    sides = {name: output.shape[1] for name, output in outputs.items() if _is_channels_last(output)}
    stages = [
        {side: name for name, side in sides.items() if name.rpartition(".")[0] == parent}
        for parent in lists
    ]
    return list(max(stages, key=len, default={}).values())


def _is_channels_last(output: torch.Tensor) -> bool:
    """Say whether it is n x side x side x channels. Maps are square, since our images are."""
    return output.ndim == 4 and output.shape[1] == output.shape[2] != output.shape[3]


def as_map(output: torch.Tensor) -> torch.Tensor:
    """Reshape to n x channels x side x side. Of a transformer's tokens, keep the patches."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        side = int(output.shape[1] ** 0.5)
        return output[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
    return output.permute(0, 3, 1, 2) if _is_channels_last(output) else output


def pool_to_grid(maps: torch.Tensor, grid: int) -> torch.Tensor:
    """Average n x channels x side x side over grid x grid cells."""
    if grid == 1 or not torch.jit.is_tracing():
        return functional.adaptive_avg_pool2d(maps, grid)
    # ONNX has no adaptive pooling, so a matrix averages the same cells.
    side = int(maps.shape[2])
    cells = [range(i * side // grid, math.ceil((i + 1) * side / grid)) for i in range(grid)]
    weights = torch.tensor([[(x in cell) / len(cell) for x in range(side)] for cell in cells])
    return weights @ maps @ weights.T


def has_class_token(output: torch.Tensor) -> bool:
    return output.ndim == 3 and output.shape[1] != int(output.shape[1] ** 0.5) ** 2
