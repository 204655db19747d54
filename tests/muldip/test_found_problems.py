import numpy as np
import pytest

from tests.pretrained import ENCODER, needs
from univ_ray.errors import InputError
from univ_ray.models.text import embed_texts
from univ_ray.muldip import finer
from univ_ray.muldip.selection import most_diverse, select_classes
from univ_ray.muldip.settings import FtdgSettings
from univ_ray.training import groupings
from univ_ray.training.clustering import by_clustering


def test_random_groups_are_even_and_seeded():
    first = groupings.at_random(20, 6, seed=0)
    assert sorted(np.bincount(first.group_of)) == [3, 3, 3, 3, 4, 4]
    assert first == groupings.at_random(20, 6, seed=0) != groupings.at_random(20, 6, seed=1)


def test_splitting_puts_each_class_in_one_part():
    parts = groupings.by_splitting(list("abcdefg"), 3, seed=0)
    assert sorted(name for part in parts for name in part.groups) == list("abcdefg")
    for part in parts:
        kept = [(n, g) for n, g in zip("abcdefg", part.group_of, strict=True) if g >= 0]
        assert all(part.groups[group] == name for name, group in kept)


def test_finer_classes_find_the_modes_inside_each_class():
    rng = np.random.default_rng(0)
    labels, modes = rng.integers(3, size=300), rng.integers(2, size=300)
    features = np.stack([20.0 * labels, 5.0 * modes], 1) + rng.normal(0, 0.3, (300, 2))
    batches = list(zip(np.split(features, 6), np.split(labels, 6), strict=True))
    found = finer.subclasses(finer.subclass_centres(lambda: batches, 3, 2), features, labels)
    assert np.array_equal(found // 2, labels)
    assert len(set(found)) == len(set(zip(found, modes, strict=True))) == 6


def test_ftdg_drops_small_and_incoherent_classes():
    rng = np.random.default_rng(0)
    examples = [4 * centre + rng.normal(size=(30, 6)) for centre in np.eye(6)]
    examples[4] = rng.permutation(np.concatenate(examples))[:30]
    sizes = np.array([90, 90, 30, 90, 90, 90])
    assert sorted(select_classes(examples, sizes, FtdgSettings(classes=9), 0)) == [0, 1, 3, 5]
    with pytest.raises(InputError, match="0 are large enough"):
        select_classes(examples, sizes, FtdgSettings(min_images=100), 0)


def test_the_next_class_is_the_farthest_on_average():
    points = np.array([[0, 0], [1, 0], [10, 0], [5, 1], [5, 6]], float)
    assert most_diverse(points, 3, first=0) == [0, 2, 4]


@needs(ENCODER)
def test_names_that_mean_alike_are_grouped():
    names = ["dog", "truck", "puppy", "apple", "car", "pear"]
    found = by_clustering(embed_texts(names, ENCODER), 3, seed=0)
    assert found.group_of == [0, 1, 0, 2, 1, 2]
