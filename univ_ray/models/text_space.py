"""Where a model's features meet text: the part of them that its text tower can score."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from univ_ray.data.class_names import PROMPTS, NamedClass
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.models.names import NamedNetwork
from univ_ray.models.spec import TEXT_SPACE, NetworkSpec, raw_input_spec
from univ_ray.models.text_tower import TextTower, ZeroShotHead, find_text_tower

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation


@dataclass(frozen=True)
class TextFeatures:
    """The columns of a model's features that hold the pooled output of a CLIP-style network."""

    tower: str  # the name of its text tower
    start: int = 0  # the first of those columns
    is_projected: bool = False  # whether they are already in the space that the towers share

    def build_head(
        self,
        classes: Sequence[NamedClass],
        prompts: Sequence[str] = PROMPTS,
        on_progress: Callable[[float], None] | None = None,
    ) -> ZeroShotHead:
        """Build a classifier of these columns from the classes' names."""
        tower = TextTower(self.tower)
        if self.is_projected:
            vectors = tower.embed_classes(classes, prompts, on_progress)
            return ZeroShotHead(vectors, tower.bias, None)
        return tower.build_head(classes, prompts, on_progress)

    def select(self, features: np.ndarray, head: ZeroShotHead) -> np.ndarray:
        """Return the columns that the head reads."""
        return features[:, self.start : self.start + head.weights.shape[1]]

    def widen(self, head: ZeroShotHead, width: int) -> np.ndarray:
        """Return the head's weights for all `width` features, with zeros for the other columns."""
        after = width - self.start - head.weights.shape[1]
        return np.pad(head.weights, [(0, 0), (self.start, after)])


def find_text_features(networks: Sequence[NetworkSpec]) -> TextFeatures | None:
    """Find the first of a model's networks that has a text tower and gives its pooled output."""
    for index, spec in enumerate(networks):
        if inner := _find_in_network(spec):
            start = inner.start + sum(map(_measure_width, networks[:index]))
            return TextFeatures(inner.tower, start, inner.is_projected)
    return None


def _find_in_network(spec: NetworkSpec) -> TextFeatures | None:
    if spec.neck or spec.growth or spec.projection or (spec.scales and not spec.scales[0]):
        return None
    if spec.backbone == "fusion":
        return find_text_features(spec.members)
    is_projected = spec.backbone == TEXT_SPACE
    tower = find_text_tower(spec.members[0] if is_projected else spec)
    return TextFeatures(tower, 0, is_projected) if tower else None


def _measure_width(spec: NetworkSpec) -> int:
    from univ_ray.models.network import Network

    return Network(spec).width


def describe_text_head(tower: TextTower) -> tuple[dict[str, int], dict[str, np.ndarray]]:
    """Give the config and the weights of the `TextSpace` head that suits a model's image tower."""
    if tower.projection is None:
        return {}, {}
    return {"width": len(tower.projection)}, {"projection.weight": tower.projection}


def open_text_space(tower: TextTower, pixel_scale: PixelScale | None = None) -> Representation:
    """Open the image tower so that it sees the whole image, and gives unit vectors like texts'."""
    from univ_ray.models.network import compose_network
    from univ_ray.models.representation import Representation

    network = NamedNetwork(tower.name).load()
    view = network.spec.view.uncropped()
    network.spec = network.spec.model_copy(update={"view": view})
    config, weights = describe_text_head(tower)
    spec = raw_input_spec(TEXT_SPACE, view, members=[network.spec], config=config)
    return Representation([compose_network(spec, [network], weights)], False, pixel_scale)
