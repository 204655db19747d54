"""What the stages of image-text retrieval run on their workers."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
import torch
from scipy import sparse

from univ_ray.evaluation.metrics import Measured
from univ_ray.evaluation.protocols import Outcome
from univ_ray.evaluation.recall import recalls
from univ_ray.multimodal.alignment import Aligner, new_space
from univ_ray.multimodal.cca import cca
from univ_ray.multimodal.namecons import nearest_clusters
from univ_ray.multimodal.space import Space
from univ_ray.multimodal.text import Rows, TextFeatures, dense
from univ_ray.networks.spec import probe_file, space_file
from univ_ray.runtime.crew import Crew
from univ_ray.runtime.epochs import run_epochs
from univ_ray.runtime.feed import Feed
from univ_ray.runtime.multimodal import Pairs
from univ_ray.settings import AlignmentSettings, ResourceSettings, TextSettings
from univ_ray.storage import Location

_TEXTS_FILE, _CLUSTERS_FILE = "texts.safetensors", "clusters.safetensors"
_CAPTIONS = 5  # of an image in a batch, at most
_SAMPLE_ROWS, _SHUFFLE_BYTES = 4096, 2**26


def write_texts(
    texts: list[str], training: np.ndarray, settings: TextSettings, encoder: str, out: Location
) -> dict[str, Any]:
    features = TextFeatures.fit([texts[i] for i in np.flatnonzero(training)], settings, encoder)
    rows, about = features(texts), json.dumps([features.words, features.encoder]).encode()
    tensors = {"table": features.table, "about": np.frombuffer(about, np.uint8)}
    if isinstance(rows, np.ndarray):
        tensors["rows"] = rows
    else:
        tensors |= {"data": rows.data, "indices": rows.indices, "indptr": rows.indptr}
    (out / _TEXTS_FILE).write_bytes(safetensors.numpy.save(tensors))
    return {"width": rows.shape[1]}


def write_namecons(
    pairs: Pairs, visual: bool, count: int, nearest: int, seed: int, out: Location
) -> dict[str, Any]:
    images, positions = _images(pairs, "train")
    own = positions if visual else _captions(pairs, positions)[0]
    points = images if visual else _read_texts(pairs)[0][own]
    clusters = np.zeros((len(pairs.ids) if visual else pairs.starts[-1], nearest), np.int64)
    clusters[own] = nearest_clusters(points, min(count, len(own)), nearest, seed)
    (out / _CLUSTERS_FILE).write_bytes(safetensors.numpy.save({"clusters": clusters}))
    return {}


def correlate(pairs: Pairs, settings: AlignmentSettings, out: Location) -> dict[str, Any]:
    (texts, features), (images, positions) = _read_texts(pairs), _images(pairs, "train")
    own, owners = _captions(pairs, positions)
    space = cca(images, texts[own], owners, features, settings.ridge, settings.directions)
    return _conclude(space, pairs, texts, out)


def align(
    pairs: Pairs,
    namecons: list[tuple[Location, int]],
    settings: AlignmentSettings,
    seed: int,
    resources: ResourceSettings,
    crew: Crew,
) -> None:
    """`namecons` has the folder and the count of the visual and the textual ones, or is empty."""
    (texts, features), shards = _read_texts(pairs), pairs.images.of("train")
    tables = [
        safetensors.numpy.load((folder / _CLUSTERS_FILE).read_bytes())["clusters"]
        for folder, _ in namecons
    ]
    held = shards.rows * shards.row_bytes <= resources.hold_gb * 2**30
    size, label = min(settings.batch_size, shards.rows), partial(_positions, pa.array(pairs.ids))
    feed = Feed(shards, label, size, held, seed, _SHUFFLE_BYTES, read_here=held)
    counts = np.diff(pairs.starts)

    def batches(epoch: int) -> Iterator[tuple[np.ndarray, ...]]:
        rng, each = np.random.default_rng([seed, epoch, crew.rank]), min(_CAPTIONS, counts.max())
        for images, positions in feed.training(epoch, crew.rank, crew.size):
            # From a random one on, in a circle: all of them where they fit, and some twice if few.
            turns = rng.integers(counts[positions])[:, None] + np.arange(each)
            own = pairs.starts[positions, None] + turns % counts[positions, None]
            clusters = np.zeros((*own.shape, 0), np.int64)
            if tables:
                visual = tables[0][positions, None].repeat(each, 1)
                clusters = np.concatenate([visual, namecons[0][1] + tables[1][own]], 2)
            yield images, dense(texts[own.ravel()]).reshape(*own.shape, -1), clusters

    torch.manual_seed(seed)
    rows, sample = shards.span(0, _SAMPLE_ROWS).read_all()
    space = new_space(settings, sample, texts[pairs.starts[label(rows)]], features)
    steps, clusters = feed.steps_per_epoch * settings.epochs, sum(count for _, count in namecons)
    aligner = Aligner(space, settings, clusters, steps, crew.device)

    def validate() -> dict[str, float]:
        return {"validation": _measured(space, pairs, texts, "val").scores["mean_recall"]}

    minutes = resources.checkpoint_minutes
    run_epochs(aligner, crew, batches, validate, settings.epochs, seed, minutes)
    if crew.rank == 0:
        crew.progress |= _conclude(space, pairs, texts, crew.folder)


def _conclude(space: Space, pairs: Pairs, texts: Rows, out: Location) -> dict[str, Any]:
    space.save(space_file(out))
    outcome = Outcome(_measured(space, pairs, texts, pairs.score_on))
    return outcome.saved(probe_file(out)) | {"image_branch": space.image.config}


def _measured(space: Space, pairs: Pairs, texts: Rows, split: str) -> Measured:
    images, positions = _images(pairs, split)
    own, owners = _captions(pairs, positions)
    return recalls(space.of_images(images), space.mapped(space.text, texts[own]), owners)


def _images(pairs: Pairs, split: str) -> tuple[np.ndarray, np.ndarray]:
    """A split's features, and the images' positions in `pairs.ids`."""
    rows, features = pairs.images.of(split).read_all()
    return features, _positions(pa.array(pairs.ids), rows)


def _positions(ids: pa.Array, rows: pa.Table) -> np.ndarray:
    return pc.index_in(rows["id"], ids).to_numpy().astype(np.int64)


def _captions(pairs: Pairs, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of those images' captions, and which of the images each belongs to."""
    own = [np.arange(*pairs.starts[position : position + 2]) for position in positions]
    return np.concatenate(own), np.repeat(np.arange(len(own)), list(map(len, own)))


def _read_texts(pairs: Pairs) -> tuple[Rows, TextFeatures]:
    tensors = safetensors.numpy.load((pairs.texts / _TEXTS_FILE).read_bytes())
    words, encoder = json.loads(tensors["about"].tobytes())
    features = TextFeatures(words, tensors["table"], encoder)
    if "rows" in tensors:
        return tensors["rows"], features
    parts = tuple(tensors[name] for name in ("data", "indices", "indptr"))
    return sparse.csr_matrix(parts, (pairs.starts[-1], len(words))), features
