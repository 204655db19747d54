import itertools
import re
import shutil

import pytest
from mlflow import MlflowClient

from tests.helpers import class_folders, write
from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.tracking.datasets import DataSet, name_run
from univ_ray.tracking.runs import Tracker, _name
from univ_ray.tracking.store import Store, TrackingSettings

CURVE = [{"step": step, "loss": 1 / step} for step in range(1, 5)]


def test_an_interrupted_job_continues_its_run_and_a_changed_one_gets_another(tmp_path):
    out = tmp_path / "my runs"
    out.mkdir()

    def tracker(key, epochs):
        parameters = {"epochs": epochs, "classes": [f"class number {n}" for n in range(1000)]}
        return Tracker(TrackingSettings(), Location.of(out), "muldip", key, parameters)

    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    with pytest.raises(KeyboardInterrupt), tracker("a", 1) as first:
        first.log_curve("net", "original", {}, CURVE[:2])
        (child,) = client.search_runs(["1"], f"tags.`mlflow.parentRunId` = '{first.run_id}'")
        assert (child.info.status, child.data.metrics) == ("RUNNING", {"loss": 0.5})
        raise KeyboardInterrupt
    assert client.get_run(first.run_id).info.status == "KILLED"

    with tracker("a", 1) as second:
        second.log_curve("net", "original", {}, CURVE, "FINISHED")
    assert second.run_id == first.run_id
    assert [m.step for m in client.get_metric_history(child.info.run_id, "loss")] == [1, 2, 3, 4]
    assert client.get_run(first.run_id).info.status == "FINISHED"

    with tracker("b", 2) as longer:
        assert client.get_run(longer.run_id).data.params["epochs"] == "2"
    assert longer.run_id != first.run_id


def test_the_same_name_with_other_labels_gives_another_run_name(tmp_path):
    def name(folder):
        catalogue = Catalogue()
        samples = catalogue.read(catalogue.listing(str(folder)))
        return name_run("fit", [DataSet("birds", "target", samples)], "birds")

    data = class_folders(tmp_path / "a/birds", ["red", "blue"], 3)
    before = name(data)
    assert re.fullmatch("fit birds #[0-9a-f]{6}", before)
    assert name(shutil.copytree(data, tmp_path / "b/birds")) == before
    (data / "red/0.png").rename(data / "blue/mended.png")
    assert name(data) != before


def test_two_jobs_may_create_the_experiment_at_once(tmp_path, monkeypatch):
    create = MlflowClient.create_experiment
    made = []

    def after_another(client, *arguments, **options):
        made.append(create(client, *arguments, **options))
        return create(client, *arguments, **options)

    monkeypatch.setattr(MlflowClient, "create_experiment", after_another)
    assert [Store(TrackingSettings(), Location.of(tmp_path)).experiment] == made


def test_names_become_valid_keys_and_stay_distinct():
    from mlflow.utils.validation import _validate_metric_name

    names = ["cat, tabby", "cat_ tabby", "acc@1", "acc#1", "../x", "a//b", "a/", "/a", "x" * 300]
    for name in names:
        _validate_metric_name(f"{_name(name)}/{_name(name)}")
    assert len(set(map(_name, names))) == len(names)
    assert _name("timm/resnet18.a1_in1k") == "timm/resnet18.a1_in1k"


def test_an_unusable_store_is_refused_without_showing_its_password(tmp_path):
    with pytest.raises(InputError, match=r"nosuch://me:\*\*\*@") as error:
        Tracker(
            TrackingSettings(uri="nosuch://me:secret@127.0.0.1/db"),
            Location.of(tmp_path),
            "job",
            "k",
            {},
        )
    assert "secret" not in str(error.value)


def interrupt_the_schema_upgrade(monkeypatch):
    """Stop MLflow halfway through the migrations that build a new database."""
    from alembic.runtime.migration import HeadMaintainer

    steps, finish_step = itertools.count(), HeadMaintainer.update_to_step

    def interrupted(self, step):
        if next(steps) == 3:
            raise KeyboardInterrupt
        finish_step(self, step)

    monkeypatch.setattr(HeadMaintainer, "update_to_step", interrupted)


def test_an_interrupted_creation_leaves_no_database(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_the_schema_upgrade(patch)
        Store(TrackingSettings(), Location.of(tmp_path))
    assert not list(tmp_path.rglob("*.db"))
    assert Store(TrackingSettings(), Location.of(tmp_path)).experiment == "1"


def test_a_half_made_database_is_made_again(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_the_schema_upgrade(patch)
        MlflowClient(f"sqlite:///{tmp_path}/half.db").search_experiments()
    shutil.copy(tmp_path / "half.db", tmp_path / "mlflow.db")
    monkeypatch.chdir(tmp_path)
    store = Store(TrackingSettings(), Location.of(tmp_path))
    assert store.client.create_run(store.experiment).info.experiment_id == "1"
    assert str(tmp_path) in store.client.get_experiment("0").artifact_location


def test_a_database_with_runs_or_a_file_that_is_none_is_never_replaced(tmp_path):
    store = Store(TrackingSettings(), Location.of(tmp_path))
    run = store.client.create_run(store.experiment).info.run_id
    assert Store(TrackingSettings(), Location.of(tmp_path)).client.get_run(run)

    notes = write(tmp_path / "other/mlflow.db", "my notes, which are no database")
    with pytest.raises(InputError, match="MLflow cannot use it"):
        Store(TrackingSettings(), Location.of(notes.parent))
    assert notes.read_text() == "my notes, which are no database"
