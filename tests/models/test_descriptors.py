import itertools

import numpy as np
import pytest
import torch
from skimage.feature import fisher_vector, learn_gmm

from tests.helpers import picture, write
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError
from univ_ray.models.descriptors import local
from univ_ray.models.descriptors.encoding import Descriptor, Vocabulary
from univ_ray.models.descriptors.options import parse_descriptor
from univ_ray.models.representation import open_model

IMAGE = torch.rand(1, 3, 24, 24, generator=torch.Generator().manual_seed(0))


def test_the_fisher_vector_is_scikit_images():
    rng = np.random.default_rng(0)
    mixture = learn_gmm(rng.normal(size=(500, 5)), n_modes=3)
    points, vocabulary = rng.normal(0.3, 1.2, size=(40, 5)), Vocabulary(5, 5, 3)
    vocabulary.means, vocabulary.variances, vocabulary.priors = (
        torch.tensor(part) for part in (mixture.means_, mixture.covariances_, mixture.weights_)
    )
    whole = torch.full((1, 40), 1 / 40, dtype=torch.float64)
    ours = vocabulary.fisher_vector(torch.tensor(points)[None], whole)[0, 0].numpy()
    # Theirs starts with the gradient by the priors, and has that by the deviations negated.
    theirs = fisher_vector(points, mixture)[3:] * np.repeat([1, -1], 15)
    assert ours == pytest.approx(theirs, abs=1e-8)


def test_a_bag_counts_the_nearest_words_in_each_region():
    vocabulary = Vocabulary(1, 1, 3)
    vocabulary.means = torch.tensor([[0.0], [5], [10]])
    points = torch.tensor([[[1.0], [9], [2], [6]]])
    regions = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0]])
    assert vocabulary.bag_of_words(points, regions).tolist() == [[[0.5, 0.25, 0.25], [0.5, 0, 0.5]]]


def test_sift_agrees_with_a_literal_loop():
    grey = np.pad(np.tensordot([0.299, 0.587, 0.114], IMAGE[0].numpy(), 1), 1, "edge")
    top, left, histogram = 4, 8, np.zeros((4, 4, 8))
    for y, x in itertools.product(range(24), repeat=2):
        down, across = grey[y + 2, x + 1] - grey[y, x + 1], grey[y + 1, x + 2] - grey[y + 1, x]
        turn = np.arctan2(down, across) * 4 / np.pi % 8
        for row, column, side in itertools.product(range(4), range(4), range(2)):
            near = [
                1 - abs(p + 0.5 - s - 4 * c - 2) / 4
                for p, s, c in ((y, top, row), (x, left, column))
            ]
            share = turn % 1 if side else 1 - turn % 1
            vote = np.hypot(down, across) * np.prod(np.clip(near, 0, None)) * share
            histogram[row, column, (int(turn) + side) % 8] += vote
    clipped = (histogram.ravel() / np.linalg.norm(histogram)).clip(max=0.2)
    found = local.sift(IMAGE, cell=4, stride=4)[0, 1 * 3 + 2].numpy()
    assert found == pytest.approx(clipped / np.linalg.norm(clipped), abs=1e-5)


def test_colour_statistics_are_each_cells_mean_and_deviation():
    cells = IMAGE[0, :, 4:20, 8:24].reshape(3, 4, 4, 4, 4).permute(1, 3, 0, 2, 4).flatten(3)
    expected = torch.cat([cells.mean(3).flatten(), cells.std(3, correction=0).flatten()])
    assert torch.allclose(local.colour_statistics(IMAGE, 4, 4)[0, 5], expected, atol=1e-5)


@pytest.mark.parametrize("kind", ["fisher", "bow"])
def test_a_descriptor_has_its_stated_width_and_copes_with_a_blank_image(kind, tmp_path):
    for index in range(6):
        write(tmp_path / f"{index}.png", picture(index, side=32))
    name = f"{kind}:words=4:size=32:dimensions=6"
    model = open_model(name, read_samples(str(tmp_path), labelled=False))
    assert isinstance(model.networks[0].backbone, Descriptor)
    features = model(torch.stack([torch.zeros(3, 32, 32), model.preprocess(picture(9))]))
    assert features.shape == (2, parse_descriptor(name).width)
    assert features.norm(dim=1).tolist() == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("name", "cause"),
    [("fisher", "on=FOLDER"), ("fisher:word=3", "'words'"), ("fisher:words=9999", "limit")],
)
def test_bad_names_are_explained(name, cause):
    with pytest.raises(InputError, match=cause):
        open_model(name)
