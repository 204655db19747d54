"""Necks: the dense layer on a backbone whose output is the representation."""

import torch
from torch import nn

from univ_ray.models.layers import as_map, trace
from univ_ray.models.spec import Growth


def dense(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width, bias=False), nn.BatchNorm1d(width), nn.ReLU())


class Grown(nn.Module):
    """GrowBrain's new units (Wang et al., 2017), beside the neck and the backbone's last layer.

    New units learn at another speed than old ones, so old and new are each normalised and rescaled.
    """

    def __init__(self, growth: Growth, backbone: nn.Module, size: int, neck: int) -> None:
        super().__init__()
        layer_inputs = trace(backbone, size, inputs=True)
        modules = dict(backbone.named_modules())
        kept = trace(backbone, size)[""].shape[1]
        self.reads: list[str] = []  # the layer whose input the new hidden units share
        if growth.hidden:
            last = [
                name for name in layer_inputs if isinstance(modules[name], nn.Conv2d | nn.Linear)
            ][-1]
            self.reads = [last]
            self.of_dense = isinstance(modules[last], nn.Linear)
            channels = self._channels_first(layer_inputs[last]).shape[1]
            kernel = 1 if self.of_dense else 3
            self.hidden = nn.Sequential(
                nn.Conv2d(channels, growth.hidden, kernel, padding="same", bias=False),
                nn.BatchNorm2d(growth.hidden),
                nn.ReLU(),
                nn.AdaptiveAvgPool2d(1),
                nn.Flatten(),
            )
            self.hidden_scales = nn.ModuleList([nn.RMSNorm(kept), nn.RMSNorm(growth.hidden)])
        self.neck = dense(kept + growth.hidden, growth.neck)
        self.scales = nn.ModuleList([nn.RMSNorm(neck), nn.RMSNorm(growth.neck)])

    def forward(
        self, old: torch.Tensor, below: torch.Tensor, read: dict[str, torch.Tensor]
    ) -> torch.Tensor:
        """Join the new units to `old`, the neck's output. `below` is the backbone's."""
        if self.reads:
            below = _scale_and_join(
                self.hidden_scales, below, self.hidden(self._channels_first(read[self.reads[0]]))
            )
        return _scale_and_join(self.scales, old, self.neck(below))

    def _channels_first(self, maps: torch.Tensor) -> torch.Tensor:
        """Put channels first: a dense layer has them last, even on a grid."""
        return maps.permute(0, 3, 1, 2) if self.of_dense and maps.ndim == 4 else as_map(maps)


def _scale_and_join(scales: nn.ModuleList, *parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([scale(part.float()) for scale, part in zip(scales, parts, strict=True)], 1)
