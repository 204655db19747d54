import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.helpers import COLOURS, class_folders, encoded, picture, write
from univ_ray.data import shards as shards_module
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.contents import scan_files
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.data.layouts import read_samples
from univ_ray.data.loader import Loader
from univ_ray.data.samples import single_labels
from univ_ray.data.scanner import Scanner
from univ_ray.data.shards import Codec
from univ_ray.errors import InputError, StageError
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.stage import Probe
from univ_ray.evaluation.vectors import Vectors
from univ_ray.models.devices import upload
from univ_ray.models.features import Features
from univ_ray.models.spec import NetworkSpec
from univ_ray.runtime.plan import Plan, ResourceSettings
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.storage import Location
from univ_ray.training.data import TrainingSet
from univ_ray.training.problems import GivenProblem, Problem
from univ_ray.training.settings import TrainingSpec, TrainSettings
from univ_ray.training.stage import Train

pytestmark = pytest.mark.usefixtures("ray_session")
VIEW = View(16, 16)
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards_module, "_SHARD_BYTES", 25 * 3 * 16 * 16)


def run(stage, workers=1):
    for _ in run_stages(in_dependency_order([stage]), Plan(2 // workers, workers, 1, False)):
        pass
    return stage


def ingest(path, store):
    return Ingest(Location.of(store), "data", Catalogue().source(str(path), 0, []), Codec(VIEW), 0)


def folders(root, files):
    for name, index, content in files:
        write(root / name / f"{index}.png", content)


def parquet(root, files):
    root.mkdir()
    rows = [{"image": content, "label": name} for name, _, content in files]
    pq.write_table(pa.Table.from_pylist(rows), root / "all.parquet", row_group_size=16)


@pytest.mark.parametrize("layout", [folders, parquet])
def test_ingest_keeps_each_image_with_its_label_shuffles_and_lists_the_rest(
    layout, tmp_path, monkeypatch
):
    monkeypatch.setattr("univ_ray.data.ingest._FEW_IMAGES", 0)
    files = [(n, i, encoded(picture((n, i), n))) for n in ("blue", "red") for i in range(60)]
    layout(tmp_path / "data", [*files, ("red", 60, files[0][2][:99]), ("red", 61, b"")])
    stage = run(ingest(tmp_path / "data", tmp_path / "store"))

    stored = [stage.shards.read(piece) for piece in stage.shards.pieces]
    labels = np.concatenate([single_labels(rows) for rows, _ in stored])
    images = np.concatenate([images for _, images in stored])
    found = [(stage.samples.classes[n], im.tobytes()) for n, im in zip(labels, images, strict=True)]
    assert sorted(found) == sorted((name, VIEW.read(file).tobytes()) for name, _, file in files)
    assert np.sum(labels[1:] != labels[:-1]) > 40
    assert max(len(rows) for rows, _ in stored) <= 25
    assert [reason[:7] for _, reason in stage.result.unreadable] == ["damaged", "the fil"]
    stage.check(0.02)
    with pytest.raises(InputError, match="2 of 122 images are unreadable"):
        stage.check(0.01)


@pytest.mark.parametrize(
    ("hold_gb", "private"), [(0, True), (1, False)], ids=["streamed", "held, as on a cluster"]
)
def test_two_workers_learn_with_ddp_and_no_row_is_lost(tmp_path, monkeypatch, hold_gb, private):
    monkeypatch.setattr("univ_ray.runtime.trainer.is_private", lambda: private)
    class_folders(tmp_path / "data/train", COLOURS, 31)
    class_folders(tmp_path / "data/val", ["red"], 5)
    class_folders(tmp_path / "data/val", ["blue", "green"], 3)
    source = ingest(tmp_path / "data", tmp_path / "store")
    problem = GivenProblem(source.store, "original", Problem.from_keys(source.samples.classes))
    settings = TrainSettings(epochs=4, batch_size=16)
    recipe = TrainingSpec(NetworkSpec(backbone="small", view=VIEW), settings, seed=0, width=16)
    resources = ResourceSettings(hold_gb=hold_gb, workers=2)
    network = Train("ddp", [TrainingSet(source, [problem])], recipe, resources=resources)
    features = run(Features(network, source, "fp32"), workers=2)

    curve = network.result.curve
    assert (network.result.workers, curve[-1]["step"]) == (2, 4 * (186 // 16))
    assert curve[-1]["loss"] < curve[0]["loss"] / 2
    assert curve[-1]["val_top1"] > 90
    ids = features.shards.read_all()[0]["id"].to_pylist()
    assert len(ids) == len(set(ids)) == 186 + 11


def test_two_workers_normalise_and_learn_as_one_does_on_the_whole_batch(tmp_path):
    import ray

    def step(rank, workers):
        from univ_ray.training.parallel import WholeBatchNorm

        torch.manual_seed(0)
        layers = [torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()]
        model = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.BatchNorm1d(16))
        images, truth = (
            t.chunk(workers)[rank] for t in (torch.rand(4, 3, 4, 4), torch.rand(4, 16))
        )
        if workers == 1:
            (model(images) - truth).square().mean().backward()
        else:
            meeting = f"file://{tmp_path}/meeting"
            torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=workers)
            parallel = torch.nn.parallel.DistributedDataParallel(model)
            with WholeBatchNorm():
                loss = (parallel(images) - truth).square().mean()
            loss.backward()
            torch.distributed.destroy_process_group()
        values = [*(weight.grad for weight in model.parameters()), *model.buffers()]
        return torch.cat([value.flatten() for value in values]).numpy()

    on_loopback = ray.remote(runtime_env={"env_vars": {"GLOO_SOCKET_IFNAME": LOOPBACK}})(step)
    for found in ray.get([on_loopback.remote(rank, 2) for rank in range(2)]):
        assert np.allclose(found, step(0, 1), atol=1e-4)


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.parametrize("workers", [1, 4])
def test_validating_workers_together_see_each_row_once_and_in_order(tmp_path, held, workers):
    shards = run(ingest(class_folders(tmp_path / "data", COLOURS, 25), tmp_path / "store")).shards
    assert len(shards.pieces) > 5
    loader = Loader(shards, single_labels, 6, held, 0, 2**20)
    batches = (b for rank in range(workers) for b in loader.every_row("train", 7, rank, workers))
    images, labels = map(np.concatenate, zip(*batches, strict=True))
    rows, expected = shards.of("train").read_all()
    assert np.array_equal(images, expected)
    assert np.array_equal(labels, single_labels(rows))


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["No space left", "the loss became nan"])
def test_a_fault_that_must_recur_fails_at_once_and_marks_nothing_done(tmp_path, cause):
    source = ingest(class_folders(tmp_path / "data", COLOURS, 10), tmp_path / "store")
    problem = GivenProblem(source.store, "original", Problem.from_keys(source.samples.classes))
    settings = TrainSettings(
        epochs=2, optimizer="sgd", learning_rate=1e30 if "nan" in cause else 0.1
    )
    recipe = TrainingSpec(NetworkSpec(backbone="small", view=VIEW), settings, seed=0, width=16)
    network = Train("doomed", [TrainingSet(source, [problem])], recipe)
    network.folder.mkdir()
    Path(network.folder.path, "network-0.safetensors").symlink_to("/dev/full")
    with pytest.raises(StageError, match=f"^train doomed failed: [^\n]*{cause}[^\n]*$"):
        run(network)
    assert not network.done
    assert not network.notes


def test_changed_data_and_the_scored_split_change_the_keys(tmp_path):
    data = class_folders(tmp_path / "data", COLOURS, 10)
    before = ingest(data, tmp_path)
    write(data / "red" / "new.png", encoded(picture("new", "red")))
    assert ingest(data, tmp_path).key != before.key
    searched, tested = (
        Probe("a", Vectors(before, score_on=split), ProbeSettings(), 0) for split in ("val", "test")
    )
    assert searched.key != tested.key


def nine_to_train_and_one_to_validate(folder):
    """Given splits, so that the batches come out even."""
    for file in sorted(class_folders(folder / "all", COLOURS, 10).glob("*/*")):
        split = "val" if file.stem == "0" else "train"
        write(folder / "data" / split / file.parent.name / file.name, file.read_bytes())
    return folder / "data"


def test_a_large_source_is_fed_as_its_jpeg_files(tmp_path):
    samples = Catalogue().source(str(nine_to_train_and_one_to_validate(tmp_path)), 0, [])
    shards = run(Ingest(Location.of(tmp_path), "data", samples, Codec(VIEW, jpeg=True), 0)).shards
    rows, pixels = shards.of("train").read_all()
    for held in (True, False):
        loader = Loader(shards.without_decoding(), single_labels, 6, held, 0, 2**20)
        files, labels = map(np.concatenate, zip(*loader.training(0, 0, 1), strict=True))
        found = upload(files, torch.device("cpu")).numpy().mean((1, 2))
        assert len(set(files)) == len(rows)
        for label in range(6):
            expected = pixels[single_labels(rows) == label].mean((0, 1, 2))
            assert np.allclose(found[labels == label].mean(0), expected, atol=1)


@pytest.mark.parametrize("held", [True, False])
def test_workers_share_an_epoch_out_and_each_epoch_has_its_own_order(held, tmp_path):
    shards = run(ingest(nine_to_train_and_one_to_validate(tmp_path), tmp_path)).shards
    loader = Loader(shards, single_labels, 6, held, 0, 2**20)

    def seen(epoch, rank):
        return [
            image.tobytes() for images, _ in loader.training(epoch, rank, 2) for image in images
        ]

    every = [image.tobytes() for image in shards.of("train").read_all()[1]]
    assert sorted(seen(0, 0) + seen(0, 1)) == sorted(every)
    assert seen(0, 0) == seen(0, 0) != seen(1, 0)
    assert [len(labels) for _, labels in loader.every_row("val", 4)] == [4, 2]


def test_training_sees_all_of_a_long_photograph(tmp_path):
    wide = np.repeat([[[250, 0, 0]] * 50 + [[0, 250, 0]] * 100 + [[0, 0, 250]] * 50], 100, 0)
    for number in range(24):
        pixels = (wide if number % 2 else wide.swapaxes(0, 1)).astype(np.uint8) + number // 6
        write(tmp_path / f"data/{'ab'[number % 2]}/{number}.png", Image.fromarray(pixels))
    samples = Catalogue().examples(str(tmp_path / "data"), 0, [])
    codec = Codec.for_training(View(88, 88, squash=True), samples)
    shards = run(Ingest(Location.of(tmp_path), "data", samples, codec, 0)).shards
    loader = Loader(shards.without_decoding(), single_labels, 24, True, 0, 0)
    files, _ = map(
        np.concatenate, zip(*(next(loader.training(n, 0, 1)) for n in range(3)), strict=True)
    )
    colours = upload(files, torch.device("cpu")).numpy().mean((1, 2))
    assert np.abs(colours - [64, 126, 64]).max() < 4


def test_a_large_target_is_stored_small_and_gives_nearly_the_same_pixels(tmp_path, monkeypatch):
    for number in range(12):
        blotches = picture(number, side=6, noise=80).resize((160, 120), Image.Resampling.BICUBIC)
        write(tmp_path / f"data/{'ab'[number % 2]}/{number}.png", blotches)
    (samples,) = Catalogue().targets([str(tmp_path / "data")], 0).values()
    monkeypatch.setattr(shards_module, "_SHARD_BYTES", 2**20)
    stored = []
    for most in (2**30, 0):
        monkeypatch.setattr(shards_module, "_MOST_RAW_BYTES", most)
        codec = Codec.for_features(View(112, 112), samples)
        stored.append(run(Ingest(Location.of(tmp_path), "data", samples, codec, 0)))
    raw, small = (sum(info.size for info in stage.folder.walk()) for stage in stored)
    assert small < raw / 2
    exact, found = (stage.shards.read_all()[1].astype(int) for stage in stored)
    assert np.abs(exact - found).mean() < 1.5


def test_the_workers_scan_a_large_set_as_the_driver_does(tmp_path, monkeypatch):
    listing = read_samples(str(class_folders(tmp_path / "data", COLOURS, 10)))
    expected = scan_files(listing).table
    monkeypatch.setattr("univ_ray.data.contents.MANY_IMAGES", 10)
    monkeypatch.setattr("univ_ray.data.contents._IMAGES_AT_ONCE", 3)
    monkeypatch.setattr("univ_ray.data.scanner.ahead", None)
    monkeypatch.setattr("univ_ray.data.scanner.on_a_cluster", lambda: True)
    assert scan_files(listing, scanner=Scanner(Location.of(tmp_path / "store"))).table == expected
    assert len(list(tmp_path.glob("store/contents/*.parquet"))) == 1
