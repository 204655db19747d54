"""Recall at 1, 5 and 10 between images and their captions, in both directions."""

import numpy as np

from univ_ray.evaluation.metrics import Grouping, Measured, measure, weighted_mean

DEPTHS = (1, 5, 10)
_IMAGES_AT_ONCE = 256


def ranks(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Count the wrong answers before each image's best caption, and each caption's image.

    A wrong answer that ties comes first, so equal vectors earn nothing.
    """
    starts = range(0, len(images), _IMAGES_AT_ONCE)

    def block(start: int) -> tuple[np.ndarray, np.ndarray]:
        part = images[start : start + _IMAGES_AT_ONCE]
        return part @ texts.T, owners == np.arange(start, start + len(part))[:, None]

    # From the same products as the comparison, since another order of sums would break ties.
    true_scores = np.zeros(len(texts), images.dtype)
    for scores, right in map(block, starts):
        true_scores[right.any(0)] = scores.T[right.T]
    of_images = []
    of_texts = np.zeros(len(texts), int)
    for scores, right in map(block, starts):
        best = np.where(right, scores, -np.inf).max(1, keepdims=True)
        of_images.append(np.sum(~(scores < best) & ~right, axis=1))
        of_texts += np.sum(~(scores < true_scores) & ~right, axis=0)
    return np.concatenate(of_images), of_texts


def recalls(
    images: np.ndarray, texts: np.ndarray, owners: np.ndarray, grouping: Grouping | None = None
) -> Measured:
    """Measure the six recalls and their mean. `owners` is each caption's row in `images`."""
    of_images, of_texts = ranks(images, texts, owners)

    def metrics(counts: np.ndarray) -> dict[str, np.ndarray]:
        six = {f"image_to_text_r@{k}": weighted_mean(of_images < k, counts) for k in DEPTHS}
        for k in DEPTHS:
            six[f"text_to_image_r@{k}"] = weighted_mean(of_texts < k, counts[:, owners])
        return {"mean_recall": np.mean(list(six.values()), axis=0), **six}

    return measure(metrics, len(images), grouping)  # A resample draws images with their captions.
