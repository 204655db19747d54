"""Searching a collection by an example image, a concept's name or a sentence."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from univ_ray.data.captions import read_captions
from univ_ray.data.class_names import PROMPTS, NamedClass, name_classes
from univ_ray.data.embeddings import Embeddings, tabulate_features, writing
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.data.layouts.parquet import holds_images
from univ_ray.data.named import locate
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.shards import VectorCodec
from univ_ray.data.survey import sheet_of_hits
from univ_ray.data.tables import plain_name, to_csv
from univ_ray.errors import InputError, suggest
from univ_ray.jobs.embed import full_name, origin, weights_digest, write_features
from univ_ray.jobs.local_features import image_features, read_each, ready_features
from univ_ray.jobs.outputs import Inputs, OutputFile
from univ_ray.jobs.settings import RunSettings
from univ_ray.models.names import members, resolve
from univ_ray.models.spec import ModelSpec, Reading, signature_of, space_file
from univ_ray.models.text_space import find_text_features
from univ_ray.models.text_tower import DEFAULT_MODEL, TextTower
from univ_ray.storage import Location
from univ_ray.terminal import say

if TYPE_CHECKING:
    from univ_ray.multimodal.space import Space

_TEXTS_AT_ONCE = 4096


class Query(NamedTuple):
    """What to search by. One of the three is set."""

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
    **query_flags: str | None,
) -> None:
    """Build an index, query one, or find an image's captions, as the flags say."""
    query = Query(**query_flags)
    if captions and model and query.image and not (index or sheet):
        find_captions(model, captions, query.image, top_k, settings.pixel_scale)
        return
    if captions or sum(map(bool, (collection, index, any(query)))) < 2:
        raise InputError(
            "Give --text, --concept or --image, with --collection or --index to search in; "
            "--collection and --index to build an index; or --model, --captions and --image."
        )
    if not index:
        with tempfile.TemporaryDirectory() as folder:
            index = f"{folder}/index.parquet"
            search(model, collection, index, None, sheet, top_k, settings, **query_flags)
        say("Add --index FILE.parquet to keep the features for further searches.", stderr=True)
        return
    if collection:
        model = model or DEFAULT_MODEL
        inputs = Inputs([collection], [model, query.image])
        output = OutputFile(index, inputs, "--index")
        if sheet:  # Refused now, and not after the index is built.
            if Location.of(sheet) == output.file:
                raise InputError(f"{sheet}: it is given as --index too. Choose another --sheet.")
            OutputFile(sheet, inputs, "--sheet")
        if (query.text or query.concept) and not space_file(Location.of(model)).exists():
            _build_word_scorer(model, query)  # It refuses a model that cannot read.
        build_index(model, collection, output, settings)
    if any(query):
        find_images(index, query, top_k, model, sheet, settings.pixel_scale)


def build_index(model: str, collection: str, index: OutputFile, settings: RunSettings) -> None:
    """Index a collection of images or, for a NAMRank model, a Parquet file of features."""
    where = locate(collection)
    is_ready = where.name.lower().endswith(".parquet") and not holds_images(where)
    has_space = members(model) == [model] and space_file(Location.of(model)).exists()
    if not has_space or (not is_ready and ModelSpec.read(Location.of(model)).networks):
        write_features(model, collection, index, settings, as_index=True)
        return
    space = _load_space(model)
    listed = [read_feature_files(collection, labelled=False)]
    inputs = len(space.image.mean)
    codec = VectorCodec(space.of_images(np.zeros((1, inputs), np.float32)).shape[1])
    about = origin(model, collection) | {"images": ""}
    with index.writing() as partial, writing(partial, codec, about) as write:
        for ids, features in read_each(lambda samples: ready_features(inputs, samples), listed):
            write(tabulate_features(codec, ids, space.of_images(features)))


