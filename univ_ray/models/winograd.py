"""Winograd's convolution F(4x4, 3x3), after Lavin and Gray (2016), for inference on a CPU.

It needs a quarter of the multiplications, and torch's fp32 CPU kernels do not use it.
"""

import copy
import functools
import math
from typing import TypeGuard

import torch
from torch import nn
from torch.nn import functional

from univ_ray.models.devices import ModuleT

_TILE, _PATCH = 4, 6
# With fewer, the transforms cost more than they save.
_MIN_CHANNELS, _MIN_SIDE, _MIN_TILES = 128, 4, 16


def _in_both_directions(*rows: list[float]) -> torch.Tensor:
    return torch.kron(torch.tensor(rows), torch.tensor(rows)).float()


_OF_PATCH = _in_both_directions(
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
)
_OF_FILTER = _in_both_directions(
    [1 / 4, 0, 0],
    [-1 / 6, -1 / 6, -1 / 6],
    [-1 / 6, 1 / 6, -1 / 6],
    [1 / 24, 1 / 12, 1 / 6],
    [1 / 24, -1 / 12, 1 / 6],
    [0, 0, 1],
)
_TO_TILE = _in_both_directions(
    [1, 1, 1, 1, 1, 0],
    [0, 1, -1, 2, -2, 0],
    [0, 1, 1, 4, 4, 0],
    [0, 1, -1, 8, -8, 1],
)
_IN_EVERY_PIXEL = _PATCH + 1  # That column of `_TO_TILE` is all ones, so it can carry the bias.


class WinogradConv2d(nn.Conv2d):
    """A faster convolution. Still a `Conv2d`, as some models read their layers' attributes."""

    def __init__(self, direct: nn.Conv2d) -> None:
        super().__init__(direct.in_channels, direct.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias = direct.weight, direct.bias

    @functools.cached_property
    def filters(self) -> torch.Tensor:
        """The transformed weights, 36 x in x out: four times as large, so made only if used."""
        by_position = self.weight.detach().permute(2, 3, 1, 0).reshape(9, -1)
        return (_OF_FILTER @ by_position).view(_PATCH**2, self.in_channels, self.out_channels)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        count, _, height, width = maps.shape
        down, across = math.ceil(height / _TILE), math.ceil(width / _TILE)
        is_small = min(height, width) < _MIN_SIDE or count * down * across < _MIN_TILES
        if is_small or torch.is_autocast_enabled("cpu"):  # bf16 is too coarse for the transforms.
            return super().forward(maps)
        margins = (0, 0, 1, 1 + -width % _TILE, 1, 1 + -height % _TILE)
        padded = functional.pad(maps.permute(0, 2, 3, 1), margins)
        patches = padded.unfold(1, _PATCH, _TILE).unfold(2, _PATCH, _TILE).permute(4, 5, 0, 1, 2, 3)
        transformed = _OF_PATCH @ patches.reshape(_PATCH**2, -1)
        products = transformed.view(_PATCH**2, -1, self.in_channels) @ self.filters
        if self.bias is not None:
            products[_IN_EVERY_PIXEL] += self.bias
        tiles = (_TO_TILE @ products.flatten(1)).view(_TILE, _TILE, count, down, across, -1)
        whole = tiles.permute(2, 3, 0, 4, 1, 5).reshape(count, down * _TILE, across * _TILE, -1)
        return whole[:, :height, :width].contiguous().permute(0, 3, 1, 2)


def with_winograd(network: ModuleT) -> ModuleT:
    """Give a faster copy that shares the weights; or the network itself, if no layer would gain."""
    replaced = {id(layer): WinogradConv2d(layer) for layer in network.modules() if _gains(layer)}
    shared = {id(weight): weight for weight in network.parameters()}
    return copy.deepcopy(network, {**shared, **replaced}) if replaced else network


def _gains(layer: nn.Module) -> TypeGuard[nn.Conv2d]:
    if type(layer) is not nn.Conv2d:
        return False
    shape = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    is_plain = shape == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and layer.padding_mode == "zeros"
    return is_plain and min(layer.in_channels, layer.out_channels) >= _MIN_CHANNELS
