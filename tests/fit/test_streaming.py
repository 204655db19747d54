"""`fit`'s fine-tuning from pixels: what it plans for a cluster, its search and its branches."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.helpers import (
    COLOURS,
    WEAVES,
    class_folders,
    download,
    read_csv,
    scores,
    stages,
    weave_folders,
    write,
)
from univ_ray.cli import main
from univ_ray.portfolio.hardware import Hardware
from univ_ray.portfolio.search import choose_values
from univ_ray.runtime import clock
from univ_ray.runtime.search import Trial
from univ_ray.training.trainer import Trainer


def fit(*words):
    return main(["fit", *map(str, words), "resources.threads=1"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("streaming")
    many = class_folders(weave_folders(root / "many", WEAVES, 40), COLOURS, 30)
    kinds = [f"{name},weave\n" for name in WEAVES] + [f"{name},colour\n" for name in COLOURS]
    return SimpleNamespace(
        model=download(root / "start"),
        weaves=weave_folders(root / "weaves", WEAVES, 50),
        many=many,
        groups=write(root / "groups.csv", "class,group\n" + "".join(kinds)),
    )


def test_it_trains_for_the_time_that_is_left_and_longer_with_more(
    no_ray, data, tmp_path, monkeypatch
):
    """On this clock a training step takes a second, and nothing else takes any time."""
    steps, train_step = [], Trainer.train_step

    def timed_step(trainer, batch):
        steps.append(trainer.step)
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", timed_step)
    monkeypatch.setattr("univ_ray.portfolio.leaderboard._SOLVED_LOSS", 0)
    monkeypatch.setattr(clock, "now", lambda: 1e9 + len(steps))
    job = ["--model", data.model, "--target", data.weaves, "--out", tmp_path, "trials=0"]
    job += ["finetune={depth: all, epochs: 100, learning_rate: 0.004}"]
    assert fit(*job, "--minutes", 1.5) == 0
    (training,) = stages(tmp_path, "train").values()
    assert 40 < len(steps) < 90
    assert training["result"]["curve"][-1]["progress"] == 1
    assert scores(tmp_path)["single", "weaves"] > scores(tmp_path)["start", "weaves"] + 10
    summary = json.loads((tmp_path / "summary.json").read_text())["targets"]["weaves"]
    assert summary["labels"] == 200
    assert 100 < summary["tuned_on"] < 160  # The others score it.

    assert fit(*job, "--minutes", 600) == 0
    epochs = [each["result"]["curve"][-1]["epoch"] for each in stages(tmp_path, "train").values()]
    assert max(epochs) == 100 > min(epochs)


@pytest.mark.parametrize(
    "where", ["no_ray", pytest.param("ray_session", marks=[pytest.mark.slow, pytest.mark.ray])]
)
def test_it_searches_first_and_then_fuses_branches_beside_a_control(
    request, where, data, tmp_path, capsys
):
    request.getfixturevalue(where)
    job = ["--model", data.model, "--source", data.many, "--target", data.weaves, "--out", tmp_path]
    job += ["finetune={depth: all, epochs: 8}", f"hierarchy.groups={data.groups}", "trials=2"]
    assert fit(*job, "top.mix=1", "--minutes", 600) == 0
    log = capsys.readouterr().err
    assert log.index("searching rate_factor, flip: 2 trials") < log.index("after 2 trials")
    assert "ended early" not in log
    rows = read_csv(tmp_path / "candidates.csv")
    (fused,) = (row["candidate"] for row in rows if "clusters" in row["candidate"])
    (control,) = (row["candidate"] for row in rows if "control" in row["note"])
    assert "the categorical grouping" in fused
    assert fused.count("fine-tuned") == control.count("fine-tuned") == 3


def test_a_trial_must_clearly_beat_the_defaults():
    defaults = {"rate_factor": 1.0}
    trials = [Trial(defaults, [1, 5]), Trial({"rate_factor": 2.0}, [9]), Trial({}, error="lost")]
    assert choose_values([*trials, Trial({"rate_factor": 3.0}, [2, 5.5])], defaults) == {}
    better = Trial({"rate_factor": 0.5}, [2, 7])
    assert choose_values([*trials, better], defaults) == better.values


def test_a_dry_run_for_eight_gpus_uses_them_and_all_the_images(here, data, monkeypatch, capsys):
    gpus = Hardware(8, True, 1e8)
    monkeypatch.setattr(Hardware, "preview", lambda *_: gpus)
    job = ["--model", data.model, "--source", data.many, "--target", data.weaves, "--dry-run"]
    assert fit(*job, "--minutes", 600, "finetune.batch_size=256") == 0
    plan = " ".join(capsys.readouterr().out.split())
    assert "streams all 340 training images through 3 networks side by side, on 8 of 8 GPUs" in plan
    assert "clusters: 16 trials" in plan

    gpus = replace(gpus, rate=1e6)
    assert fit(*job, "--minutes", 150, "finetune.batch_size=256", "trials=0") == 0
    assert "through one network, on 8 of 8 GPUs" in " ".join(capsys.readouterr().out.split())
