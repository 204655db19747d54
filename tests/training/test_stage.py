"""The training stage's inputs, labels and trainable layers, in their combinations."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn import functional

from tests.helpers import WEAVES, download, weave_folders
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.data.shards import Codec
from univ_ray.models.derived import SplitPointSearch
from univ_ray.models.features import Features
from univ_ray.models.names import NamedNetwork
from univ_ray.models.network import Network
from univ_ray.models.stages import Import
from univ_ray.runtime.plan import ON_THE_DRIVER, ResourceSettings
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.storage import Location
from univ_ray.training.data import LabelEncoder, TrainingSet
from univ_ray.training.losses import Task
from univ_ray.training.settings import TopSettings
from univ_ray.training.stage import Train


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("training")
    store = Location.of(root / "stages")
    start = Import(store, NamedNetwork(str(download(root / "start"))))
    (samples,) = Catalogue().targets([str(weave_folders(root / "data", WEAVES, 20))], 0).values()
    pixels = Ingest(store, "data", samples, Codec(start.view), 0)
    search = SplitPointSearch(start, 0.5)
    cached = Features(start, pixels, "fp32", activations_at=search)
    settings = TopSettings(epochs=6, learning_rate=0.002)
    top = Train.from_activations("top", [TrainingSet(cached)], settings, 0, ResourceSettings())
    return SimpleNamespace(start=start, pixels=pixels, search=search, top=top)


def changed_weights(training):
    """Run it, and name the weights that differ from its start's."""
    for stage in in_dependency_order([training]):
        stage.execute(ON_THE_DRIVER)
    curve = training.result.curve
    assert curve[-1]["loss"] < curve[0]["loss"]
    before, after = (Network.load(s.folder).state_dict() for s in (training.start, training))
    return {name for name in before if not torch.equal(before[name], after[name])}


def test_the_same_top_blocks_learn_from_pixels_as_from_cached_activations(given):
    recipe = replace(given.top.recipe, head="linear")
    sets = [TrainingSet(given.pixels)]
    from_pixels = Train("pixels", sets, recipe, given.start, split_point_search=given.search)
    everything = Train("all", sets, replace(recipe, trainable="all"), given.start)
    top_blocks = changed_weights(given.top)
    assert "backbone.0.weight" not in top_blocks
    assert not any("running" in name for name in top_blocks)
    assert changed_weights(from_pixels) == top_blocks < changed_weights(everything)
    assert "val_top1" in from_pixels.result.curve[-1]


def test_any_change_to_the_recipe_of_top_blocks_changes_the_key(given):
    top = given.top
    smoothed = top.recipe.settings.model_copy(update={"label_smoothing": 0.1})
    recipes = top.recipe, replace(top.recipe, head="linear"), replace(top.recipe, settings=smoothed)
    keys = [Train("", top.sets, r, top.start, split_point_search=given.search).key for r in recipes]
    assert keys[0] == top.key
    assert len(set(keys)) == 3


def test_each_row_adds_only_the_loss_of_its_own_set():
    def training_set(classes, task):
        return SimpleNamespace(problems=(), samples=SimpleNamespace(classes=classes, task=task))

    def rows(member, labels, ignored):
        lists = [pa.array(column, pa.list_(pa.int32())) for column in (labels, ignored)]
        return pa.table([[member] * len(labels), *lists], ["member", "labels", "ignored"])

    encoder = LabelEncoder([training_set("abc", "single-label"), training_set("xy", "multi-label")])
    tables = rows(0, [[2], [0]], [[], []]), rows(1, [[0, 1], []], [[], [0]])
    labels = np.concatenate([encoder(table) for table in tables])
    assert labels.tolist() == [[2, -1, -1], [0, -1, -1], [-1, 1, 1], [-1, -1, 0]]
    assert np.argwhere(encoder.one_hot(labels)).tolist() == [[0, 2], [1, 0], [2, 3], [2, 4]]

    outputs = torch.randn(4, 5, generator=torch.Generator().manual_seed(0))
    softmax = outputs[:2, :3].log_softmax(1)
    right = [softmax[0, 2], softmax[1, 0], *functional.logsigmoid(outputs[2, 3:])]
    expected = -(sum(right) + functional.logsigmoid(-outputs[3, 4])) / 4
    task = Task(encoder.classes, 0, multi_label=encoder.multi_label)
    assert task.loss(outputs, torch.tensor(labels).long(), None) == pytest.approx(expected.item())
