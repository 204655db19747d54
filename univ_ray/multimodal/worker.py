"""What the stages of image-text retrieval run on their workers."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from scipy import sparse

from univ_ray.data.loader import Loader
from univ_ray.evaluation.metrics import Measured
from univ_ray.evaluation.outcome import Outcome
from univ_ray.evaluation.recall import recalls
from univ_ray.models.spec import space_file
from univ_ray.multimodal.alignment import Aligner, new_space
from univ_ray.multimodal.cca import cca
from univ_ray.multimodal.namecons import nearest_clusters
from univ_ray.multimodal.pairs import Pairs, ScoredSpace
from univ_ray.multimodal.settings import AlignmentSettings, TextSettings
from univ_ray.multimodal.space import Space
from univ_ray.multimodal.text import Rows, TextFeatures, dense
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.runtime.worker import Worker
from univ_ray.storage import Location

_TEXTS_FILE = "texts.safetensors"
_CLUSTERS_FILE = "clusters.safetensors"
_CAPTIONS = 5  # of an image in a batch, at most
_SAMPLE_ROWS = 4096
_SHUFFLE_BYTES = 2**26


def write_texts(
    texts: list[str], training: np.ndarray, settings: TextSettings, encoder: str, out: Location
) -> None:
    """Fit the text features on the training captions, and write those of all captions."""
    features = TextFeatures.fit([texts[i] for i in np.flatnonzero(training)], settings, encoder)
    rows = features(texts)
    about = json.dumps([features.words, features.encoder]).encode()
    tensors = {"table": features.table, "about": np.frombuffer(about, np.uint8)}
    if isinstance(rows, np.ndarray):
        tensors["rows"] = rows
    else:
        tensors |= {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    (out / _TEXTS_FILE).write_bytes(safetensors.numpy.save(tensors))


def write_namecons(
    pairs: Pairs, visual: bool, count: int, nearest: int, seed: int, out: Location
) -> None:
    """Cluster the training images or captions, and write each one's nearest clusters."""
    images, positions = pairs.of_split("train")
    rows = positions if visual else pairs.captions(positions)[0]
    points = images if visual else _read_texts(pairs)[0][rows]
    clusters = np.zeros((len(pairs.ids) if visual else pairs.starts[-1], nearest), np.int64)
    clusters[rows] = nearest_clusters(points, min(count, len(rows)), nearest, seed)
    (out / _CLUSTERS_FILE).write_bytes(safetensors.numpy.save({"clusters": clusters}))


def correlate(pairs: Pairs, settings: AlignmentSettings, out: Location) -> ScoredSpace:
    """Find the space by CCA."""
    texts, features = _read_texts(pairs)
    images, positions = pairs.of_split("train")
    captions, owners = pairs.captions(positions)
    space = cca(images, texts[captions], owners, features, settings.ridge, settings.directions)
    return _save_and_score(space, pairs, texts, out)


def align(
    pairs: Pairs,
    namecons: list[tuple[Location, int]],
    settings: AlignmentSettings,
    seed: int,
    resources: ResourceSettings,
    worker: Worker,
) -> ScoredSpace | None:
    """Train the branches. `namecons` has the visual and the textual ones' folders and counts."""
    texts, features = _read_texts(pairs)
    shards = pairs.images.of("train")
    in_memory = shards.rows * shards.row_bytes <= resources.hold_gb * 2**30
    size = min(settings.batch_size, shards.rows)
    batching = shards, pairs.positions, size, in_memory, seed, _SHUFFLE_BYTES
    loader = _PairLoader(*batching, texts=texts, starts=pairs.starts, namecons=namecons)

    torch.manual_seed(seed)
    rows, sample = shards.span(0, _SAMPLE_ROWS).read_all()
    space = new_space(settings, sample, texts[pairs.starts[pairs.positions(rows)]], features)
    steps = loader.steps_per_epoch * settings.epochs
    clusters = sum(count for _, count in namecons)
    aligner = Aligner(space, settings, clusters, steps, worker.device)

    def validate() -> dict[str, float]:
        return {"validation": _measure_recall(space, pairs, texts, "val").scores["mean_recall"]}

    aligner.fit(loader, worker, validate, resources.checkpoint_minutes)
    return None if worker.rank else _save_and_score(space, pairs, texts, worker.folder)


@dataclass(kw_only=True)
class _PairLoader(Loader):
    """Adds some captions to each image, and each pair's NAMECONs."""

    texts: Rows
    starts: np.ndarray
    namecons: list[tuple[Location, int]]

    def training(self, epoch: int, rank: int, workers: int) -> Iterator[Any]:
        files = ((folder / _CLUSTERS_FILE).read_bytes() for folder, _ in self.namecons)
        tables = [safetensors.numpy.load(file)["clusters"] for file in files]
        rng = np.random.default_rng([self.seed, epoch, rank])
        counts = np.diff(self.starts)
        per_image = min(_CAPTIONS, counts.max())
        for images, positions in super().training(epoch, rank, workers):
            # Consecutive captions from a random start, wrapping round where an image has few.
            offsets = rng.integers(counts[positions])[:, None] + np.arange(per_image)
            captions = self.starts[positions, None] + offsets % counts[positions, None]
            clusters = np.zeros((*captions.shape, 0), np.int64)
            if tables:
                visual = tables[0][positions, None].repeat(per_image, 1)
                clusters = np.concatenate([visual, self.namecons[0][1] + tables[1][captions]], 2)
            yield images, dense(self.texts[captions.ravel()]).reshape(*captions.shape, -1), clusters


def _save_and_score(space: Space, pairs: Pairs, texts: Rows, out: Location) -> ScoredSpace:
    space.save(space_file(out))
    scored = Outcome(_measure_recall(space, pairs, texts, pairs.score_on)).saved(out)
    return ScoredSpace(**vars(scored), image_branch=space.image.config)


def _measure_recall(space: Space, pairs: Pairs, texts: Rows, split: str) -> Measured:
    images, positions = pairs.of_split(split)
    captions, owners = pairs.captions(positions)
    grouping = pairs.grouping if split == pairs.score_on else None
    return recalls(
        space.of_images(images), space.project(space.text, texts[captions]), owners, grouping
    )


def _read_texts(pairs: Pairs) -> tuple[Rows, TextFeatures]:
    tensors = safetensors.numpy.load((pairs.texts / _TEXTS_FILE).read_bytes())
    words, encoder = json.loads(tensors["about"].tobytes())
    features = TextFeatures(words, tensors["table"], encoder)
    if "rows" in tensors:
        return tensors["rows"], features
    parts = tuple(tensors[name] for name in ("data", "indices", "indptr"))
    return sparse.csr_matrix(parts, (pairs.starts[-1], len(words))), features
