"""Captions as vectors: tf-idf, the mean of word vectors, or a sentence encoder's."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.preprocessing import normalize

from univ_ray.errors import InputError
from univ_ray.models.text import embed_texts
from univ_ray.multimodal.settings import TextSettings
from univ_ray.storage import Location

Rows: TypeAlias = np.ndarray | sparse.csr_matrix
_WORD = r"(?u)\b\w+\b"


@dataclass(frozen=True)
class TextFeatures:
    """A text encoder: each word's idf or vector in `table` or, with no words, `encoder`."""

    words: list[str]
    table: np.ndarray
    encoder: str = ""

    @classmethod
    def fit(cls, texts: Sequence[str], settings: TextSettings, encoder: str) -> TextFeatures:
        if settings.features == "sentence":
            return cls([], np.empty(0, np.float32), encoder)
        most = None if settings.features == "words" else settings.vocabulary
        try:
            tfidf = TfidfVectorizer(token_pattern=_WORD, max_features=most).fit(texts)
        except ValueError:
            raise InputError("The training captions hold no words. Check their column.") from None
        words = tfidf.get_feature_names_out().tolist()
        if settings.features == "tfidf":
            return cls(words, tfidf.idf_.astype(np.float32))
        vectors = read_word_vectors(Location.of(settings.vectors or ""), set(words))
        return cls(list(vectors), np.stack(list(vectors.values())))

    def __call__(self, texts: Sequence[str]) -> Rows:
        """Encode texts at unit length; all zeros for a text with no known word."""
        if not self.words:
            return embed_texts(texts, self.encoder)
        counter = CountVectorizer(token_pattern=_WORD, vocabulary=self.words, dtype=np.float32)
        table = self.table if self.table.ndim == 2 else sparse.diags(self.table)
        return normalize(counter.transform(texts) @ table)


def dense(rows: Rows) -> np.ndarray:
    return rows if isinstance(rows, np.ndarray) else rows.toarray()


def read_word_vectors(file: Location, wanted: set[str]) -> dict[str, np.ndarray]:
    """Stream GloVe's, word2vec's or fastText's text: a word and its numbers on each line."""
    vectors: dict[str, np.ndarray] = {}
    lines = io.TextIOWrapper(file.required().open(), "utf-8-sig", errors="replace")
    for number, line in enumerate(lines, start=1):
        word, *rest = line.split(maxsplit=1) or [""]
        key = word.lower()
        # The lower-case spelling wins. A first line of two numbers gives the table's size.
        if key not in wanted or (key in vectors and word != key) or len(line.split()) < 3:
            continue
        try:
            vectors[key] = np.array(rest[0].split(), np.float32)
        except ValueError:
            if not line.split()[-1].lstrip("-")[:1].isdigit() or not vectors:
                raise InputError(f"{file}, line {number}: expected a word and numbers.") from None
            continue  # GloVe has a few entries of several words.
        if len(vectors[key]) != len(next(iter(vectors.values()))):
            raise InputError(
                f"{file}, line {number}: this vector has another length than the first."
            )
    if not vectors:
        raise InputError(f"{file}: it has none of the captions' words. Give vectors as text.")
    return vectors
