"""Correcting a zero-shot classifier's bias towards some classes, from unlabelled images.

A name can attract or repel every image. Equalising the classes' shares undoes that if the classes
are about equally common, and is ruinous if they are not. The images tell the two cases apart: a
correction that is right reunites similar images, and one that is wrong splits a class among the
names of rare or absent ones. So it is kept only if neighbours then agree clearly more often.
"""

import numpy as np

MIN_IMAGES_PER_CLASS = 5
MAX_CLASSES = 1000  # The sample grows with them, so memory grows with their square.
_SAMPLE, _SAMPLE_PER_CLASS = 2000, 25  # the larger of these bounds the images that are used
_QUERIES_AT_ONCE = 250
_SINKHORN_STEPS = 60
_STANDARD_ERRORS = 2
_TOLERATED_LOSS = 0.03


def estimate_class_bias(logits: np.ndarray, features: np.ndarray, seed: int = 0) -> np.ndarray:
    """Estimate what to add to each class's logit. It is all zeros unless that is clearly a gain.

    Args:
        logits: Images x classes, on the scale at which the model takes their softmax.
        features: The same images' features, from which their neighbours are found.
        seed: Draws the sample, where there are many images.
    """
    images, classes = logits.shape
    rows = choose_sample(images, classes, seed)
    if not len(rows):
        return np.zeros(classes)
    logits = logits[rows]
    bias = equalize_shares(logits)
    before, after = logits.argmax(1), (logits + bias).argmax(1)

    # For each image, as many neighbours as a class has if the classes are equal.
    neighbours = _find_neighbours(features[rows], len(rows) // classes)
    queries = np.arange(len(neighbours))[:, None]
    gains = (after[neighbours] == after[queries]) * 1.0 - (before[neighbours] == before[queries])
    near = gains[:, : max(MIN_IMAGES_PER_CLASS, gains.shape[1] // 4)].mean(1)
    is_gain = near.mean() > _STANDARD_ERRORS * near.std() / np.sqrt(len(near))
    # Frames of a video are each other's nearest, so only farther neighbours show a split class.
    splits_a_class = gains.mean() < -_TOLERATED_LOSS
    return bias if is_gain and not splits_a_class else np.zeros(classes)


def choose_sample(images: int, classes: int, seed: int = 0) -> np.ndarray:
    """Choose the rows from which the bias is estimated: none, if it cannot be."""
    if images < MIN_IMAGES_PER_CLASS * classes or not 2 <= classes <= MAX_CLASSES:
        return np.zeros(0, int)
    rows = np.random.default_rng(seed).permutation(images)
    return rows[: max(_SAMPLE, _SAMPLE_PER_CLASS * classes)]


def equalize_shares(logits: np.ndarray) -> np.ndarray:
    """Find the bias at which every class has the same mean probability, by Sinkhorn's iteration."""
    centred = logits.astype(np.float64) - logits.max(1, keepdims=True)
    odds = np.exp(centred.clip(min=-200))
    factors = np.ones(logits.shape[1])
    for _ in range(_SINKHORN_STEPS):
        factors = 1 / (odds.T @ (1 / (odds @ factors)))
        factors /= factors.max()
    bias = np.log(factors)
    return bias - bias.mean()


def _find_neighbours(features: np.ndarray, count: int) -> np.ndarray:
    """List the nearest other rows of the first rows, nearest first, by their centred cosine."""
    points = _unit(features.astype(np.float32))
    points = _unit(points - points.mean(0))
    queries = np.arange(min(len(points), _SAMPLE))
    neighbours = []
    for start in queries[::_QUERIES_AT_ONCE]:
        batch = queries[start : start + _QUERIES_AT_ONCE]
        distances = -points[batch] @ points.T
        distances[np.arange(len(batch)), batch] = np.inf
        neighbours.append(np.argsort(distances, axis=1)[:, :count].copy())
    return np.concatenate(neighbours)


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
