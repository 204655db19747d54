"""Recognising classes from what is known about them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from univ_ray.zeroshot.embedding import LabelEmbedding

__all__ = ["LabelEmbedding"]


def __getattr__(name: str) -> Any:
    """Import the estimator on demand: reading side information must not wait for torch."""
    if name not in __all__:
        raise AttributeError(name)
    from univ_ray.zeroshot.embedding import LabelEmbedding

    return LabelEmbedding
