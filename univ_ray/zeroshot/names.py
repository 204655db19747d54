"""Class vectors from the model's own text tower, for the methods that use class names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import safetensors.numpy

from univ_ray.data.class_names import NamedClass, name_classes
from univ_ray.data.hierarchy import read_groups
from univ_ray.data.named import locate
from univ_ray.models.text_space import TextFeatures
from univ_ray.models.text_tower import ZeroShotHead
from univ_ray.storage import Location
from univ_ray.zeroshot.side_information import TEXT_COLUMNS


def describe_classes(classes: Sequence[str], descriptions: str | None) -> list[NamedClass]:
    """Turn the labels into words, with each one's row of the table of `descriptions`."""
    named = name_classes(classes)
    if not descriptions:
        return named
    texts = read_groups(locate(descriptions), classes, TEXT_COLUMNS, whole=False)
    pairs = zip(named, texts, strict=True)
    return [replace(item, descriptions=(text,)) if text else item for item, text in pairs]


@dataclass(frozen=True)
class StoredNames:
    """What a worker needs to read the classes' vectors."""

    file: Location
    columns: TextFeatures

    def read(self, features: np.ndarray) -> tuple[np.ndarray, float]:
        """Return the classes' weights for such features, and the factor that they include.

        The factor divides by the features' mean length, so margins are about the model's logits.
        """
        arrays = safetensors.numpy.load(self.file.read_bytes())
        head = ZeroShotHead(arrays["weights"], 0.0, arrays.get("projection"))
        factor = 1 / float(head.measure(self.columns.select(features, head)).mean())
        return factor * self.columns.widen(head, features.shape[1]), factor
