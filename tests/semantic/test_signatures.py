import math

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn.linear_model import LogisticRegression

from univ_ray.data.hierarchy import Hierarchy
from univ_ray.data.shards import SparseCodec
from univ_ray.models.heads import regions
from univ_ray.models.signatures import Signature, cbs, top_k
from univ_ray.models.spec import SignatureSpec, largest_alpha
from univ_ray.semantic.concepts import concepts_of, levels_of
from univ_ray.semantic.detectors import examples, fit_detectors
from univ_ray.semantic.settings import DetectorSettings
from univ_ray.storage import Location

EDGES = (
    "thing animal, thing tool, animal canine, canine dog, dog pug, dog collie, animal cat, "
    "cat tabby, tool hammer"
)
TREE = Hierarchy(nx.DiGraph(map(str.split, EDGES.split(","))), {}, Location.of("tree"))
LEAVES = ["collie", "hammer", "pug", "tabby"]


def signature(size, **options):
    """Its features are its logits."""
    names = [str(number) for number in range(size)]
    spec = SignatureSpec(**{"names": names, "nodes": names, "levels": names, **options})
    made = Signature(spec, size).requires_grad_(False)
    made.bank.load_state_dict({"weight": torch.eye(size), "bias": torch.zeros(size)})
    return made


def test_top_k():
    scores = torch.tensor([[0.25, 0.75, 0.5], [0, 0, 0], [0.5, 0.5, 0.5]])
    assert top_k(scores, 2)[:2].tolist() == [[0, 0.75, 0.5], [0, 0, 0]]
    assert top_k(scores, 2)[2].count_nonzero() == 2
    assert torch.equal(top_k(scores, 9), scores)


@pytest.mark.parametrize(("alpha", "kept"), [(0.1, 4), (0.12, 2), (0.21, 2), (0.22, 1), (9, 1)])
def test_cbs_by_hand(alpha, kept):
    """Shares of 1/2, 1/4, 1/8 and 1/8 hold 1.75 bits: the threshold is alpha * 0.8 * 4 / 1.75."""
    scores = torch.tensor([[0.8, 0.4, 0.2, 0.2]])
    assert cbs(scores, alpha)[0].tolist() == [*scores[0, :kept].tolist(), *[0] * (4 - kept)]


def test_cbs_of_zero_flat_and_sure_scores():
    scores = torch.tensor([[0.0] * 4, [0.3] * 4, [0, 0.9, 0, 0]])
    assert largest_alpha(4) == 0.5
    assert torch.equal(cbs(scores, 0.4), scores)


def test_cbs_keeps_more_concepts_where_the_entropy_is_higher():
    peaked, spread = [0.9, 0.3, *[0.001] * 6], [0.9, 0.3, *[0.2] * 6]
    assert cbs(torch.tensor([peaked, spread]), 0.1).count_nonzero(1).tolist() == [1, 2]


@pytest.mark.parametrize(("pooling", "expected"), [("max", [0.8, 0.6, 0]), ("sum", [1.5, 0.6, 0])])
def test_clsf_sparsifies_each_region_and_then_pools(pooling, expected):
    scores = torch.tensor([[[0.8, 0.1, 0.1], [0.7, 0.6, 0.01], [math.nan] * 3]])
    found = signature(3, rule="cbs", alpha=0.1, pooling=pooling)(scores.logit())
    assert found[0].tolist() == pytest.approx(expected)


def test_the_regions_are_the_image_its_corners_and_its_centre():
    ramp = torch.arange(12.0).expand(1, 1, 12, 12)
    found = [part[0].mean((1, 2)).tolist() for part in regions(torch.cat([ramp, ramp.mT], 1))]
    expected = [[5.5, 5.5], [3.5, 3.5], [7.5, 3.5], [3.5, 7.5], [7.5, 7.5], [5.5, 5.5]]
    assert np.allclose(found, expected)


def test_concepts_are_the_classes_and_the_ancestors_that_join_some():
    found = {concept.node: concept.classes for concept in concepts_of(LEAVES, TREE)}
    assert list(found) == [*LEAVES, "animal", "dog"]
    assert (found["animal"], found["dog"]) == ([0, 2, 3], [0, 2])


def test_dcl_by_hand():
    nodes = [*LEAVES, "animal", "dog"]
    levels = levels_of(nodes, TREE, [["canine"], ["cat"], []])
    assert levels.matched == [[5], [3], []]
    assert levels.of_concepts == [*["subordinate"] * 3, "basic", "superordinate", "basic"]

    def dcl(scores, kept):
        options = {"levels": levels.of_concepts, "descendants": levels.descendants}
        made = signature(6, rule="dcl", count=1, kept_levels=kept, **options)
        return made.sparsify(torch.tensor([scores]))[0].tolist()

    scores = [0.5, 0.75, 0.25, 0.125, 1.0, 0.0625]
    assert dcl(scores, levels.of_concepts) == [0, 0.75, 0, 0.125, 0.5, 0.0625]
    assert dcl(scores, ["superordinate"]) == [0, 0, 0, 0, 0.5, 0]
    assert dcl([0.0] * 6, levels.of_concepts) == [0] * 6
    assert np.count_nonzero(dcl([0.5] * 6, levels.of_concepts)) == 4


def test_a_classifiers_outputs_share_a_softmax_and_added_concepts_do_not():
    found = signature(3, exclusive=2)(torch.tensor([[math.log(3), 0, 0]]))
    assert found[0].tolist() == pytest.approx([0.75, 0.25, 0.5])


def test_each_detector_is_a_logistic_regression_on_its_own_examples():
    rng, labels = np.random.default_rng(0), np.arange(600) % 30
    features = (rng.normal(size=(30, 8))[labels] + rng.normal(size=(600, 8))).astype(np.float32)
    ignored = [[0] if row == 1 else [] for row in range(600)]
    listing = pa.table({"labels": [[label] for label in labels], "ignored": ignored})
    rows, truth = examples(listing, [[0], [1, 2]], DetectorSettings(positives=30, negatives=10), 0)
    assert [(np.sum(column == 1), np.sum(column == 0)) for column in truth.T] == [
        (20, 200),
        (30, 300),
    ]
    assert set(labels[rows[truth[:, 1] == 1]]) == {1, 2}
    assert not {1, 2} & set(labels[rows[truth[:, 1] == 0]])
    every, marks = examples(listing, [[0]], DetectorSettings(), 0)
    assert set(range(600)) - set(every[marks[:, 0] >= 0]) == {1}

    weights, biases, _ = fit_detectors(features[rows], truth, 1e-4)
    cost = 1 / (1e-4 * len(rows) * features[rows].var(0).sum())
    for weight, bias, column in zip(weights, biases, truth.T, strict=True):
        other = LogisticRegression(C=cost, tol=1e-8).fit(
            features[rows[column >= 0]], column[column >= 0]
        )
        assert [*weight, bias] == pytest.approx([*other.coef_[0], *other.intercept_], abs=0.02)


@settings(derandomize=True, deadline=None)
@given(arrays(np.float32, (5, 7), elements=st.sampled_from([0, 0, 0.25, -3])))
def test_sparse_rows_come_back_as_they_were(features):
    column = pa.chunked_array([SparseCodec.encode(features)])
    assert np.array_equal(SparseCodec(7).decode(column[2:]), features[2:])
