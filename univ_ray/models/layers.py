"""Looking inside any backbone: which layers it has, and what passes through them."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def tapped(
    backbone: nn.Module, names: Sequence[str], inputs: bool = False
) -> Iterator[dict[str, Any]]:
    """Yield a dictionary that holds what the named layers last gave, or were given.

    Its order is that in which they first finished.
    """
    seen: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, given: tuple[Any, ...], made: Any) -> None:
        value = given if inputs else made
        seen[name] = value[0] if isinstance(value, tuple) and value else value

    with contextlib.ExitStack() as hooks:
        for name in names:
            layer = backbone.get_submodule(name)
            hooks.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield seen


def trace(backbone: nn.Module, size: int, inputs: bool = False) -> dict[str, torch.Tensor]:
    """Record every layer's output, or input, for one blank image."""
    names = [name for name, _ in backbone.named_modules()]
    was_training = backbone.training
    like = next(backbone.parameters(), torch.zeros(()))
    try:
        with torch.no_grad(), tapped(backbone, names, inputs) as seen:
            backbone.eval()(like.new_zeros(1, 3, size, size))
    finally:
        backbone.train(was_training)
    return {name: value for name, value in seen.items() if isinstance(value, torch.Tensor)}


def inner_layers(backbone: nn.Module, size: int) -> list[str]:
    """List the ends of its stages, in order.

    In a plain stack of convolutions they are its ReLUs; in other convolutional networks, the last
    layer at each resolution; in a transformer, its blocks.
    """
    outputs = trace(backbone, size)
    modules = dict(backbone.named_modules())
    maps = {n: o.shape[2] for n, o in outputs.items() if o.ndim == 4 and o.shape[2] == o.shape[3]}
    stack = "" if isinstance(backbone, nn.Sequential) else "features"
    relus = [n for n in maps if isinstance(modules[n], nn.ReLU) and n.rpartition(".")[0] == stack]
    by_side = {side: name for name, side in maps.items() if side > 1}
    for found in (relus, list(by_side.values())):
        if len(found) > 2:
            return found
    lists = [n for n, m in modules.items() if isinstance(m, nn.ModuleList | nn.Sequential)]
    blocks = [
        [n for n, o in outputs.items() if n.rpartition(".")[0] == parent and o.ndim == 3]
        for parent in lists
    ]
    return max(blocks, key=len, default=[])


def as_map(output: torch.Tensor) -> torch.Tensor:
    """Reshape to n x channels x side x side. Of a transformer's tokens, keep the patches."""
    if output.ndim == 2:
        return output[:, :, None, None]
    if output.ndim == 3:
        side = int(output.shape[1] ** 0.5)
        return output[:, -side * side :].transpose(1, 2).unflatten(2, (side, side))
    return output


def has_class_token(output: torch.Tensor) -> bool:
    return output.ndim == 3 and output.shape[1] != int(output.shape[1] ** 0.5) ** 2
