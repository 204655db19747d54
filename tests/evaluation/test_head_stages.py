"""From a data set to the stacked head's saved classifier, by real stages in this process."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.helpers import COLOURS, class_folders, encoded, picture, small_model, write
from univ_ray.data import leaks
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import single_labels
from univ_ray.data.settings import DataSettings
from univ_ray.data.shards import Codec, Shards
from univ_ray.errors import InputError
from univ_ray.evaluation import cross_validation
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.head_stages import (
    CrossValidation,
    compare,
    evaluate_candidate,
    weigh_parts,
)
from univ_ray.evaluation.settings import HeadSettings
from univ_ray.evaluation.stage import Probe
from univ_ray.evaluation.vectors import Vectors
from univ_ray.models.derived import MultiLayer
from univ_ray.models.features import Features
from univ_ray.models.names import resolve
from univ_ray.models.spec import EVERY_LAYER, NetworkSize, probe_file
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.storage import Location


class CrossValidating(DataSettings):
    cross_validates: bool = True


def run(stage):
    for need in in_dependency_order([stage]):
        need.execute(ON_THE_DRIVER)
    return stage


def gaussians(rows, seed=0):
    labels = np.arange(rows) % 4
    return labels, 2.5 * np.eye(4, 12)[labels] + np.random.default_rng(seed).normal(size=(rows, 12))


def ready_features(folder, labels, features, **columns):
    table = {
        "id": [f"row {index}" for index in range(len(features))],
        "label": labels,
        "features": list(features.astype(np.float32)),
    }
    folder.mkdir(exist_ok=True)
    pq.write_table(pa.table(table | columns), folder / "data.parquet")
    catalogue = Catalogue(settings=CrossValidating())
    (samples,) = catalogue.targets([str(folder / "data.parquet")], 0, images=False).values()
    return samples


def evaluate(folder, samples, **settings):
    vectors = Vectors(Ingest(Location.of(folder), "data", samples, None, 0))
    cv = CrossValidation("head", vectors, HeadSettings(**settings))
    return run(evaluate_candidate("head", cv, vectors, 0))


def load(stage):
    return Classifier.load(probe_file(stage.folder)), pq.read_table(stage.predictions.path)


def use_head(kind, monkeypatch):
    """Make a small target take the head of a larger one."""
    if kind == "streamed":
        monkeypatch.setattr(cross_validation, "MOST_ROWS", 60)
        monkeypatch.setattr("univ_ray.evaluation.target._MOST_BYTES_IN_MEMORY", 0)


@pytest.mark.parametrize(
    ("rows", "head"),
    [(4, "kernels"), (8, "kernels"), (200, "kernels"), (200, "streamed")],
)
def test_every_label_is_learnt_from_and_predicted_out_of_fold(rows, head, tmp_path, monkeypatch):
    use_head(head, monkeypatch)
    samples = ready_features(tmp_path, *gaussians(rows))
    assert "test" not in samples.splits()
    stage = evaluate(tmp_path, samples)
    result, (classifier, predictions) = stage.result, load(stage)
    assert result.cross_validated and result.labels == len(predictions) == rows
    assert result.is_one_shot == (rows == 4)
    assert stage.cv.result.is_whole == (head == "kernels")
    right = 100 * predictions["correct"].to_numpy().mean()
    assert result.score == pytest.approx(right - result.details["optimism"])

    labels, features = gaussians(4000, seed=1)
    fresh = 100 * np.mean(classifier.margins(features).argmax(1) == labels)
    assert abs(fresh - result.score) < 1.96 * np.std(result.resamples)
    assert fresh > (85 if rows == 200 else 45)
    if rows == 200:
        assert classifier.probabilities(features).max(1).mean() == pytest.approx(
            fresh / 100, abs=0.05
        )
        assert classifier.detector.is_unknown(features).mean() < 0.1
        assert result.diagnostics.curve[0][1] < result.diagnostics.curve[-1][1]


@pytest.mark.parametrize("head", ["kernels", "streamed"])
def test_a_given_test_split_is_scored_and_never_learnt_from(head, tmp_path, monkeypatch):
    use_head(head, monkeypatch)
    labels, features = gaussians(160)
    splits = np.where(np.arange(160) < 100, "train", "test")
    wrong = np.where(splits == "test", (labels + 1) % 4, labels)
    honest, scrambled = (
        evaluate(tmp_path / name, ready_features(tmp_path / name, given, features, split=splits))
        for name, given in (("honest", labels), ("scrambled", wrong))
    )
    assert not honest.result.cross_validated
    assert (honest.result.labels, len(load(honest)[1])) == (100, 60)
    assert np.allclose(load(honest)[0].weights, load(scrambled)[0].weights)
    assert scrambled.result.score < 15 < 80 < honest.result.score


@pytest.mark.parametrize("head", ["kernels", "streamed"])
def test_several_labels_an_image_and_rows_that_were_trained_on(head, tmp_path, monkeypatch):
    use_head(head, monkeypatch)
    rng = np.random.default_rng(0)
    present = rng.random((160, 3)) < 0.4
    present[~present.any(1), 0] = True
    features = 3 * present @ np.eye(3, 10) + rng.normal(size=(160, 10))
    samples = ready_features(tmp_path, [np.flatnonzero(row) for row in present], features)
    samples = leaks.mark_trained_on(samples, np.arange(160) < 60, "A model")
    stage = evaluate(tmp_path, samples)
    classifier, predictions = load(stage)
    assert stage.result.scores["map"] > 90 and stage.result.labels == 160
    assert predictions["id"].to_pylist() == sorted(samples.table["id"].to_pylist()[60:])
    assert np.mean(classifier.chosen(features) == present) > 0.88


def test_many_classes_are_all_scored_on_rows_that_no_network_is_tuned_on(tmp_path, monkeypatch):
    monkeypatch.setattr("univ_ray.data.shards._SHARD_BYTES", 500 * 8 * 4)
    monkeypatch.setattr(cross_validation, "SAMPLE_ROWS", 8000)
    monkeypatch.setattr(cross_validation, "SAMPLE_ROWS_A_CLASS", 12)
    rng = np.random.default_rng(0)
    labels = np.arange(24_000) % 250
    features = 3 * rng.normal(size=(250, 8))[labels] + rng.normal(size=(24_000, 8))
    samples = ready_features(tmp_path, labels, features)
    tuned = leaks.mark_trained_on(samples, samples.splits() == "train", "A model")
    data = run(Ingest(Location.of(tmp_path), "data", samples, None, 0))
    read, pieces = Shards.read, set()
    monkeypatch.setattr(Shards, "read", lambda s, piece: pieces.add(piece) or read(s, piece))
    results = []
    for each in (samples, tuned):
        vectors = Vectors(Ingest(data.store, "data", each, None, 0))
        results.append(run(CrossValidation("a", vectors, HeadSettings())).result)
    assert results[0].ids == results[1].ids and results[0].score > 80
    scored = samples.table.filter(pc.field("id").isin(results[0].ids))
    assert set(scored["split"].to_pylist()) == {"val"}
    assert np.bincount(single_labels(scored), minlength=250).min() >= 3
    assert len(pieces) < 0.6 * len(data.shards.pieces)


def test_another_protocol_takes_the_weights_and_a_test_split(tmp_path):
    splits = np.where(np.arange(160) < 100, "train", "test")
    samples = ready_features(tmp_path, *gaussians(160), split=splits)
    stage = evaluate(tmp_path, samples, protocol="logistic")
    assert stage.kind == "probe" and stage.result.score > 80


def test_the_held_out_images_are_those_that_other_jobs_test_on_and_stay_so(tmp_path):
    data, store = str(class_folders(tmp_path / "data", COLOURS, 10)), Location.of(tmp_path / "out")

    def rows_in(split, catalogue):
        (samples,) = catalogue.targets([data], 0).values()
        return set(samples.table["id"].filter(samples.splits() == split).to_pylist())

    held_out = rows_in("val", catalogue := Catalogue(store, CrossValidating()))
    assert held_out == rows_in("test", Catalogue())
    catalogue.records.save()
    write(tmp_path / "data/red/new.png", picture("new", "red"))
    assert rows_in("val", Catalogue(store, CrossValidating())) - {"red/new.png"} == held_out


class Trained(NetworkStage):
    """A network that counts as trained on a data set, and keeps its weights."""

    kind = "trained"

    def __init__(self, start, data):
        super().__init__(start.store, "trained", {}, [start, data])
        self.start, self.view = start, start.view

    def run(self, plan) -> NetworkSize:
        self.start.network.load().save(self.folder)
        return self.start.result


def test_beside_a_tuned_network_every_method_is_scored_on_the_images_that_it_never_saw(tmp_path):
    photos = str(class_folders(tmp_path / "data", COLOURS, 10, noise=90))
    (samples,) = Catalogue(settings=CrossValidating()).targets([photos], 0).values()
    store = Location.of(tmp_path / "stages")
    frozen = Import(store, resolve(str(small_model(tmp_path / "net")), samples)[0][0])
    data = Ingest(store, "data", samples, Codec.for_features(frozen.view, samples), 0)
    both = [
        CrossValidation("a", Vectors(data, [Features(network, data, "fp32")]), HeadSettings())
        for network in (frozen, Trained(frozen, data))
    ]
    held_out = sorted(samples.table["id"].filter(samples.splits() == "val").to_pylist())
    for cv in both:
        stage = run(evaluate_candidate("a", cv, cv.vectors, 0, both, both))
        assert load(stage)[1]["id"].to_pylist() == held_out
        assert stage.result.labels == 60
    alone = run(evaluate_candidate("a", both[0], both[0].vectors, 0, rivals=both))
    assert len(load(alone)[1]) == 60


def test_a_source_loses_its_altered_copies_of_a_cross_validated_target(tmp_path):
    target = str(class_folders(tmp_path / "target", ["red", "green"], 10))
    source = class_folders(tmp_path / "source", ["red", "blue"], 5)
    catalogue = Catalogue(settings=CrossValidating())
    (samples,) = catalogue.targets([target], 0).values()
    same, altered, *_ = samples.table["id"].filter(samples.splits() == "train").to_pylist()
    write(source / "red/same.png", Path(target, same).read_bytes())
    write(source / "red/altered.bmp", encoded(Image.open(Path(target, altered)), "BMP"))
    kept = catalogue.examples(str(source), 0, [target]).table["id"].to_pylist()
    assert "red/same.png" in kept and "red/altered.bmp" not in kept


def test_an_earlier_folder_keeps_its_three_splits_and_learns_from_all(tmp_path, monkeypatch):
    from tests.stored.test_keys import HERE, lay_out

    monkeypatch.chdir(tmp_path)
    lay_out()
    with tarfile.open(HERE / "outline-0.2.0.tar.xz") as archive:
        archive.extractall(filter="data")
    store = Location.of("new/stages")
    before = Catalogue(store).targets(["set"], 0)["set"]
    samples = Catalogue(store, CrossValidating()).targets(["set"], 0)["set"]
    assert samples.fingerprint == before.fingerprint and "test" in samples.splits()
    network = Import(store, resolve(str(small_model(tmp_path / "net")), samples)[0][0])
    data = Ingest(store, "set", samples, Codec.for_features(network.view, samples), 0)
    vectors = Vectors(data, [Features(network, data, "fp32")])
    stage = run(evaluate_candidate("a", CrossValidation("a", vectors, HeadSettings()), vectors, 0))
    assert stage.result.labels == len(load(stage)[1]) == len(samples)


@pytest.mark.parametrize("is_large", [False, True])
def test_layers_and_names_of_a_dual_encoder_end_in_one_classifier_of_the_saved_model(
    is_large, tmp_path, monkeypatch
):
    from tests.models.test_text_tower import WORDS, save_dual_encoder
    from univ_ray.models.representation import Representation

    if is_large:  # Its layers are then weighed on two samples, and its head is streamed.
        monkeypatch.setattr(cross_validation, "MOST_ROWS", 20)
    torch.manual_seed(0)
    with torch.no_grad():
        _, name = save_dual_encoder("siglip", tmp_path / "model")
    for colour, word in zip(["red", "green", "blue"], WORDS[-3:], strict=True):
        for index in range(8):
            write(tmp_path / "data" / word / f"{index}.png", picture((word, index), colour))
    (samples,) = Catalogue(settings=CrossValidating()).targets([str(tmp_path / "data")], 0).values()
    store = Location.of(tmp_path / "stages")
    network = Import(store, resolve(str(name), samples)[0][0])
    data = Ingest(store, "data", samples, Codec.for_features(network.view, samples), 0)
    pooled = Features(network, data, "fp32", layers=True)
    layered = pooled.continue_with(MultiLayer(network, EVERY_LAYER))
    baseline = run(CrossValidation("a", Vectors(data, [pooled]), HeadSettings(), use_names=False))
    cv = run(CrossValidation("b", Vectors(data, [layered]), HeadSettings()))
    assert list(cv.names) == [0] and not baseline.names
    assert compare(cv.result, cv.result) == (0, 0)

    (vectors,) = weigh_parts([cv])
    stage = run(evaluate_candidate("b", cv, vectors, 0, [baseline, cv], [baseline, cv]))
    model = Representation.load(vectors.networks[0].folder)
    images = [picture("fresh", colour) for colour in ("red", "green", "blue")]
    features = model.embed([np.stack([model.preprocess.pixels(image)[0] for image in images])])
    classifier = load(stage)[0]
    assert [classifier.classes[i] for i in classifier.margins(features).argmax(1)] == WORDS[-3:]
    assert stage.rivals == [baseline] and stage.result.score > 85


def test_a_job_of_plain_probes_refuses_the_stacked_head(tmp_path):
    data = Ingest(Location.of(tmp_path), "data", ready_features(tmp_path, *gaussians(40)), None, 0)
    with pytest.raises(InputError, match="Choose svm or logistic"):
        Probe("dense", Vectors(data), HeadSettings(), 0)
