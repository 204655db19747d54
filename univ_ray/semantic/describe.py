"""An image's concepts, in words."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import get_args

import numpy as np

from univ_ray.data.contents import choose_pixel_scale
from univ_ray.data.layouts import read_samples
from univ_ray.data.pixel_scale import PixelScale
from univ_ray.data.samples import Samples
from univ_ray.data.settings import PixelSettings
from univ_ray.errors import InputError
from univ_ray.evaluation.from_names import ClassifierFromNames
from univ_ray.jobs.local_features import extract_features, image_features, read_each
from univ_ray.models.names import is_saved_model
from univ_ray.models.spec import Reading, signature_of
from univ_ray.models.text_tower import DEFAULT_MODEL
from univ_ray.semantic.names import Vocabulary
from univ_ray.semantic.settings import Level
from univ_ray.terminal import say

_NO_LEVEL = "concept"


def describe(
    model: str | None,
    paths: Sequence[str],
    top_k: int,
    concepts: str | None,
    settings: PixelSettings,
) -> None:
    """Print the `top_k` strongest concepts of each level.

    They are those of a saved semantic model; or, with a model that has a text tower, `concepts`.
    """
    model = model or DEFAULT_MODEL
    listed = [read_samples(path, labelled=False) for path in paths]
    batches: Iterator[tuple[list[str], np.ndarray]]
    if is_saved_model(model):
        if concepts:
            raise InputError(f"{model}: it has concepts of its own. Leave out --concepts.")
        bank = signature_of(model)
        names, levels = bank.names, bank.levels
        scale = _choose_scale(listed, settings) if settings.pixel_scale else None  # None: its own
        signatures = read_each(image_features(model, Reading(pixel_scale=scale)), listed)
        batches = ((ids, values ** (1 / bank.power)) for ids, values in signatures)
    else:
        vocabulary = Vocabulary.read(concepts)
        names, levels = vocabulary.names, [_NO_LEVEL] * len(vocabulary.classes)
        batches = _score_by_names(model, vocabulary, listed, _choose_scale(listed, settings))
    columns = {
        level: np.flatnonzero(np.array(levels) == level) for level in (*get_args(Level), _NO_LEVEL)
    }
    for ids, batch in batches:
        for image, scores in zip(ids, batch, strict=True):
            say(image, "bold")
            for level, of_level in columns.items():
                best = of_level[np.argsort(-scores[of_level], kind="stable")[:top_k]]
                words = [f"{names[i].partition(',')[0]} {scores[i]:.2g}" for i in best if scores[i]]
                if words:
                    say(f"  {level:<14} {', '.join(words)}")


def _choose_scale(listed: Sequence[Samples], settings: PixelSettings) -> PixelScale | None:
    scales = (choose_pixel_scale(samples, settings.pixel_scale) for samples in listed)
    return next(filter(None, scales), None)


def _score_by_names(
    model: str, vocabulary: Vocabulary, listed: Sequence[Samples], pixel_scale: PixelScale | None
) -> Iterator[tuple[list[str], np.ndarray]]:
    classifier = ClassifierFromNames(
        model, vocabulary.classes, None, pixel_scale, vocabulary.prompts
    )
    say("The scores are the model's own softmax over the names, not calibrated.", stderr=True)
    for ids, features in read_each(partial(extract_features, classifier.extractor), listed):
        yield ids, classifier.probe.probabilities(features)
