"""Classifiers from class names, by the text tower of a CLIP- or SigLIP-style model."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from univ_ray.data.class_names import PROMPTS, NamedClass
from univ_ray.errors import InputError
from univ_ray.models.checkpoints import CONFIG, Checkpoint, explain_failure, is_model_folder
from univ_ray.models.descriptors.options import parse_descriptor
from univ_ray.models.libraries import find_checkpoint
from univ_ray.models.names import is_saved_model, members
from univ_ray.models.spec import NetworkSpec, split_size
from univ_ray.models.text_cache import TextCache
from univ_ray.storage import digest
from univ_ray.terminal import Progress, say

DEFAULT_MODEL = "google/siglip2-base-patch16-224"
_TEXTS_AT_ONCE = 64
_MANY_TEXTS = 500


@dataclass(frozen=True)
class ZeroShotHead:
    """A linear classifier on our features of a model, which needs no text tower.

    The library's logit for features f and a text's unit vector t is `scale * t . Pf / |Pf| + bias`,
    where P is the visual projection, if the model has one. `weights` holds `scale * t P`, so the
    best class is that of the largest `weights @ f`. Probabilities also need the division by
    `|Pf|`, which differs from image to image; for CLIP, `|f|` does not stand in for it.
    """

    weights: np.ndarray  # classes x features
    bias: float  # SigLIP's, the same for every class
    projection: np.ndarray | None  # P: the shared space x features

    def measure(self, features: np.ndarray) -> np.ndarray:
        """Compute the length of each row's projection, as a column."""
        projected = features if self.projection is None else features @ self.projection.T
        return np.linalg.norm(projected, axis=1, keepdims=True).clip(min=1e-12)

    def normalize(self, features: np.ndarray) -> np.ndarray:
        """Scale each row so that its projection has unit length. Any earlier scaling cancels."""
        features = np.asarray(features, np.float32)
        return features / self.measure(features)

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Compute the library's `logits_per_image`: images x classes."""
        return self.normalize(features) @ self.weights.T + self.bias


class TextTower:
    """The text half of a model whose image half `pretrained.fetch` loads under the same name.

    Embeddings are kept in the user's cache, by the model's commit or content. The network, and
    torch, are loaded only for a text that is not there.

    Attributes:
        scale, bias: From a cosine to the library's logit.
        projection: From our image features to the space that the towers share, if they differ.
    """

    def __init__(
        self, name: str = DEFAULT_MODEL, device: str = "cpu", precision: str = "auto"
    ) -> None:
        checkpoint = _find_dual_encoder(name)
        if checkpoint is None and is_saved_model(members(name)[0]):
            raise InputError(
                f"{name}: a saved model keeps no text tower. Give it classes with `univ-ray "
                f"add-classes`, or choose a pretrained model, such as {DEFAULT_MODEL}."
            )
        if checkpoint is None:
            raise InputError(
                f"{name}: it has no text tower that transformers can load, so it cannot classify "
                f"by names. Choose a CLIP- or SigLIP-style model, such as {DEFAULT_MODEL}."
            )
        self.name, self.device, self.precision = name, device, precision
        self._checkpoint = checkpoint
        identity = checkpoint.identity()
        self._embeddings = TextCache([identity, precision])
        cache = TextCache([identity, "constants"])
        if not (constants := cache.read(["scale", "bias", "projection"])):
            cache.write(constants := _read_constants(self._model, name))
        self.scale, self.bias = float(constants["scale"]), float(constants["bias"])
        self.projection = constants.get("projection")

    def embed(
        self, texts: Sequence[str], on_progress: Callable[[float], None] | None = None
    ) -> np.ndarray:
        """Embed texts in the space that the towers share, at unit length.

        `on_progress` is told the share that is done, of the texts that were not in the cache.
        """
        vectors = self._embeddings.read(dict.fromkeys(texts))
        if new := sorted(set(texts) - vectors.keys(), key=lambda text: (len(text), text)):
            vectors |= self._compute(new, on_progress)  # by length, for less padding
        return np.stack([vectors[text] for text in texts])

    def embed_classes(
        self,
        classes: Sequence[NamedClass],
        prompts: Sequence[str] = PROMPTS,
        on_progress: Callable[[float], None] | None = None,
    ) -> np.ndarray:
        """Average each class's texts, at the length that gives logits with a unit image vector."""
        weighted = [named.texts(prompts) for named in classes]
        embedded = self.embed([text for texts in weighted for text in texts], on_progress)
        embedded *= np.array([weight for texts in weighted for weight in texts.values()])[:, None]
        starts = np.cumsum([0, *map(len, weighted[:-1])])
        vectors = np.add.reduceat(embedded, starts)
        vectors *= self.scale / np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors

    def build_head(
        self,
        classes: Sequence[NamedClass],
        prompts: Sequence[str] = PROMPTS,
        on_progress: Callable[[float], None] | None = None,
    ) -> ZeroShotHead:
        """Embed the classes, and carry the result into the space of our image features."""
        vectors = self.embed_classes(classes, prompts, on_progress)
        weights = vectors if self.projection is None else vectors @ self.projection
        return ZeroShotHead(weights, self.bias, self.projection)

    def release(self) -> None:
        """Free the network's memory. It is loaded again if a new text needs it."""
        vars(self).pop("_model", None)
        vars(self).pop("_tokenizer", None)

    @cached_property
    def _model(self) -> Any:
        import torch

        from univ_ray.models.huggingface import load_model

        with explain_failure(self.name):
            # The files are memory-mapped, so the image tower and unused tokens are never read.
            model, missing = load_model(self._checkpoint, dtype=torch.float32)
        if lacking := sorted(key for key in missing if not key.startswith("vision_model.")):
            raise InputError(
                f"{self.name}: its checkpoint lacks {lacking[0]}, so its text tower would be "
                "random. Save the whole model, with both towers."
            )
        model.vision_model = None
        return model.to(self.device)

    @cached_property
    def _tokenizer(self) -> Any:
        from univ_ray.models.text import load_tokenizer

        with explain_failure(self.name):
            return load_tokenizer(self._checkpoint)

    def _compute(
        self, texts: list[str], on_progress: Callable[[float], None] | None
    ) -> dict[str, np.ndarray]:
        """Run the network. Each batch is cached at once, so an interruption loses little."""
        import torch

        from univ_ray.models.devices import autocast

        model = self._model
        if len(texts) > _MANY_TEXTS:
            say(f"Embedding {len(texts):,} texts, once; they are then cached.", stderr=True)
        vectors: dict[str, np.ndarray] = {}
        # One context for all batches, since it keeps the weights that it has cast.
        with torch.no_grad(), autocast(torch.device(self.device), self.precision):
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                batch = texts[start : start + _TEXTS_AT_ONCE]
                output = model.get_text_features(**self._tokenize(batch).to(self.device))
                embedded = torch.nn.functional.normalize(output.pooler_output.float()).cpu()
                self._embeddings.write(new := dict(zip(batch, embedded.numpy(), strict=True)))
                vectors |= new
                if on_progress:
                    on_progress(len(vectors) / len(texts))
        return vectors

    def _tokenize(self, texts: list[str]) -> Any:
        config = self._model.config
        length = min(config.text_config.max_position_embeddings, self._tokenizer.model_max_length)
        options = {"padding": "longest", "truncation": True, "max_length": length}
        if "siglip" in config.model_type:
            # It learnt from lower case, and pools the last position of its unmasked padding.
            texts = [text.lower() for text in texts]
            options |= {"padding": "max_length", "return_attention_mask": False}
        return self._tokenizer(texts, padding_side="right", return_tensors="pt", **options)


