"""Features of a sample of the ordinary targets and EuroSAT, for the benchmarks of the head.

They are kept in a folder, since extracting them takes far longer than the benchmarks.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.measure import shared_data
from univ_ray.data.class_names import PROMPTS, name_classes
from univ_ray.evaluation.head import Head, fit_head
from univ_ray.evaluation.layer_groups import LayerGroups
from univ_ray.evaluation.target import Target
from univ_ray.models.spec import EVERY_LAYER
from univ_ray.models.text_tower import DEFAULT_MODEL, TextTower

MODELS = {"siglip": DEFAULT_MODEL, "dino": "facebook/dinov2-small"}
IMAGES_A_CLASS = {"birds": 45, "scenes": 45, "solar-cells": 45, "tiles": 45, "eurosat": 60}


@dataclass(frozen=True)
class Sample:
    """Some images of each class. Every second one is `final`: no constant was chosen on those."""

    name: str
    files: list[Path]
    classes: list[str]
    labels: np.ndarray
    is_final: np.ndarray

    @classmethod
    def draw(cls, name: str) -> "Sample":
        root = shared_data(name if name == "eurosat" else f"ordinary/{name}")
        folders = sorted(folder for folder in root.iterdir() if folder.is_dir())
        rng = np.random.default_rng(0)
        rows = []
        for label, folder in enumerate(folders):
            images = sorted(folder.glob("*.[jp][pn]g"))
            drawn = rng.permutation(len(images))[: IMAGES_A_CLASS[name]]
            rows += [(images[index], label, place % 2 == 1) for place, index in enumerate(drawn)]
        files, labels, is_final = zip(*rows, strict=True)
        classes = [folder.name for folder in folders]
        return cls(name, list(files), classes, np.array(labels), np.array(is_final))

    def extract(self, model: str, layers: bool, cache: Path) -> tuple[np.ndarray, list[int]]:
        """Return a model's output or, with `layers`, every layer's too; and the parts' widths."""
        file = cache / f"{self.name}-{model}{'' if layers else '-output'}.npz"
        if not file.exists():
            from univ_ray.models.extractor import Extractor
            from univ_ray.models.pretrained import fetch
            from univ_ray.models.representation import Representation

            network = fetch(MODELS[model])
            network.read_out(EVERY_LAYER.model_copy(update={} if layers else {"layers": 0}))
            extractor = Extractor(Representation([network], False), "cpu", "auto")
            pixels = np.stack([network.spec.view.read(file.read_bytes()) for file in self.files])
            features = extractor.embed([pixels])
            cache.mkdir(parents=True, exist_ok=True)
            np.savez(file, features=features.astype(np.float16), parts=network.part_widths())
        stored = np.load(file)
        return stored["features"].astype(np.float32), stored["parts"].tolist()

    def embed_names(self, prompts: tuple[str, ...] = PROMPTS) -> np.ndarray:
        return TextTower().build_head(name_classes(self.classes), prompts).weights


def draw_shots(
    labels: np.ndarray, pool: np.ndarray, shots: int | list[int], seed: int
) -> np.ndarray:
    """Draw the numbers of up to `shots` rows of each class, from the masked ones."""
    rng = np.random.default_rng(seed)
    counts = enumerate(np.broadcast_to(shots, labels.max() + 1))
    members = ((np.flatnonzero(pool & (labels == label)), count) for label, count in counts)
    return np.concatenate([rng.permutation(rows)[:count] for rows, count in members])


def fit(
    features: np.ndarray,
    labels: np.ndarray,
    parts: list[list[int]],
    names: np.ndarray | None = None,
    cross_fit: bool = False,
    metric: str = "accuracy",
) -> Head:
    """Fit the stacked head. The `names` apply to the first part."""
    classes = list(map(str, range(labels.max() + 1)))
    target = Target(features, labels, np.full(len(labels), "train"), classes, "single-label")
    matrices = []
    if names is not None:
        matrices.append(np.pad(names, [(0, 0), (0, features.shape[1] - names.shape[1])]))
    return fit_head(target, LayerGroups(parts), matrices, metric, cross_fit)


def print_row(*cells: object) -> None:
    texts = (f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)
