"""Sentence embeddings, from any Hugging Face text encoder."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from univ_ray.errors import InputError
from univ_ray.models.backbones import import_transformers
from univ_ray.models.checkpoints import Checkpoint, explain_failure
from univ_ray.models.huggingface import load_model

_TEXTS_AT_ONCE = 64
_MAX_TOKENS = 256


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """Load the model's tokenizer; for an adapter that has none, its base model's."""
    sources = [checkpoint, checkpoint.base()] if checkpoint.is_adapter else [checkpoint]
    for source in sources:
        if source.has_vocabulary:
            return import_transformers().AutoTokenizer.from_pretrained(
                source.fetch_settings(tokenizer=True), trust_remote_code=False
            )
    raise InputError(
        f"{checkpoint.name}: it has no tokenizer, so it cannot read text. Save the tokenizer into "
        "its folder with `tokenizer.save_pretrained`, or choose a text model."
    )


@torch.no_grad()
def embed_texts(texts: Sequence[str], encoder: str) -> np.ndarray:
    """Embed each text as the mean of its token vectors, at unit length."""
    checkpoint = Checkpoint.find(encoder)
    with explain_failure(encoder):
        model, missing = load_model(checkpoint)
        tokenizer = load_tokenizer(checkpoint)
    if lacking := sorted(key for key in missing if not key.startswith("pooler.")):
        raise InputError(
            f"{encoder}: its checkpoint lacks {lacking[0]}, which would be random. Choose another."
        )
    vectors = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        batch = list(texts[start : start + _TEXTS_AT_ONCE])
        tokens = tokenizer(
            batch, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        )
        hidden = model(**tokens).last_hidden_state
        vectors.append((hidden * tokens.attention_mask[:, :, None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors).float()).numpy()
