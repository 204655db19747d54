"""One network: input normalisation, a backbone, and the neck whose output is the features."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import nn
from torch.nn import functional

from univ_ray.data.shards import fuse
from univ_ray.errors import InputError
from univ_ray.models import backbones
from univ_ray.models.devices import standardize, to_safetensors
from univ_ray.models.heads import Headed, resize
from univ_ray.models.layers import (
    as_map,
    count_flops,
    has_class_token,
    inner_layers,
    pool_to_grid,
    record_layers,
)
from univ_ray.models.necks import Grown, dense
from univ_ray.models.spec import (
    SMALL_WIDTH,
    Growth,
    ModelSpec,
    NetworkSize,
    NetworkSpec,
    ReadOut,
    weights_file,
)
from univ_ray.storage import Location

_ON_THE_BACKBONE = ("neck", "growth", "readout", "projection", "scales")


class Network(nn.Module):
    """Maps images in [0, 1], n x 3 x size x size, to features, n x width."""

    mean: torch.Tensor
    std: torch.Tensor
    width: int

    def __init__(self, spec: NetworkSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec.model_copy(update=dict.fromkeys(_ON_THE_BACKBONE))
        self.register_buffer("mean", torch.tensor(spec.mean).view(3, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(spec.std).view(3, 1, 1), persistent=False)
        if backbone is None and spec.members:
            backbone = compose_backbone(spec, [Network(member) for member in spec.members])
        self.backbone = backbones.build_backbone(spec) if backbone is None else backbone
        self.neck: nn.Module = nn.Identity()
        self.projection: nn.Module = nn.Identity()
        self.grown: Grown | None = None
        self.taps: list[str] = []
        self.width = self._measure_width(self.backbone)
        if spec.neck:
            self.renew_neck(spec.neck)
        if spec.growth:
            self.grow(spec.growth)
        if spec.readout:
            self.read_out(spec.readout)
        if spec.projection:
            self.project(spec.projection)
        if spec.scales:
            self._update_spec(scales=spec.scales)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = standardize(images, self.mean, self.std)
        readout = self.spec.readout
        if readout is None:
            return self._scale_and_join([self.projection(self._last_features(images))])
        views = [images, images.flip(3)] if readout.flip else [images]
        parts = zip(*(self._readout_parts(view, readout) for view in views), strict=True)
        features = [functional.normalize(torch.stack(part).sum(0)) for part in parts]
        return self.projection(self._scale_and_join(features))

    def _scale_and_join(self, parts: list[torch.Tensor]) -> torch.Tensor:
        if scales := self.spec.scales:
            parts = [part * scale for part, scale in zip(parts, scales, strict=True) if scale]
        return torch.cat(parts, 1) if len(parts) > 1 else parts[0]

    def _last_features(self, images: torch.Tensor) -> torch.Tensor:
        if self.grown is None:
            return self.neck(self.backbone(images))
        with record_layers(self.backbone, self.grown.reads, inputs=True) as read:
            below = self.backbone(images)
        return self.grown(self.neck(below), below, read)

    def raw_parts(self, images: torch.Tensor) -> list[torch.Tensor]:
        """Compute the parts of the read-out for one view, before they are normalised."""
        readout = self.spec.readout
        return (
            self._readout_parts(standardize(images, self.mean, self.std), readout)
            if readout
            else []
        )

    def _readout_parts(self, images: torch.Tensor, readout: ReadOut) -> list[torch.Tensor]:
        with record_layers(self.backbone, self.taps) as inner:
            parts = [self._last_features(images)]
        for output in (inner[name] for name in self.taps):
            parts.append(pool_to_grid(as_map(output), readout.grid))
            if readout.tokens and has_class_token(output):
                parts.append(output[:, 0])
        return [part.flatten(1).float() for part in parts]

    @property
    def default_width(self) -> int:
        return SMALL_WIDTH if self.spec.backbone == "small" else self.width

    def renew_neck(self, width: int) -> None:
        """Keep the backbone alone, and put a freshly initialised neck on it."""
        if self.spec.neck is None:
            backbones.drop_last_hidden_layer(self.backbone)
        self.neck = dense(self._measure_width(self.backbone), width)
        self.grown = None
        self.taps = []
        self.projection = nn.Identity()
        self._update_spec(**dict.fromkeys(_ON_THE_BACKBONE) | {"neck": width})

    def usual_growth(self, layers: int) -> Growth:
        """Give Wang et al.'s best: half as many units again in the neck, a quarter below it."""
        hidden = -(-self._measure_width(self.backbone) // 4) if layers > 1 else 0
        return Growth(neck=-(-self.width // 2), hidden=hidden)

    def grow(self, growth: Growth) -> None:
        self.grown = Grown(growth, self.backbone, self.spec.view.size, self.width)
        self._update_spec(growth=growth)

    def read_out(self, readout: ReadOut) -> None:
        """Add the last inner layers, pooled over a grid; average with the mirrored image."""
        layers = inner_layers(self.backbone, self.spec.view.size)
        self.taps = layers[max(0, len(layers) - readout.layers) :]
        self.projection = nn.Identity()
        self._update_spec(readout=readout, projection=None, scales=None)

    def project(self, width: int) -> nn.Linear:
        self.projection = layer = nn.Linear(self.width, width)
        self._update_spec(projection=width)
        return layer

    def _update_spec(self, **parts: object) -> None:
        self.spec = self.spec.model_copy(update=parts)
        self.width = self._measure_width(self)

    def _measure_width(self, module: nn.Module) -> int:
        size = self.spec.view.size
        was_training = self.training
        try:
            with torch.no_grad():
                return module.eval()(self.mean.new_zeros(1, 3, size, size)).shape[1]
        except (RuntimeError, AssertionError, ValueError) as error:
            raise InputError(
                f"{self.spec.backbone} cannot take {size}-pixel images "
                f"({str(error).splitlines()[0]}). Choose a size that it can, such as 224."
            ) from None
        finally:
            self.train(was_training)

    def size(self) -> NetworkSize:
        with count_flops(self) as counter:
            self._measure_width(self)
        return NetworkSize(
            width=self.width,
            parameters=sum(p.numel() for p in self.parameters()),
            multiply_adds=counter.get_total_flops() // 2,
            sparse=self.spec.is_sparse,
            parts=self.part_widths(),
        )

    @torch.no_grad()
    def part_widths(self) -> tuple[int, ...]:
        """Give the width of each part of the read-out, unless a projection mixes them."""
        if self.spec.projection:
            return ()
        blank = self.mean.new_zeros(2, 3, self.spec.view.size, self.spec.view.size)
        was_training = self.training
        parts = self.eval().raw_parts(blank)
        self.train(was_training)
        pairs = zip(parts, self.spec.scales or [1] * len(parts), strict=False)
        return tuple(part.shape[1] for part, scale in pairs if scale)

    def save(self, folder: Location) -> None:
        self.save_weights(folder)
        ModelSpec(networks=[self.spec]).write(folder)

    def save_weights(self, folder: Location) -> None:
        weights_file(folder).write_bytes(to_safetensors(self.state_dict()))

    @classmethod
    def load(cls, folder: Location, index: int = 0) -> Network:
        network = cls(ModelSpec.read(folder).networks[index])
        file = weights_file(folder, index).required()
        try:
            network.load_state_dict(safetensors.torch.load(file.read_bytes()))
        except (SafetensorError, RuntimeError) as error:
            raise InputError(
                f"{file}: damaged, or not the weights of {network.spec.backbone} at "
                f"{network.spec.view.size} pixels ({' '.join(str(error).split())[:200]})."
            ) from None
        return network.eval()


class Fusion(nn.Module):
    """Networks as one backbone, to put a projection or a head on. All see the same crop."""

    def __init__(self, members: Sequence[Network], normalize: bool | None = None) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.sizes = [member.spec.view.size for member in members]
        is_raw = not any(member.spec.readout for member in members)  # which normalises itself
        self.normalize = is_raw if normalize is None else normalize

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pairs = zip(self.members, self.sizes, strict=True)
        features = [member(resize(images, size)).float() for member, size in pairs]
        return fuse(features, self.normalize, torch)


def compose_network(
    spec: NetworkSpec, members: Sequence[Network], head: Mapping[str, np.ndarray]
) -> Network:
    """Build a network over loaded `members`. `head` holds its head's weights, if it has any."""
    backbone = compose_backbone(spec, members)
    if head:
        weights = {name: torch.tensor(value) for name, value in head.items()}
        backbone.get_submodule("head").load_state_dict(weights)
    return Network(spec, backbone)


def compose_backbone(spec: NetworkSpec, members: Sequence[Network]) -> Fusion | Headed:
    if spec.backbone == "fusion":
        return Fusion(members, **(spec.config or {}))
    return Headed(members[0], members[0].width, spec)
