"""Heads on a frozen representation: a concept signature, or a map into a shared space."""

import torch
from torch import nn
from torch.nn import functional

from univ_ray.models.signatures import Signature
from univ_ray.models.spec import TEXT_SPACE, NetworkSpec, SignatureSpec

REGIONS = 6


def resize(images: torch.Tensor, size: int) -> torch.Tensor:
    if images.shape[2] == size:
        return images
    return functional.interpolate(images, (size, size), mode="bilinear")


def regions(images: torch.Tensor) -> list[torch.Tensor]:
    """Give the whole image, then its corners and centre at two thirds of the side, enlarged."""
    side = images.shape[2]
    part = round(2 * side / 3)
    far = side - part
    corners = [(0, 0), (0, far), (far, 0), (far, far), (far // 2, far // 2)]
    return [images, *(resize(images[:, :, y : y + part, x : x + part], side) for y, x in corners)]


class Headed(nn.Module):
    """A network under a head, as one backbone. It may run on several regions of each image."""

    def __init__(self, base: nn.Module, width: int, spec: NetworkSpec) -> None:
        super().__init__()
        self.base = base
        config = spec.config or {}
        self.by_regions = spec.backbone == "regions" or bool(config.get("pooling"))
        self.head: nn.Module = nn.Flatten()
        if spec.backbone == "signature":
            self.head = Signature(SignatureSpec.model_validate(config), width)
        if spec.backbone == "branch":
            self.head = Branch(**config)
        if spec.backbone == TEXT_SPACE:
            self.head = TextSpace(width, **config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        if not self.by_regions:
            return self.head(self.base(images))
        return self.head(torch.stack([self.base(region) for region in regions(images)], 1))


class TextSpace(nn.Module):
    """Gives unit vectors in the space that a CLIP-style model's two towers share.

    `width` is that of the model's visual projection. SigLIP has none.
    """

    def __init__(self, inputs: int, width: int | None = None) -> None:
        super().__init__()
        self.projection = nn.Linear(inputs, width, bias=False) if width else nn.Identity()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.projection(features).float())


class Branch(nn.Module):
    """Maps one modality's features to unit vectors.

    Without `hidden` it is linear; without `width` too, it only centres. Sparse inputs are neither
    centred nor multiplied where they are zero.
    """

    mean: torch.Tensor
    scale: torch.Tensor

    def __init__(
        self,
        inputs: int,
        hidden: int = 0,
        width: int = 0,
        sparse: bool = False,
        dropout: float = 0,
        input_dropout: float = 0,
    ) -> None:
        super().__init__()
        self.config = {"inputs": inputs, "hidden": hidden, "width": width, "sparse": sparse}
        self.sparse = sparse
        self.input_dropout = input_dropout
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("scale", torch.ones(()))
        self.first = nn.Parameter(torch.randn(inputs, hidden) * (0.05 if sparse else inputs**-0.5))
        self.rest: nn.Module = nn.Linear(inputs, width) if width and not hidden else nn.Identity()
        if hidden:
            last = nn.Linear(hidden, width, bias=False), nn.BatchNorm1d(width)
            self.rest = nn.Sequential(nn.ReLU(), nn.Dropout(dropout), *last)

    def adapt(self, sample: torch.Tensor) -> None:
        """Bring dense features to a mean of zero and a mean square of one."""
        if not self.sparse:
            self.mean.copy_(sample.mean(0))
            self.scale.copy_((sample - self.mean).square().mean().sqrt().clamp_min(1e-12))

    def standard(self, features: torch.Tensor) -> torch.Tensor:
        return features if self.sparse else (features - self.mean) / self.scale

    def raw(self, features: torch.Tensor) -> torch.Tensor:
        features = self.standard(features)
        if not self.config["hidden"]:
            return self.rest(features)
        if not self.sparse:
            return self.rest(self._drop_inputs(features) @ self.first)
        rows, words = features.nonzero(as_tuple=True)
        starts = torch.searchsorted(rows.contiguous(), torch.arange(len(features)).to(rows))
        weights = self._drop_inputs(features[rows, words])
        hidden = functional.embedding_bag(
            words, self.first, starts, mode="sum", per_sample_weights=weights
        )
        return self.rest(hidden)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.normalize(self.raw(features))

    def _drop_inputs(self, values: torch.Tensor) -> torch.Tensor:
        return functional.dropout(values, self.input_dropout, self.training)