def find_images(
    index: str,
    query: Query,
    top_k: int,
    model: str | None,
    sheet: str | None,
    scale: PixelScale | None,
) -> None:
    """Print the best hits as CSV.

    `model` is needed only if it has moved since indexing, and `scale` if the index records none.
    """
    embeddings = Embeddings(Location.of(index))
    scale = embeddings.pixel_scale or scale
    model, collection = model or embeddings.about["model"], embeddings.about["images"]
    if weights_digest(model, collection, embeddings.format) != embeddings.about["weights"]:
        raise InputError(
            f"{index}: it was built with other weights than {model}'s. Build it again."
        )
    model = full_name(model, collection)
    if sheet and not collection:
        raise InputError(f"{index}: it was built from features, so it has no images for --sheet.")
    inputs = Inputs([collection], [index, model, query.image])
    output = OutputFile(sheet, inputs, "--sheet") if sheet else None
    hits = embeddings.best(_build_scorer(model, query, scale), top_k)
    hits = [(name, score) for name, score in hits if score or not query.concept]
    _print("id", hits)
    if output:
        with output.writing() as partial:
            images = read_samples(collection, labelled=False)
            sheet_of_hits(images, hits, scale).save(partial, "PNG")


def find_captions(
    model: str, captions: str, image: str, top_k: int, scale: PixelScale | None
) -> None:
    """Print the captions that suit an image best, as CSV."""
    space = _load_space(model)
    wanted = _embed_image(model, image, scale)
    texts = list(dict.fromkeys(row.text for row in read_captions(locate(captions)) if row.text))
    starts = range(0, len(texts), _TEXTS_AT_ONCE)
    parts = (space.of_texts(texts[s : s + _TEXTS_AT_ONCE]) @ wanted for s in starts)
    scores = np.hstack([[], *parts])
    _print("caption", [(texts[i], scores[i]) for i in np.argsort(-scores, kind="stable")[:top_k]])


def _build_scorer(
    model: str, query: Query, scale: PixelScale | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Build the function that rates an index's rows."""
    if query.image:
        wanted = _embed_image(model, query.image, scale)
    elif query.text and space_file(Location.of(model)).exists():
        wanted = _embed_text(model, query.text)
    else:
        return _build_word_scorer(model, query)
    return lambda rows: _normalize(rows) @ _normalize(wanted)


def _build_word_scorer(model: str, query: Query) -> Callable[[np.ndarray], np.ndarray]:
    """Rate rows by a concept's score in a signature, or by their cosine with embedded words."""
    networks = [network.spec() for network in resolve(model)[0]]
    if query.concept and networks[0].backbone == "signature":
        indices = _concept_columns(model, query.concept)
        return lambda signatures: signatures[:, indices].max(1)
    columns = find_text_features(networks)
    if not columns:
        job = "semantic" if query.concept else "namrank"
        raise InputError(
            f"{model}: it cannot read text. Use a CLIP- or SigLIP-style model, such as "
            f"{DEFAULT_MODEL}, or a model of `univ-ray {job}`."
        )
    if query.text:
        head = columns.build_head([NamedClass(query.text, query.text)], ["{}"])
    else:
        head = columns.build_head(name_classes([query.concept or ""]), PROMPTS)
    (vector,) = head.weights / TextTower(columns.tower).scale
    return lambda rows: head.normalize(columns.select(rows, head)) @ vector


def _concept_columns(model: str, concept: str) -> list[int]:
    bank = signature_of(model)
    known: dict[str, list[int]] = {}
    for column, (name, node) in enumerate(zip(bank.names, bank.nodes, strict=True)):
        for text in {node, name, *name.split(",")}:
            known.setdefault(plain_name(text), []).append(column)
    if plain_name(concept) not in known:
        raise InputError(f"{model}: it has no concept {concept!r}. {suggest(concept, known)}")
    return known[plain_name(concept)]


def _embed_image(model: str, image: str, scale: PixelScale | None) -> np.ndarray:
    samples = read_samples(image, labelled=False)
    if len(samples) > 1:
        raise InputError(f"{image}: it holds {len(samples):,} images. Give one file.")
    ((_, features),) = read_each(image_features(model, Reading(pixel_scale=scale)), [samples])
    return features[0]


def _embed_text(model: str, text: str) -> np.ndarray:
    space = _load_space(model)
    if not abs(space.features([text])).sum():
        raise InputError(f"{text!r}: the model knows none of these words. Try others.")
    return space.of_texts([text])[0]


def _load_space(model: str) -> Space:
    if not (file := space_file(Location.of(model))).exists():
        raise InputError(f"{model}: it cannot read text. Use a model of `univ-ray namrank`.")
    from univ_ray.multimodal.space import Space

    return Space.load(file)


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(min=1e-12)


def _print(title: str, hits: Sequence[tuple[str, float]]) -> None:
    rows = ((rank, name, float(score)) for rank, (name, score) in enumerate(hits, start=1))
    sys.stdout.write(to_csv([("rank", title, "score"), *rows]))
