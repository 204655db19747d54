"""Fine-tuning from pixels: its depths, its head, its batches and its schedule."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from sklearn.linear_model import LogisticRegression

from tests.helpers import WEAVES, download, weave_folders
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.data.loader import ElasticLoader
from univ_ray.data.shards import Codec
from univ_ray.models.devices import as_input
from univ_ray.models.features import Features
from univ_ray.models.names import NamedNetwork
from univ_ray.models.network import Network
from univ_ray.models.stages import Import
from univ_ray.runtime import clock
from univ_ray.runtime.plan import ON_THE_DRIVER, Demand, Plan, ResourceSettings, share_out
from univ_ray.runtime.plan import autoscaler_requests as requests
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.storage import Location
from univ_ray.training.data import TrainingSet
from univ_ray.training.fine_tuning import fine_tune
from univ_ray.training.heads import ProbeHead
from univ_ray.training.image_trainer import ImageTrainer
from univ_ray.training.losses import Task
from univ_ray.training.pace import Pace
from univ_ray.training.settings import FineTuneSettings, TrainSettings
from univ_ray.training.trainable import train_lora, train_with_layer_decay
from univ_ray.training.trainer import Trainer


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("fine-tuning")
    store = Location.of(root / "stages")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.Dinov2Config(**sizes, image_size=16, patch_size=4)
    transformers.Dinov2Model(config).save_pretrained(root / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(root / "vit")
    vit, cnn = (Import(store, NamedNetwork(str(f))) for f in (root / "vit", download(root / "cnn")))
    (samples,) = Catalogue().targets([str(weave_folders(root / "data", WEAVES, 25))], 0).values()
    pixels = Ingest(store, "data", samples, Codec(cnn.view), 0)
    for stage in (vit, cnn, pixels):
        stage.execute(ON_THE_DRIVER)
    return SimpleNamespace(vit=vit, cnn=cnn, pixels=pixels)


def describe(given, start, seconds=None, **settings):
    sets = [TrainingSet(given.pixels, frozen_features=Features(start, given.pixels, "fp32"))]
    settings = FineTuneSettings(**{"epochs": 3, "batch_size": 16} | settings)
    return fine_tune("it", sets, start, settings, 0, ResourceSettings(), "fp32", seconds)


def execute(training):
    for stage in in_dependency_order([training]):
        stage.execute(ON_THE_DRIVER)
    return training


def changes(training):
    before, after = (Network.load(s.folder).state_dict() for s in (training.start, training))
    assert before.keys() == after.keys()
    return {name: after[name] - w for name, w in before.items() if not torch.equal(w, after[name])}


def test_each_depth_changes_its_own_layers(given):
    top, lora, everything = (
        changes(execute(describe(given, given.vit, depth=depth, lora_rank=2)))
        for depth in ("top", "lora", "all")
    )
    assert top.keys() < everything.keys()
    assert not any(".layer.0." in name for name in top)
    assert any(".layer.0." in name for name in lora)
    ranks = {
        torch.linalg.matrix_rank(change.flatten(1), rtol=1e-2).item() for change in lora.values()
    }
    assert max(ranks) == 2


@pytest.mark.parametrize("model", ["vit", "cnn"])
def test_a_merged_lora_gives_the_features_that_it_gave_in_training(given, model):
    network, images = Network.load(getattr(given, model).folder), torch.rand(2, 3, 16, 16)
    frozen, trainable = network(images), train_lora(network, 4)
    for weight in (weight for weight in network.parameters() if weight.requires_grad):
        torch.nn.init.normal_(weight, std=0.1)
    adapted = network(images)
    trainable.before_saving()
    assert not torch.allclose(adapted, frozen, atol=1e-2)
    assert torch.allclose(network(images), adapted, atol=1e-4)


def test_each_block_learns_at_a_share_of_the_rate_above_it(given):
    network = Network.load(given.vit.folder)
    groups = train_with_layer_decay(network, 0.5).lr_multipliers
    by_weight = {weight: rate for group, rate in groups for weight in group.parameters()}
    rates = {name: by_weight[weight] for name, weight in network.named_parameters()}
    for part, rate in {
        "cls_token": 0.125,
        "layer.0.": 0.25,
        "layer.1.": 0.5,
        "layer.2.": 1,
    }.items():
        assert {value for name, value in rates.items() if part in name} == {rate}


def test_the_head_starts_as_the_probe_of_scikit_learn(monkeypatch):
    monkeypatch.setattr("univ_ray.training.heads._PROBE_ITERATIONS", 100)
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    features = rng.normal(size=(3, 8))[labels] + 2 * rng.normal(size=(300, 8)) + 5
    head = ProbeHead(8, Task([3], 0), 1e-4)
    head.fit(torch.tensor(features).float(), torch.tensor(labels)[:, None])
    centred = features - features.mean(0)
    scaled = 10 * centred / np.linalg.norm(centred, axis=1, keepdims=True)
    expected = LogisticRegression(C=0.5, tol=1e-6).fit(scaled, labels).predict_proba(scaled)
    assert head(torch.tensor(features)).softmax(1).detach().numpy() == pytest.approx(
        expected, abs=0.01
    )


def test_a_batch_in_several_passes_has_the_gradient_of_one(given, monkeypatch):
    monkeypatch.setattr("univ_ray.training.image_trainer.augment", lambda x, *_: as_input(x))
    batch = torch.randint(256, (10, 16, 16, 3), dtype=torch.uint8), torch.arange(10)[:, None] % 2
    gradients = []
    for most in (10, 4):
        torch.manual_seed(0)
        how = Task([2], 0), TrainSettings(precision="fp32"), 1, torch.device("cpu")
        network = Network.load(given.vit.folder)
        trainer = ImageTrainer(network, *how)
        trainer.accumulate_gradients(10, most)
        trainer.backward(batch)
        gradients.append(
            torch.cat([w.grad.ravel() for w in network.parameters() if w.grad is not None])
        )
    assert trainer.passes == 3
    assert torch.allclose(*gradients, atol=1e-4)


@pytest.mark.parametrize("held", [True, False])
def test_a_resized_epoch_keeps_its_batch_and_sees_every_image(given, held):
    shards = given.pixels.shards
    loader = ElasticLoader(shards, lambda rows: rows["row"].to_numpy(), 10, held, 0, 1)

    def batches(taken, workers):
        shares = (loader.rest_of_epoch(1, taken, rank, workers) for rank in range(workers))
        return [np.concatenate([rows for _, rows in step]) for step in zip(*shares, strict=True)]

    epoch = batches(0, 3)[:2] + batches(2, 2)
    assert [len(batch) for batch in epoch] == [10] * loader.steps_per_epoch
    assert set(np.concatenate(epoch)) == set(shards.of("train").listing()["row"].to_pylist())


def test_a_stream_resumes_within_a_window(given):
    shards = given.pixels.shards
    loader = ElasticLoader(
        shards, lambda rows: rows["row"].to_numpy(), 4, False, 0, 6 * shards.row_bytes
    )
    whole, rest = ([rows.tolist() for _, rows in loader.rest_of_epoch(0, n, 1, 2)] for n in (0, 4))
    assert whole[4:] == rest


def test_with_too_little_time_the_schedule_is_shorter_and_still_ends_low(given, monkeypatch):
    """On this clock a step takes a second."""
    rates, train_step = [], Trainer.train_step

    def timed_step(trainer, batch):
        loss = train_step(trainer, batch)
        rates.append(trainer.optimizers[0].param_groups[0]["lr"])
        return loss

    monkeypatch.setattr(Trainer, "train_step", timed_step)
    monkeypatch.setattr(clock, "now", lambda: 1e9 + len(rates))
    training = execute(describe(given, given.cnn, seconds=40, epochs=1000))
    assert len(rates) == 40
    assert rates[-1] < max(rates) / 20
    assert training.epochs_run == 40 / -(-given.pixels.rows("train") // 16)


def test_a_stall_past_the_end_leaves_a_cool_down(monkeypatch):
    times = iter([0, 100, 5000, 5010])
    monkeypatch.setattr(clock, "now", lambda: next(times))
    pace = Pace(10_000, finish_by=1000)
    assert [pace.refit(0, 10_000), pace.refit(100, 10_000)] == [10_000, 1000]
    assert [pace.refit(400, 1000), pace.refit(410, 420)] == [420, 420]


def test_an_interrupted_fine_tuning_ends_with_the_same_averaged_weights(given, monkeypatch):
    def again():
        training = describe(given, given.cnn, epochs=5)
        training.resources = ResourceSettings(checkpoint_minutes=0)
        return training

    def interrupt(trainer, batch):
        if trainer.step == 11:
            raise KeyboardInterrupt
        return train_step(trainer, batch)

    expected = changes(undisturbed := execute(again()))
    undisturbed.discard()
    train_step = Trainer.train_step
    monkeypatch.setattr("univ_ray.runtime.worker.CHECKPOINT_GAP_SECONDS", 0)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "train_step", interrupt)
        execute(again())
    resumed = changes(execute(again()))
    assert all(torch.equal(resumed[name], change) for name, change in expected.items())


def test_only_large_work_asks_an_autoscaler_for_many_workers():
    small, large = Demand(3, 8), Demand(3, 8, is_large=True)
    assert [requests(demand, ResourceSettings())[0].slots for demand in (small, large)] == [3, 8]
    assert share_out(Plan(8, 1, 4, True), large) == Plan(3, 2, 4, True, spare=2)
    assert share_out(Plan(2, 1, 4, True), large) == Plan(2, 1, 4, True)
