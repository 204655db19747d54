"""Splitting any network into a frozen prefix, whose activations are cached, and its top blocks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from univ_ray.models.layers import count_flops
from univ_ray.models.network import Network
from univ_ray.models.spec import SplitPoint

_MAX_LAYERS_TRIED = 40
_LARGEST_HALF = torch.finfo(torch.float16).max


class TopBlocks(nn.Module):
    """The layers above a split point: they map the activations there to the network's features.

    The network's own `forward` runs on one blank image, while each layer of the prefix only
    returns a recorded output. That needs no knowledge of any library's models.
    """

    def __init__(self, network: Network, split_point: SplitPoint) -> None:
        super().__init__()
        self.network = network
        self.split_point = split_point
        self._prefix_outputs: dict[nn.Module, Any] = {}

    @torch.no_grad()
    def record_prefix(self) -> None:
        """Record the output of every module that has run for the last time by the split point.

        The first `forward` does so itself. Call it earlier to do so outside autocast.
        """
        backbone = self.network.backbone
        split_layer = backbone.get_submodule(self.split_point.layer)
        calls: list[tuple[nn.Module, Any]] = []

        def record(module: nn.Module, _: Any, output: Any) -> None:
            calls.append((module, output))

        with contextlib.ExitStack() as hooks:
            for module in backbone.modules():
                hooks.enter_context(module.register_forward_hook(record))
            self.network(_blank_image(self.network))
        end = max(index for index, (module, _) in enumerate(calls) if module is split_layer) + 1
        run_later = {module for module, _ in calls[end:]}
        self._prefix_outputs = {m: output for m, output in calls[:end] if m not in run_later}

    def forward(self, activations: Tensor) -> Tensor:
        if not self._prefix_outputs:
            self.record_prefix()
        backbone = self.network.backbone
        split_layer = backbone.get_submodule(self.split_point.layer)
        outputs = dict(self._prefix_outputs)
        activations = activations.to(torch.float32, copy=True)  # The next layer may work in place.
        if isinstance(outputs[split_layer], tuple):
            outputs[split_layer] = (activations, *outputs[split_layer][1:])
        else:
            outputs[split_layer] = activations
        forwards = {module: partial(_constant, output) for module, output in outputs.items()}
        if self.split_point.last_mlp:
            mlp = backbone.get_submodule(self.split_point.last_mlp)
            forwards[mlp] = partial(_on_first_token, mlp.forward)
        with _replace_forwards(forwards):
            return self.network(_blank_image(self.network))


def parameters_above(network: Network, split_point: SplitPoint) -> list[nn.Parameter]:
    """List the parameters of the top blocks: those that a gradient reaches from the features."""
    with torch.enable_grad():
        parameters = list(network.requires_grad_().parameters())
        features = TopBlocks(network, split_point)(network.mean.new_ones(1, *split_point.shape))
        gradients = torch.autograd.grad(features.sum(), parameters, allow_unused=True)
    return [p for p, gradient in zip(parameters, gradients, strict=True) if gradient is not None]


@contextlib.contextmanager
def capture_activations(network: Network, layers: Sequence[str]) -> Iterator[list[Tensor]]:
    """Yield a list to which each layer's output and its scales are added as the network runs.

    An image's output is divided by its scale, and kept in fp16. The scale is one, unless that would
    overflow: some networks reach values above 65,504, which bf16 and fp32 hold.
    """
    activations: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        output = _main_output(output)
        peaks = output.abs().amax(tuple(range(1, output.ndim)), keepdim=True).float()
        scales = (peaks / _LARGEST_HALF).clamp(min=1).log2().ceil().exp2()
        activations.extend([(output / scales).half(), scales.flatten()])

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(network.backbone.get_submodule(layer).register_forward_hook(keep))
        yield activations


@torch.no_grad()
def find_split_point(network: Network, share: float) -> SplitPoint | None:
    """Find a layer that alone feeds the rest of the network, with about `share` of the work above.

    Each layer is verified by running it: the top blocks must reproduce the network's features.
    """
    size = network.spec.view.size
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    names = {module: name for name, module in network.backbone.named_modules() if name}
    traced: dict[str, tuple[int, Tensor]] = {}  # the FLOPs so far and the output, in call order

    def trace(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output := _main_output(output), Tensor) and len(output) == len(images):
            traced.pop(names[module], None)
            traced[names[module]] = counter.get_total_flops(), output.clone()

    with contextlib.ExitStack() as hooks, count_flops(network) as counter:
        for module in names:
            hooks.enter_context(module.register_forward_hook(trace))
        expected = network.eval()(images)
    above = {name: 1 - flops / counter.get_total_flops() for name, (flops, _) in traced.items()}

    def is_exact(split_point: SplitPoint, activations: Tensor) -> bool:
        try:
            features = TopBlocks(network, split_point)(activations)
        except (RuntimeError, ValueError, IndexError, KeyError):
            return False
        if features.shape != expected.shape:
            return False
        return bool((features - expected).norm() < 1e-3 * expected.norm())

    def is_block(name: str) -> bool:
        if isinstance(network.backbone.get_submodule(name), nn.Conv2d):
            return False  # Feature extraction folds the next layer into it.
        parent = network.backbone.get_submodule(name.rpartition(".")[0])
        return parent is network.backbone or isinstance(parent, nn.ModuleList | nn.Sequential)

    # Of layers with equal work above them the last comes first: it may have pooled.
    blocks = [name for name in reversed(traced) if above[name] > 0 and is_block(name)]
    for name in sorted(blocks, key=lambda name: abs(above[name] - share))[:_MAX_LAYERS_TRIED]:
        activations = traced[name][1]
        point = SplitPoint(
            layer=name, shape=tuple(activations.shape[1:]), share=round(above[name], 3)
        )
        if not is_exact(point, activations):
            continue
        mlps = [layer for layer in traced if layer.endswith(".mlp")]
        if activations.ndim == 3 and mlps:
            cheaper = point.model_copy(update={"last_mlp": mlps[-1]})
            if is_exact(cheaper, activations):
                return cheaper
        return point
    return None


@contextlib.contextmanager
def _replace_forwards(forwards: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module in forwards:
            del vars(module)["forward"]


def _constant(output: Any, *_: Any, **__: Any) -> Any:
    return output


def _on_first_token(forward: Callable[[Tensor], Tensor], tokens: Tensor) -> Tensor:
    return forward(tokens[:, :1])


def _main_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and output else output


def _blank_image(network: Network) -> Tensor:
    return network.mean.new_zeros(1, 3, network.spec.view.size, network.spec.view.size)
