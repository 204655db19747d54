import numpy as np
import pytest
import torch
from sklearn.metrics import mutual_info_score

from univ_ray.muldip import filters


def maps(seed, count=4):
    return torch.rand(12, count, 3, 3, generator=torch.Generator().manual_seed(seed))


def match(ours, theirs):
    (found,) = filters.matches(*([[part] for part in side.split(5)] for side in (ours, theirs)))
    return found


def test_correlations_are_numpys_over_all_images_and_positions():
    ours, theirs = maps(0), maps(1, count=2)
    rows = [side.transpose(0, 1).flatten(1) for side in (ours, theirs)]
    assert match(ours, theirs).correlation == pytest.approx(np.corrcoef(*rows)[:4, 4:], abs=1e-6)


def test_a_filter_is_unique_below_one_half_and_a_dead_one_does_not_count():
    ours, theirs = maps(0), maps(1)
    theirs[:, 2], theirs[:, 0], ours[:, 3] = 3 * ours[:, 0] + 1, ours[:, 1], 0.3
    assert match(ours, theirs).unique_share == pytest.approx(3 / 7)


def test_patches_show_where_a_filter_fired_most():
    images, responses = np.zeros((3, 32, 32, 3), np.uint8), torch.zeros(3, 1, 16, 16)
    images[1, 4:6, 20:22], responses[1, 0, 2, 10], responses[0, 0, 9, 9] = 255, 2, 1
    first, second = filters.peaks([[responses]])[0].patches(images, 0, 2)
    assert (first[2:4, 2:4].min(), first.sum(), second.sum()) == (255, 12 * 255, 0)


def test_discriminability_is_scikit_learns_mutual_information():
    labels = np.arange(80) % 4
    features = np.random.default_rng(0).normal(size=(80, 3)) + 2 * np.eye(4, 3)[labels]
    quartiles = features.argsort(0).argsort(0) // 20
    expected = [np.mean([mutual_info_score(f, labels == c) for f in quartiles.T]) for c in range(4)]
    assert filters.discriminability(features, labels) * np.log(2) == pytest.approx(expected)
