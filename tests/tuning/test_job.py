import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import yaml
from mlflow import MlflowClient

from tests.helpers import COLOURS, class_folders, feature_file, read_csv, scores, stages, until
from univ_ray.cli import main
from univ_ray.runtime import idle
from univ_ray.tuning import job as tune

pytestmark = pytest.mark.usefixtures("ray_session")


def search(root, *more, scrambled=False):
    """The given step is far too large, so there is something to find."""
    labels = np.arange(900) % 6
    labels[600:] = (labels[600:] + scrambled) % 6
    names = [f"class {label}" for label in labels]
    files = [root / f"{name}.parquet" for name in "ab"]
    for seed, file in enumerate(files):
        if not file.exists():
            feature_file(file, seed=seed, label=names)
    settings = [
        "methods=w-ovr",
        "probe.step=1e4",
        "probe.average=false",
        "probe.epochs=5",
        "search.over=[step,rho]",
    ]
    settings += ["search.trials=5", "search.concurrent=1", *more]
    return main(["tune", "--target", *map(str, files), "--out", str(root / "out"), *settings])


@pytest.fixture(scope="module")
def honest(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("honest")
    assert search(root) == 0
    return SimpleNamespace(out=root / "out", trials=read_csv(root / "out/trials.csv"))


def chosen(out):
    return yaml.safe_load((out / "best.yaml").read_text())["probe"]


def test_the_best_full_trial_is_chosen_tested_and_ready_to_run(honest):
    full = [trial for trial in honest.trials if trial["targets"] == "2"]
    best = max(full, key=lambda trial: float(trial["validation"]))
    assert chosen(honest.out)["rho"] == pytest.approx(float(best["probe.rho"]), rel=0.01)
    found = scores(honest.out)
    assert found["w-ovr-tuned", "a"] > found["w-ovr", "a"]

    before = stages(honest.out)
    assert main(["linear", "--config", str(honest.out / "best.yaml")]) == 0
    assert scores(honest.out / "best")["w-ovr", "a"] == found["w-ovr-tuned", "a"]
    assert stages(honest.out) == before


def test_trials_are_nested_runs_and_poor_ones_stop_early(honest):
    runs = MlflowClient(f"sqlite:///{honest.out}/mlflow.db").search_runs(["1"])
    runs = {run.info.run_name: run for run in runs}
    (parent,) = (run for name, run in runs.items() if name.startswith("tune "))
    assert {trial["targets"] for trial in honest.trials} == {"1", "2"}
    for trial in honest.trials:
        run = runs[f"trial {trial['trial']}"]
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert len(run.inputs.dataset_inputs) == 2
        assert run.info.status == ("FINISHED" if trial["targets"] == "2" else "KILLED")


def test_scrambled_test_labels_change_no_choice(honest, tmp_path, capfd):
    assert search(tmp_path, scrambled=True) == 0
    assert "detailed results" not in capfd.readouterr().out  # Tune's, in a folder that is gone
    assert read_csv(tmp_path / "out/trials.csv") == honest.trials
    assert chosen(tmp_path / "out") == chosen(honest.out)
    assert max(scores(tmp_path / "out").values()) < 20


def test_an_interrupted_search_keeps_its_trials_and_runs_the_rest(honest, tmp_path, monkeypatch):
    def interrupt(text, **_):
        if text.startswith("trial 1"):
            raise KeyboardInterrupt

    root = shutil.copytree(honest.out.parent, tmp_path / "copy")
    shutil.rmtree(root / "out/trials")
    with monkeypatch.context() as patch:
        patch.setattr(tune.terminal, "say", interrupt)
        assert search(root, "search.trials=2") == 130
    assert search(root, "search.trials=2") == 0
    first, second = read_csv(root / "out/trials.csv")
    assert first == honest.trials[0]
    assert second["probe.rho"] != first["probe.rho"]


@pytest.mark.slow
def test_concurrent_trials_on_two_cpus_share_their_stages(tmp_path):
    source, out = class_folders(tmp_path / "source", COLOURS, 20), tmp_path / "out"
    settings = ["image_size=16", "train.epochs=1", "methods=fsft", "search.trials=3"]
    # Trials that draw 0.1 have their network already; the others all need the same new one.
    settings += ["search.space.fsft.alpha=[0.1,0]", "search.over=lambda", "search.concurrent=2"]
    data = ["--source", str(source), "--target", str(source), "--out", str(out)]
    assert main(["tune", *data, *settings]) == 0
    trials = read_csv(out / "trials.csv")
    assert [trial["error"] for trial in trials] == [""] * 3
    rates = sorted(stage["inputs"]["kept_rate"] for stage in stages(out, "train").values())
    assert rates == [0, 0.1, 1]
    assert [trial["fsft.alpha"] for trial in trials].count("0") >= 2
    assert len(stages(out, "features")) == len(rates) - 1
    idle.release()  # The trials' worker groups must not keep their CPUs either.
    until(lambda: ray.available_resources().get("CPU") == 2)
