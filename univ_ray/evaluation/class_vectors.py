"""The stage that embeds class names with a network's text tower."""

import re
from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
import safetensors.numpy

from univ_ray.data.class_names import PROMPTS, NamedClass, name_classes
from univ_ray.errors import InputError
from univ_ray.models.names import identify
from univ_ray.models.stages import Composed, Import, NetworkStage
from univ_ray.models.text_space import TextFeatures
from univ_ray.models.text_tower import ZeroShotHead, find_text_tower
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location, digest

_FILE = "vectors.safetensors"
_SECONDS_TO_LOAD, _SECONDS_A_CLASS = 4, 0.15


class ClassVectors(Stage[None]):
    """Stores a zero-shot classifier's `weights`, classes x `columns`, and any `projection`."""

    kind = "names"
    on_driver = True  # A worker may have no access to the model's Hub.

    def __init__(
        self,
        store: Location,
        columns: TextFeatures,
        classes: list[NamedClass],
        prompts: Sequence[str] = PROMPTS,
    ) -> None:
        self.columns = columns
        self.classes = classes
        self.prompts = prompts
        inputs = {
            "tower": identify(columns.tower),
            "columns": [columns.start, columns.is_projected],
            "texts": digest([prompts, list(map(asdict, classes))]),
        }
        super().__init__(store, f"the class names by {columns.tower.partition('@')[0]}", inputs)

    @classmethod
    def plan(cls, network: NetworkStage, classes: Sequence[str]) -> "ClassVectors | None":
        """Plan the stage, or return None if there is no text tower or the names are no words."""
        while not isinstance(network, Import):
            starts = [need for need in network.needs if isinstance(need, NetworkStage)]
            if not starts or isinstance(network, Composed):  # A head or a fusion moves the output.
                return None
            network = starts[0]
        # `class 0` and `class 1` are as little use as `0` and `1`.
        named = name_classes(classes)
        words = {" ".join(re.findall(r"[^\W\d_]+", item.words)) for item in named}
        if len(words) < 2:
            return None
        try:
            tower = find_text_tower(network.spec)
        except InputError:  # A saved model must work where the one it came from is out of reach.
            return None
        return cls(network.store, TextFeatures(tower), named) if tower else None

    @property
    def file(self) -> Location:
        return self.folder / _FILE

    def estimate_seconds(self, units: int, rate: float) -> float:
        return _SECONDS_TO_LOAD + _SECONDS_A_CLASS * len(self.classes)

    def run(self, plan: Plan) -> None:
        self.write(self.columns.build_head(self.classes, self.prompts, self._show_progress))

    def write(self, head: ZeroShotHead) -> None:
        arrays = {"weights": head.weights.astype(np.float32)}
        if head.projection is not None:
            arrays["projection"] = head.projection
        self.file.write_bytes(safetensors.numpy.save(arrays))

    def _show_progress(self, share: float) -> None:
        self.fraction = share
