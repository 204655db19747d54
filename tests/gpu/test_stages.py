"""What stages do with the GPUs that they are given."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.helpers import download, load_settings, small_model, until
from univ_ray.cli import job_named
from univ_ray.data import shards
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.errors import StageError
from univ_ray.models.features import Features
from univ_ray.models.representation import Representation
from univ_ray.muldip.settings import MuldipSettings
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location
from univ_ray.training.stage import Train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]
pretend_only = pytest.mark.skipif(torch.cuda.device_count() > 1, reason="the GPUs are real")
ONE_GPU, BOTH_GPUS = Plan(1, 1, 1, gpu=True), Plan(1, 2, 1, gpu=True)


def networks(weaves, out, *settings):
    flags = {"source": weaves / "source", "targets": weaves / "target", "out": out}
    small = ["image_size=16", "train.width=24", "train.epochs=3", "methods=[]"]
    comparison = job_named("muldip").plan(
        load_settings(MuldipSettings, None, flags, [*small, *settings])
    )
    return [network for method in comparison.methods for network in method.models[0].networks]


def run(stages, plan):
    for _ in run_stages(in_dependency_order(stages), plan):
        pass


def test_two_gpus_end_with_the_same_network_and_share_its_extraction(weaves, tmp_path, monkeypatch):
    """Four images each: by its own statistics, every rank would keep other running means."""

    def keeping_every_rank(work):
        def wrapped(worker):
            from univ_ray.training.image_trainer import ImageTrainer
            from univ_ray.training.trainer import Trainer

            def and_save(trainer, *arguments):
                Trainer.fit(trainer, *arguments)
                assert trainer.device.type == "cuda"
                Path(tmp_path, f"rank-{worker.rank}").write_bytes(trainer.checkpoint())

            ImageTrainer.fit = and_save
            return work(worker)

        return wrapped

    work = Train.work
    monkeypatch.setattr(Train, "work", lambda stage, plan: keeping_every_rank(work(stage, plan)))
    (network,) = networks(weaves, tmp_path, "resources.workers=2", "train.batch_size=8")
    (target,) = Catalogue().targets([str(weaves / "target")], 0).values()
    monkeypatch.setattr(shards, "_SHARD_BYTES", 20 * 3 * 16 * 16)
    data = Ingest(network.store, "target", target, shards.Codec(network.view), 0)
    run([features := Features(network, data, "fp32")], BOTH_GPUS)
    first, second = (safetensors.torch.load_file(tmp_path / f"rank-{rank}") for rank in (0, 1))
    assert any("running_mean" in name for name in first)
    assert all(torch.equal(first[name], second[name]) for name in first)
    assert network.result.curve[-1]["val_top1"] > 90
    expected = Representation.load(network.folder)
    expected.normalize = False
    found = features.shards.read_all()[1]
    assert np.allclose(found, expected.embed([data.shards.read_all()[1]]), atol=0.01)


def test_every_kind_of_training_learns_on_the_device(weaves, tmp_path, monkeypatch):
    monkeypatch.setattr(Train, "is_brief", True)
    methods = "methods=[frozen,growbrain-deeper,multi-label,distilled,turned,zoomed]"
    varied = [f"recipes.{name}.problems={name}" for name in ("turned", "zoomed")]
    wanted = networks(weaves, tmp_path, methods, *varied, "groupings=[random]")
    run(wanted, ONE_GPU)
    trained = [stage for stage in in_dependency_order(wanted) if isinstance(stage, Train)]
    assert len(trained) == 8
    assert np.median([stage.result.curve[-1]["val_top1"] for stage in trained]) > 90
    assert all(s.result.curve[-1]["loss"] < s.result.curve[0]["loss"] for s in trained)


def test_top_blocks_learn_and_run_from_cached_activations_on_the_device(
    weaves, tmp_path, monkeypatch
):
    monkeypatch.setattr(Train, "is_brief", True)
    start = f"train.backbone={download(tmp_path / 'start')}", "train.pretrained=true"
    top = "top={share: 0.95, epochs: 4, learning_rate: 0.002}", "methods=[top]", "precision=fp32"
    *_, interpolated = networks(weaves, tmp_path / "out", *start, *top)
    (training,) = interpolated.tuned
    cached = training.sets[0].data
    both = cached.continue_with(interpolated), Features(interpolated, cached.data, "fp32")
    run(both, ONE_GPU)
    assert training.result.curve[-1]["loss"] < training.result.curve[0]["loss"]
    before, from_activations, from_pixels = (s.shards.read_all()[1] for s in (cached, *both))
    error = np.linalg.norm(from_activations - from_pixels)
    assert error < 0.05 * np.linalg.norm(from_pixels - before)


def test_each_depth_fine_tunes_on_the_device(weaves, tmp_path, monkeypatch):
    monkeypatch.setattr(Train, "is_brief", True)
    start = f"train.backbone={download(tmp_path / 'start')}", "train.pretrained=true"
    methods = "methods=[finetuned,finetuned:finetune=lora,finetuned:finetune=top]"
    settings = "finetune={epochs: 8, learning_rate: 0.004, lora_rank: 4}"
    trainings = networks(weaves, tmp_path / "out", *start, methods, settings)[-3:]
    run(trainings, ONE_GPU)
    assert [training.recipe.trainable for training in trainings] == ["all", "lora", "top"]
    for training in trainings:
        losses = [point["loss"] for point in training.result.curve]
        assert np.mean(losses[-4:]) < np.mean(losses[:4])


def test_fine_tuned_branches_train_at_once_each_on_its_own_gpu(weaves, tmp_path, monkeypatch):
    def once_both_have_started(work, worker):
        (tmp_path / f"started-{worker.folder.name}").touch()
        until(lambda: len(list(tmp_path.glob("started-*"))) == 2)
        return work(worker)

    work = Train.work
    monkeypatch.setattr(Train, "work", lambda *a: partial(once_both_have_started, work(*a)))
    monkeypatch.setattr(Train, "is_brief", True)
    start = f"train.backbone={download(tmp_path / 'start')}", "train.pretrained=true"
    settings = "methods=[muldip-finetuned]", "groupings=[random]", "finetune.epochs=2"
    branches = networks(weaves, tmp_path / "out", *start, *settings)[-2:]
    run(branches, Plan(2, 1, 1, gpu=True))
    assert [branch.classes for branch in branches] == [[4], [2]]


@pretend_only
def test_a_lack_of_memory_is_named_at_once_with_its_setting(weaves, tmp_path):
    (network,) = networks(weaves, tmp_path, "image_size=96", "train.batch_size=128")
    with pytest.raises(StageError, match=r"out of GPU memory\. Lower train\.batch_size from 128"):
        run([network], ONE_GPU)
    assert not network.notes


@pretend_only
def test_extraction_shrinks_a_batch_that_does_not_fit(tmp_path):
    def embedded(folder, device):
        images = np.random.default_rng(0).integers(256, size=(1100, 16, 16, 3), dtype=np.uint8)
        return Representation.load(folder).for_inference(torch.device(device)).embed([images])

    folder = Location.of(small_model(tmp_path / "model"))
    assert np.allclose(
        run_remotely(ONE_GPU, embedded, folder, "cuda"), embedded(folder, "cpu"), atol=1e-4
    )


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_a_gpu_without_bf16_trains_in_fp16_and_outlives_an_overflow(optimizer):
    def train():
        from unittest import mock

        from univ_ray.models.network import Network
        from univ_ray.models.spec import NetworkSpec, default_view
        from univ_ray.training.image_trainer import ImageTrainer
        from univ_ray.training.losses import Task
        from univ_ray.training.settings import TrainSettings

        def trainer():
            network = Network(NetworkSpec(backbone="small", view=default_view(8), neck=8))
            with mock.patch("torch.cuda.is_bf16_supported", return_value=False):
                settings = TrainSettings(optimizer=optimizer)
                return ImageTrainer(network, Task([2], 0), settings, 24, torch.device("cuda"))

        torch.manual_seed(0)
        first, resumed, kinds = trainer(), trainer(), set()
        first.network.register_forward_hook(lambda *given: kinds.add(given[2].dtype))
        first.scaler.load_state_dict(first.scaler.state_dict() | {"scale": 2.0**21})
        labels = np.arange(8)[:, None] % 2
        images = np.broadcast_to(200 * labels[:, :, None, None], (8, 8, 8, 3)).astype(np.uint8)
        losses = list(first.train_on([(images, labels)] * 24))
        resumed.restore(first.checkpoint())
        return kinds, losses, first.scaler.get_scale(), resumed.scaler.get_scale()

    kinds, losses, scale, resumed = run_remotely(ONE_GPU, train)
    assert kinds == {torch.float16}
    assert losses[1] == pytest.approx(losses[0])  # The first step overflowed, and was skipped.
    assert losses[-1] < losses[0] / 2
    assert resumed == scale < 2**21


class Where(Stage):
    kind = "where"

    def __init__(self, store, name, uses_gpu):
        super().__init__(Location.of(store), name, {"name": name})
        self.uses_gpu = uses_gpu

    def run(self, plan) -> dict:
        import ray

        return run_remotely(plan, lambda: {"process": os.getpid(), "gpus": len(ray.get_gpu_ids())})


def test_gpu_stages_share_a_process_and_the_others_book_no_gpu(tmp_path):
    first, plain, second = (Where(tmp_path, name, name != "b") for name in "abc")
    run([first, plain, second], ONE_GPU)
    assert [stage.result["gpus"] for stage in (first, plain, second)] == [1, 0, 1]
    assert first.result["process"] == second.result["process"]


@pretend_only
def test_the_pretend_device_catches_planted_faults():
    def missed():
        here, there = torch.ones(3), torch.ones(3, device="cuda")
        planted = {
            "mixed devices": lambda: here + there,
            "a module left on the host": lambda: torch.nn.Linear(3, 2)(there),
            "numpy": lambda: (2 * there)[:2].numpy(),
            "a host generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
            "too large": lambda: torch.ones(2**24, device="cuda"),
            "nothing": lambda: there[here.long()].cpu().numpy(),
        }
        for name, fault in list(planted.items()):
            try:
                fault()
            except (RuntimeError, TypeError):
                del planted[name]
        return list(planted)

    assert run_remotely(ONE_GPU, missed) == ["nothing"]
