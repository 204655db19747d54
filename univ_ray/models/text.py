"""Sentence embeddings, from any Hugging Face text encoder."""

from collections.abc import Sequence

import numpy as np
import torch

from univ_ray.errors import InputError
from univ_ray.models.backbones import import_transformers

_TEXTS_AT_ONCE = 64
_MAX_TOKENS = 256


@torch.inference_mode()
def embed_texts(texts: Sequence[str], encoder: str) -> np.ndarray:
    """Embed each text as the mean of its token vectors, at unit length."""
    transformers = import_transformers()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(encoder, trust_remote_code=False)
        model = transformers.AutoModel.from_pretrained(
            encoder, use_safetensors=True, trust_remote_code=False
        )
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"{encoder}: cannot be loaded ({cause}). Check the name and the network."
        ) from None
    vectors = []
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = list(texts[start : start + _TEXTS_AT_ONCE])
        tokens = tokenizer(
            some, padding=True, truncation=True, max_length=_MAX_TOKENS, return_tensors="pt"
        )
        hidden = model(**tokens).last_hidden_state
        vectors.append((hidden * tokens.attention_mask[:, :, None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(vectors).float()).numpy()
