"""Searching a collection by an example image, a concept's name or a sentence."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from univ_ray.data.captions import read_captions
from univ_ray.data.embeddings import Embeddings, writing
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.layouts.parquet import holds_images
from univ_ray.data.named import locate
from univ_ray.data.shards import VectorCodec
from univ_ray.data.survey import sheet_of_hits
from univ_ray.data.tables import plain_name, to_csv
from univ_ray.errors import InputError, suggest
from univ_ray.jobs.embed import embed, full_name, origin, weights_digest
from univ_ray.jobs.local_features import image_features, read_each, ready_features
from univ_ray.jobs.settings import RunSettings
from univ_ray.models.names import members
from univ_ray.models.spec import ModelSpec, signature_of, space_file
from univ_ray.storage import Location, replacing

if TYPE_CHECKING:
    from univ_ray.multimodal.space import Space

_TEXTS_AT_ONCE = 4096


class Query(NamedTuple):
    """What is looked for: one of the three."""

    image: str | None = None
    concept: str | None = None
    text: str | None = None


def search(
    model: str | None,
    collection: str | None,
    index: str | None,
    captions: str | None,
    sheet: str | None,
    top_k: int,
    settings: RunSettings,
    **asked: str | None,
) -> None:
    """Build an index, query one, or find an image's captions, by which of these are given."""
    query = Query(**asked)
    if captions and model and query.image and not (index or sheet):
        find_captions(model, captions, query.image, top_k)
        return
    if captions or not index or not (model if collection else any(query)):
        raise InputError(
            "Give --model, --collection and --index to build an index; --index with --image, "
            "--concept or --text to query it; or --model, --captions and --image."
        )
    if collection and model:
        build_index(model, collection, index, settings)
    if any(query):
        find_images(index, query, top_k, model, sheet)


def build_index(model: str, collection: str, index: str, settings: RunSettings) -> None:
    """Index a collection. A NAMRank model also takes a file of features like its training ones."""
    where = locate(collection)
    is_ready = where.name.lower().endswith(".parquet") and not holds_images(where)
    has_space = members(model) == [model] and space_file(Location.of(model)).exists()
    if not has_space or (not is_ready and ModelSpec.read(Location.of(model)).networks):
        embed(model, collection, index, settings, as_index=True)
        return
    space = _space(model)
    listed = [read_feature_files(collection, labelled=False)]
    inputs = len(space.image.mean)
    codec = VectorCodec(space.of_images(np.zeros((1, inputs), np.float32)).shape[1])
    about = origin(model, collection) | {"images": ""}
    with replacing(index) as partial, writing(partial, codec, about) as write:
        for ids, features in read_each(lambda samples: ready_features(inputs, samples), listed):
            write(ids, space.of_images(features))


def find_images(index: str, query: Query, top_k: int, model: str | None, sheet: str | None) -> None:
    """Print the best hits as CSV. `model` is needed only if it has moved since indexing."""
    embeddings = Embeddings(Location.of(index))
    model = full_name(model, embeddings.about["images"]) if model else embeddings.about["model"]
    if weights_digest(model) != embeddings.about["weights"]:
        raise InputError(
            f"{index}: it was built with other weights than {model}'s. Build it again."
        )
    if sheet and not embeddings.about["images"]:
        raise InputError(f"{index}: it was built from features, so it has no images for --sheet.")
    hits = embeddings.best(_scorer(model, query), top_k)
    hits = [(name, score) for name, score in hits if score or not query.concept]
    _print("id", hits)
    if sheet:
        with replacing(sheet) as partial:
            images = read_samples(embeddings.about["images"], labelled=False)
            sheet_of_hits(images, hits).save(partial, "PNG")


def find_captions(model: str, captions: str, image: str, top_k: int) -> None:
    space = _space(model)
    wanted = _of_image(model, image)
    texts = list(dict.fromkeys(one.text for one in read_captions(locate(captions)) if one.text))
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    parts = (space.of_texts(texts[s : s + _TEXTS_AT_ONCE]) @ wanted for s in starts)
    scores = np.hstack([[], *parts])
    _print("caption", [(texts[i], scores[i]) for i in np.argsort(-scores, kind="stable")[:top_k]])


def _scorer(model: str, query: Query) -> Callable[[np.ndarray], np.ndarray]:
    if query.concept:
        columns = _concept_columns(model, query.concept)
        return lambda signatures: signatures[:, columns].max(1)
    wanted = _of_image(model, query.image) if query.image else _of_text(model, query.text or "")
    return lambda rows: _unit(rows) @ _unit(wanted)


def _concept_columns(model: str, concept: str) -> list[int]:
    bank = signature_of(model)
    known: dict[str, list[int]] = {}
    for column, (name, node) in enumerate(zip(bank.names, bank.nodes, strict=True)):
        for text in {node, name, *name.split(",")}:
            known.setdefault(plain_name(text), []).append(column)
    if plain_name(concept) not in known:
        raise InputError(f"{model}: it has no concept {concept!r}. {suggest(concept, known)}")
    return known[plain_name(concept)]


def _of_image(model: str, image: str) -> np.ndarray:
    samples = read_samples(image, labelled=False)
    if len(samples) > 1:
        raise InputError(f"{image}: it holds {len(samples):,} images. Give one file.")
    ((_, features),) = read_each(image_features(model), [samples])
    return features[0]


def _of_text(model: str, text: str) -> np.ndarray:
    space = _space(model)
    if not abs(space.features([text])).sum():
        raise InputError(f"{text!r}: the model knows none of these words. Try others.")
    return space.of_texts([text])[0]


def _space(model: str) -> Space:
    if not (file := space_file(Location.of(model))).exists():
        raise InputError(f"{model}: it cannot read text. Use a model of `univ-ray namrank`.")
    from univ_ray.multimodal.space import Space

    return Space.load(file)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _print(title: str, hits: Sequence[tuple[str, float]]) -> None:
    rows = ((rank, name, float(score)) for rank, (name, score) in enumerate(hits, start=1))
    sys.stdout.write(to_csv([("rank", title, "score"), *rows]))
