"""Folding batch normalisation into the convolution before it, which saves a pass over each map."""

import copy
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval

from univ_ray.models.devices import ModuleT


@torch.no_grad()
def fold_batch_norm(network: ModuleT, size: int) -> ModuleT:
    """Give a folded copy, for inference only; or the network itself, if features would differ.

    The pairs are found by running it, which works for any library's models.
    """
    if not any(type(module) is nn.BatchNorm2d for module in network.modules()):
        return network
    images = torch.rand(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    names = {module: name for name, module in network.named_modules()}
    pairs: dict[str, str] = {}
    last: list[Any] = [None, None]

    def watch(module: nn.Module, inputs: tuple[torch.Tensor], output: torch.Tensor) -> None:
        if type(module) is nn.Conv2d:
            last[:] = module, output
        elif inputs[0] is last[1]:
            pairs[names[last[0]]] = names[module]

    watched = [module for module in names if type(module) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [module.register_forward_hook(watch) for module in watched]
    expected = network(images)
    for hook in hooks:
        hook.remove()
    if not pairs:
        return network
    faster = copy.deepcopy(network)
    for convolution, norm in pairs.items():
        both: list[Any] = [network.get_submodule(name) for name in (convolution, norm)]
        faster.set_submodule(convolution, fuse_conv_bn_eval(*both))
        faster.set_submodule(norm, nn.Identity())
    agrees = (faster(images) - expected).abs().max() <= 1e-4 * expected.abs().max()
    return faster if agrees else network