@contextlib.contextmanager
def show_progress(task: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that shows the share that is done, for a command that runs no stages."""
    with Progress() as progress:
        yield lambda share: progress.show(share, [(task, share)])


def has_text_tower(name: str) -> bool:
    """Say whether a model's name stands for a CLIP- or SigLIP-style model, without its weights."""
    return _find_dual_encoder(name) is not None


def find_text_tower(spec: NetworkSpec) -> str | None:
    """Name the text tower of the model that a network started from, at the same commit.

    Its class vectors apply to the network's pooled output: the features, or the first part of a
    read-out. There is none for a network whose neck or projection has replaced that output,
    nor for a model without its tokenizer.
    """
    library, _, name = spec.backbone.partition("/")
    if library != "transformers" or spec.neck or spec.growth or spec.projection:
        return None
    if "vision" not in (spec.config or {}).get("model_type", ""):  # Ask the Hub about no others.
        return None
    if spec.commit:
        name = f"{name}@{spec.commit}"
    elif not is_model_folder(name):  # A user's folder, which has moved.
        return None
    checkpoint = _find_dual_encoder(name)
    if checkpoint and checkpoint.is_adapter and not checkpoint.has_vocabulary:
        checkpoint = checkpoint.base()
    return name if checkpoint and checkpoint.has_vocabulary else None


def _find_dual_encoder(name: str) -> Checkpoint | None:
    name, *others = members(name)
    if others or parse_descriptor(name) or is_saved_model(name):
        return None
    with explain_failure(name):
        checkpoint = find_checkpoint(split_size(name)[0])
        if checkpoint is None or checkpoint.is_timm:
            return None
        config = (checkpoint.base() if checkpoint.is_adapter else checkpoint).read_json(CONFIG)
        if not {"text_config", "vision_config"} <= config.keys():
            return None
        # The answer is cached, since importing transformers would slow a rerun by seconds.
        cache, key = TextCache("dual encoders"), digest(config)
        if not (answers := cache.read([key])):
            cache.write(answers := {key: np.array(_is_contrastive(checkpoint))})
    return checkpoint if answers[key] else None


def _is_contrastive(checkpoint: Checkpoint) -> bool:
    """Say whether the model compares its towers' outputs, as a captioning model does not."""
    import torch

    from univ_ray.models.backbones import import_transformers
    from univ_ray.models.huggingface import read_config

    config = read_config(checkpoint)
    with torch.device("meta"):
        model = import_transformers().AutoModel.from_config(config, trust_remote_code=False)
    has_scale = hasattr(model, "logit_scale") or hasattr(model, "temperature")
    return has_scale and hasattr(model, "get_text_features")


def _read_constants(model: Any, name: str) -> dict[str, np.ndarray]:
    """Read the logits' scale and bias, and the visual projection if there is one."""
    from torch import nn

    bias = model.logit_bias.item() if hasattr(model, "logit_bias") else 0.0
    constants = {"scale": np.array(_read_scale(model)), "bias": np.array(bias)}
    layer = getattr(model, "visual_projection", None)
    if layer is None:
        return constants
    if not isinstance(layer, nn.Linear) or layer.bias is not None:
        raise InputError(
            f"{name}: its visual projection is not a plain matrix, so class names give no linear "
            f"classifier of its features. Choose another model, such as {DEFAULT_MODEL}."
        )
    return constants | {"projection": layer.weight.detach().cpu().numpy().copy()}


def _read_scale(model: Any) -> float:
    if hasattr(model, "logit_scale"):
        limit = getattr(model, "max_log_logit_scale", math.inf)  # AIMv2's
        return math.exp(min(model.logit_scale.item(), limit))
    return 1 / model.temperature.item()
