import itertools

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.cross_decomposition import CCA
from sklearn.feature_extraction.text import TfidfVectorizer
from torch.nn import functional

from tests.helpers import write
from tests.pretrained import ENCODER, needs
from univ_ray.errors import InputError
from univ_ray.evaluation.recall import recalls
from univ_ray.models.heads import Branch
from univ_ray.multimodal import losses
from univ_ray.multimodal.alignment import Aligner, new_space
from univ_ray.multimodal.cca import cca
from univ_ray.multimodal.job import METHODS
from univ_ray.multimodal.namecons import nearest_clusters
from univ_ray.multimodal.settings import AlignmentSettings, TextSettings
from univ_ray.multimodal.space import Space
from univ_ray.multimodal.text import TextFeatures, dense
from univ_ray.storage import Location

TEXTS = ["A red dog.", "a blue Dog runs", "the red, red car"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.integers(0, 10**6), st.integers(2, 30), st.integers(1, 4))
def test_recall_against_brute_force_with_ties(seed, count, values):
    rng = np.random.default_rng(seed)
    owners = rng.permutation(np.repeat(np.arange(count), rng.integers(1, 6, count)))
    images, texts = (rng.integers(values, size=(n, 3)).astype(float) for n in (count, len(owners)))

    def places(queries, answers, right):
        for one, query in enumerate(queries):
            listed = sorted((-query @ answer, right(one, n)) for n, answer in enumerate(answers))
            yield [is_right for _, is_right in listed].index(True)

    both = (
        list(places(images, texts, lambda image, text: owners[text] == image)),
        list(places(texts, images, lambda text, image: owners[text] == image)),
    )
    six = [100 * np.mean(np.array(found) < k) for found in both for k in (1, 5, 10)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("univ_ray.evaluation.recall._IMAGES_AT_ONCE", 7)
        assert list(recalls(images, texts, owners).scores.values()) == pytest.approx(
            [np.mean(six), *six]
        )


def unit(*shape):
    return functional.normalize(torch.randn(*shape), dim=-1)


def test_the_pair_losses_against_loops_that_skip_an_images_own_captions():
    torch.manual_seed(0)
    images, texts, hinges, surprises = unit(4, 5), unit(4, 3, 5), [], []
    for i, c in itertools.product(range(4), range(3)):
        own = images[i], texts[i, c]
        wrong_texts = [(images[i], text) for j in range(4) if j != i for text in texts[j]]
        wrong_images = [(images[j], texts[i, c]) for j in range(4) if j != i]
        for weight, wrong in ((1, wrong_texts), (2, wrong_images)):
            hardest = sorted(torch.dist(*pair) for pair in wrong)[:3]
            hinges += [weight * max(0, 0.3 + torch.dist(*own) - other) / 3 for other in hardest]
            logits = torch.stack([a @ b / 0.1 for a, b in (own, *wrong)])
            surprises.append(-weight * logits.log_softmax(0)[0])
    assert torch.isclose(losses.ranking(images, texts, 0.3, 2), sum(hinges) / 12)
    assert torch.isclose(losses.infonce(images, texts, 0.1, 2), sum(surprises) / 12)


def test_the_namecon_loss_is_cross_entropy_against_equal_shares():
    logits, shares = torch.randn(2, 4), torch.tensor([[0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5]])
    found = losses.namecons(logits, torch.tensor([[0, 2], [1, 3]]))
    assert torch.isclose(found, functional.cross_entropy(logits, shares))


@pytest.mark.parametrize(
    ("schedule", "pairs", "namecons"),
    [
        ("parallel", (1, 1, 1, 1), (1, 1, 1, 1)),
        ("sequential", (1, 1, 0, 0), (0, 0, 1, 1)),
        ("sequential-parallel", (1, 1, 1, 1), (0, 0, 1, 1)),
        ("alternating", (1, 0, 1, 0), (0, 1, 0, 1)),
    ],
)
def test_schedules(schedule, pairs, namecons):
    assert [losses.emphasis(schedule, epoch, 4) for epoch in range(4)] == list(
        zip(pairs, namecons, strict=True)
    )


def pairs(count=200):
    """Each image and its two captions show the same three of 20 things."""
    rng = np.random.default_rng(0)
    things = [rng.choice(20, 3, replace=False) for _ in range(count)]
    images = np.eye(20)[things].sum(1) @ rng.normal(size=(20, 24)) + rng.normal(0, 0.2, (count, 24))
    texts = [" ".join([*(f"w{n}" for n in own), filler]) for own in things for filler in "ab"]
    features = TextFeatures.fit(texts, TextSettings(), "")
    return 255 * images.astype(np.float32), texts, features


@pytest.mark.parametrize(
    "options",
    [recipe.options for name, recipe in METHODS.items() if name != "cca"] + [{"shared": False}],
    ids=str,
)
def test_each_method_learns_and_survives_saving(options, tmp_path):
    torch.manual_seed(0)
    own = AlignmentSettings(
        hidden=64, width=32, epochs=10, dropout=0, input_dropout=0, learning_rate=0.01, **options
    )
    images, texts, features = pairs()
    rows, space = features(texts), new_space(own, images, features(texts), features)
    visual = nearest_clusters(images, 30, 1, 0)[:, None].repeat(2, 1)
    clusters = np.concatenate([visual, 30 + nearest_clusters(rows, 30, 1, 0).reshape(-1, 2, 1)], 2)
    whole = images, dense(rows).reshape(200, 2, -1), clusters
    aligner = Aligner(space, own, 60 * own.uses_namecons, 50, torch.device("cpu"))
    list(aligner.train_on([[part[n % 5 : 160 : 5] for part in whole] for n in range(50)]))
    space.save(Location.of(tmp_path / "space"))
    loaded = Space.load(Location.of(tmp_path / "space"))
    assert np.array_equal(loaded.of_texts(texts), space.of_texts(texts))
    found = recalls(
        loaded.of_images(images[160:]), loaded.of_texts(texts[320:]), np.arange(80) // 2
    )
    assert found.scores["mean_recall"] > 60  # Chance is 13.


def test_cca_finds_scikit_learns_directions():
    rng = np.random.default_rng(0)
    images, owners = rng.normal(size=(300, 5)).astype(np.float32) + 3, np.arange(600) % 300
    texts = (images[owners, :4] * [2, 0.7, 0.2, 0] + rng.normal(size=(600, 4))).astype(np.float32)
    space = cca(images, texts, owners, None, 1e-6, 2)
    ours = space.image.raw(torch.tensor(images[owners])), space.text.raw(torch.tensor(texts))
    for one, other in zip(
        ours, CCA(2, tol=1e-12).fit_transform(images[owners], texts), strict=True
    ):
        assert abs(one.mean()) < 1e-3
        assert np.allclose(abs(np.corrcoef(one.detach().T, other.T)[:2, 2:]), np.eye(2), atol=0.01)


def test_a_sparse_branch_equals_a_dense_one_also_on_an_empty_row():
    fast, slow = Branch(6, 8, 4, sparse=True).eval(), Branch(6, 8, 4).eval()
    slow.load_state_dict(fast.state_dict())
    rows = torch.rand(4, 6) * torch.tensor([[1], [0], [1], [0]]) * (torch.arange(6) % 2)
    assert torch.allclose(fast(rows), slow(rows), atol=1e-6)


def test_tfidf_is_scikit_learns():
    expected = TfidfVectorizer(token_pattern=r"\w+").fit(TEXTS[:2]).transform(TEXTS).toarray()
    assert np.allclose(dense(TextFeatures.fit(TEXTS[:2], TextSettings(), "")(TEXTS)), expected)


@pytest.mark.parametrize("start", ["", "3 2\r\n", "\ufeff", "\nRed 9 9\n"])
def test_word_vectors_are_averaged(tmp_path, start):
    file = write(tmp_path / "vectors.txt", f"{start}red 3 0 \r\nDog 0 4\nDOG 9 9\nzebra 1 1\n")
    features = TextFeatures.fit(TEXTS, TextSettings(features="words", vectors=str(file)), "")
    assert np.allclose(features(["A red dog.", "the car"]), [[0.6, 0.8], [0, 0]])


@pytest.mark.parametrize("text", ["red 3,5 0,1\n", "red 1 2\ndog 1 2 3\n", "zebra 1 2\n"])
def test_bad_word_vectors_are_refused(tmp_path, text):
    file = write(tmp_path / "vectors.txt", text)
    with pytest.raises(InputError, match=r"vectors\.txt"):
        TextFeatures.fit(TEXTS, TextSettings(features="words", vectors=str(file)), "")


@needs(ENCODER)
def test_a_sentence_encoder_knows_words_that_the_captions_lack():
    features = TextFeatures.fit(TEXTS, TextSettings(features="sentence"), ENCODER)
    assert (features(TEXTS) @ features(["a crimson automobile"])[0]).argmax() == 2
