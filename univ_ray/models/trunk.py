"""Cutting any network into a trunk, whose output can be stored, and a top that runs from it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from univ_ray.models.network import Network
from univ_ray.models.spec import Cut

_TRIES = 40


class Top(nn.Module):
    """The layers of a network above a cut. It maps the trunk's output to the network's features.

    The network's own `forward` runs, on one blank image, while each layer of the trunk repeats
    what it once gave. That needs no knowledge of any library's models.
    """

    def __init__(self, network: Network, cut: Cut) -> None:
        super().__init__()
        self.network = network
        self.cut = cut
        self._given: dict[nn.Module, Any] = {}

    def forward(self, maps: Tensor) -> Tensor:
        backbone = self.network.backbone
        layer = backbone.get_submodule(self.cut.layer)
        self._given = self._given or _trunk_outputs(self.network, layer)
        forwards = {module: partial(_constant, made) for module, made in self._given.items()}
        maps = maps.to(torch.float32, copy=True)  # The next layer may work in place.
        own = self._given[layer]
        forwards[layer] = partial(_constant, (maps, *own[1:]) if isinstance(own, tuple) else maps)
        if self.cut.last_mlp:
            mlp = backbone.get_submodule(self.cut.last_mlp)
            forwards[mlp] = partial(_on_first_token, mlp.forward)
        with _replaced(forwards):
            return self.network(_blank(self.network))

    def weights(self) -> list[nn.Parameter]:
        """List the weights that lie above the cut."""
        with torch.enable_grad():
            every = list(self.network.requires_grad_().parameters())
            features = self(self.network.mean.new_ones(1, *self.cut.shape))
            gradients = torch.autograd.grad(features.sum(), every, allow_unused=True)
        return [weight for weight, used in zip(every, gradients, strict=True) if used is not None]


@contextlib.contextmanager
def stored_output(network: Network, layers: Sequence[str]) -> Iterator[list[Tensor]]:
    """Yield a list that gains the layers' outputs, in 16 bits, whenever the network runs."""
    outputs: list[Tensor] = []

    def keep(_: nn.Module, __: Any, made: Any) -> None:
        outputs.append(_first(made).to(torch.float16, copy=True))

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(network.backbone.get_submodule(layer).register_forward_hook(keep))
        yield outputs


@torch.no_grad()
def find_cut(network: Network, share: float) -> Cut | None:
    """Find a layer that alone feeds the rest of the network, which has about `share` of the work.

    Each candidate is tried: the top must give the whole network's features.
    """
    size = network.spec.view.size
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    names = {module: name for name, module in network.backbone.named_modules() if name}
    seen: dict[str, tuple[int, Tensor]] = {}

    def watch(module: nn.Module, _: Any, made: Any) -> None:
        if isinstance(maps := _first(made), Tensor) and len(maps) == len(images):
            seen.pop(names[module], None)
            seen[names[module]] = counter.get_total_flops(), maps.clone()

    with contextlib.ExitStack() as hooks, FlopCounterMode(display=False) as counter:
        for module in names:
            hooks.enter_context(module.register_forward_hook(watch))
        expected = network.eval()(images)
    above = {name: 1 - done / counter.get_total_flops() for name, (done, _) in seen.items()}

    def holds(cut: Cut, maps: Tensor) -> bool:
        try:
            found = Top(network, cut)(maps)
        except (RuntimeError, ValueError, IndexError, KeyError):
            return False
        close = found.shape == expected.shape and (found - expected).norm() < 1e-3 * expected.norm()
        return bool(close)

    def is_block(name: str) -> bool:
        if isinstance(network.backbone.get_submodule(name), nn.Conv2d):
            return False  # Feature extraction folds the next layer into it.
        parent = network.backbone.get_submodule(name.rpartition(".")[0])
        return parent is network.backbone or isinstance(parent, nn.ModuleList | nn.Sequential)

    # Of layers with equal work above them the last comes first: it may have pooled.
    blocks = [name for name in reversed(seen) if above[name] > 0 and is_block(name)]
    for name in sorted(blocks, key=lambda name: abs(above[name] - share))[:_TRIES]:
        maps = seen[name][1]
        cut = Cut(layer=name, shape=tuple(maps.shape[1:]), share=round(above[name], 3))
        if not holds(cut, maps):
            continue
        if maps.ndim == 3:
            mlps = [name for name in seen if name.endswith(".mlp")]
            shorter = cut.model_copy(update={"last_mlp": mlps[-1] if mlps else None})
            cut = shorter if holds(shorter, maps) else cut
        return cut
    return None


@torch.no_grad()
def _trunk_outputs(network: Network, layer: nn.Module) -> dict[nn.Module, Any]:
    """Record the output of each module that has finished for good by the time `layer` has."""
    ended: list[tuple[nn.Module, Any]] = []
    with contextlib.ExitStack() as hooks:
        for module in network.backbone.modules():
            keep = module.register_forward_hook(lambda own, _, made: ended.append((own, made)))
            hooks.enter_context(keep)
        network(_blank(network))
    last = max(index for index, (module, _) in enumerate(ended) if module is layer) + 1
    later = {module for module, _ in ended[last:]}
    return {module: made for module, made in ended[:last] if module not in later}


@contextlib.contextmanager
def _replaced(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _constant(made: Any, *_: Any, **__: Any) -> Any:
    return made


def _on_first_token(forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return forward(tokens[:, :1])


def _first(made: Any) -> Any:
    return made[0] if isinstance(made, tuple) and made else made


def _blank(network: Network) -> Tensor:
    return network.mean.new_zeros(1, 3, network.spec.view.size, network.spec.view.size)
