import pytest
from mlflow import MlflowClient

from univ_ray.errors import InputError
from univ_ray.storage import Location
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
