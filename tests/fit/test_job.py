"""`fit`, end to end. Budgets are tiny, huge or on a fake clock, so no test depends on speed."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from mlflow import MlflowClient

import univ_ray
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
from univ_ray.data.catalogue import Catalogue
from univ_ray.portfolio.data import FitData
from univ_ray.portfolio.settings import FitSettings
from univ_ray.portfolio.strategy import Strategy
from univ_ray.runtime import clock
from univ_ray.training.trainer import Trainer

TOP = "top={share: 0.95, epochs: 12, learning_rate: 0.002}"


def fit(*words):
    return main(["fit", *map(str, words), "resources.threads=1"])  # These networks are tiny.


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("fit")
    return SimpleNamespace(
        root=root,
        model=download(root / "start"),
        source=weave_folders(root / "source", WEAVES, 40),
        target=with_test_split(weave_folders(root / "weaves", ["rows", "columns", "plain"], 50)),
    )


def with_test_split(root):
    for file in sorted(root.glob("*/*.png")):
        split = "test" if int(file.stem) < 15 else "train"
        write(root / split / file.relative_to(root), file.read_bytes())
        file.unlink()
    for folder in root.iterdir():
        if folder.name not in ("train", "test"):
            folder.rmdir()
    return root


def journal_of(out):
    (file,) = out.glob("journal/*.json")
    return json.loads(file.read_text())


def accuracy_of(model, target, capsys):
    """Score the saved model's own predictions on the target's test images."""
    capsys.readouterr()
    assert main(["predict", "--model", str(model), "--top-k", "1", str(target)]) == 0
    labels = {row["id"]: row["label"] for row in read_csv(capsys.readouterr().out)}
    (samples,) = Catalogue().targets([str(target)], 0).values()
    tested = samples.table["id"].filter(samples.splits() == "test").to_pylist()
    return 100 * np.mean([f"/{labels[name]}/" in name for name in tested])


def test_it_leaves_the_best_so_far_and_goes_on_with_more_minutes(no_ray, data, monkeypatch, capsys):
    out = data.root / "out"
    job = ["--model", data.model, "--source", data.source, "--target", data.target, "--out", out]
    job += [TOP, "trials=0", "precision=fp32"]  # the same arithmetic on every CPU
    assert fit(*job, "--minutes", 0.001) == 0
    assert len(set(scores(out).values())) == 1
    assert "with more --minutes" in capsys.readouterr().out
    assert not stages(out, "top")

    def interrupt_after_a_tuning(self, left):
        if self.leaderboard.best_fine_tuned and "blocks fine-tuned" in (
            out / "report.html"
        ).read_text("utf-8"):
            raise KeyboardInterrupt
        return original(self, left)

    original = Strategy.next_step
    with monkeypatch.context() as patch:
        patch.setattr("univ_ray.portfolio.job._CLOSING_SECONDS", -1000)  # No step counts as short.
        patch.setattr(Strategy, "next_step", interrupt_after_a_tuning)
        assert fit(*job, "--minutes", 600) == 130
    so_far = scores(out)
    assert so_far["single", "weaves"] > so_far["start", "weaves"] + 10
    assert accuracy_of(out / "models/single", data.target, capsys) == pytest.approx(
        so_far["single", "weaves"], abs=1e-3
    )

    before = stages(out)
    assert fit(*job, "--minutes", 600) == 0
    after = stages(out)
    assert before.items() < after.items()
    assert len(stages(out, "top")) == 1
    assert fit(*job, "--minutes", 600) == 0
    assert stages(out) == after

    found = scores(out)
    assert [method for method, _ in found] == ["start", "single", "fitted"]
    assert accuracy_of(out / "models/fitted", data.target, capsys) == pytest.approx(
        found["fitted", "weaves"], abs=1e-3
    )
    start, single, fitted = read_csv(out / "universality.csv")
    assert all(start[cost] == single[cost] for cost in ("width", "multiply_adds"))
    model, preprocess = univ_ray.load(out / "models/fitted")
    assert model(preprocess(data.target / "test/rows/0.png")[None]).shape == (
        1,
        int(fitted["width"]),
    )
    page = (out / "report.html").read_text("utf-8")
    assert "points over the frozen start" in page
    assert "so the targets measure transfer" in page
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    last, *_ = client.search_runs(["1"], "run_name LIKE 'fit %'")
    children = client.search_runs(["1"], f"tags.mlflow.parentRunId = '{last.info.run_id}'")
    logged = {run.data.params.get("candidate") for run in children}
    assert {row["candidate"] for row in read_csv(out / "candidates.csv")} < logged


def test_test_labels_change_no_choice_and_a_useless_source_gives_the_baseline_back(
    no_ray, data, tmp_path
):
    noise = tmp_path / "noise"
    for index, file in enumerate(sorted(data.source.glob("*/*.png"))):
        write(noise / "ab"[index % 2] / f"{index}.png", file.read_bytes())
    tables = []
    for shift in (0, 1):
        target = class_folders(tmp_path / f"{shift}/colours/train", list(COLOURS)[:3], 20).parent
        class_folders(target / "test", list(COLOURS)[:3], 5)
        if shift:
            for old, new in [("red", "spare"), ("green", "red"), ("spare", "green")]:
                (target / "test" / old).rename(target / "test" / new)
        out = tmp_path / f"{shift}/out"
        job = ["--model", data.model, "--source", noise, "--target", target, "--out", out]
        assert fit(*job, "--minutes", 600, TOP, "trials=0") == 0
        tables.append(
            [{**row, "minutes": "", "ms": ""} for row in read_csv(out / "candidates.csv")]
        )
        weights = [out / f"models/{name}/network-0.safetensors" for name in ("start", "single")]
        assert weights[0].read_bytes() == weights[1].read_bytes()
        assert "the pretrained model itself" in (out / "report.html").read_text("utf-8")
    assert tables[0] == tables[1]
    assert any("tuned" in row["candidate"] for row in tables[0])
    assert scores(out)["start", "colours"] < 50


def test_without_a_source_it_tunes_a_transformer_on_multi_label_targets_too(no_ray, data, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.Dinov2Config(**sizes, image_size=24, patch_size=4)
    transformers.Dinov2Model(config).save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 24, "width": 24}).save_pretrained(
        tmp_path / "vit"
    )
    files = sorted(class_folders(tmp_path / "photos", COLOURS, 20).glob("*/*.png"))
    lit = {
        name: [c for c, v in zip("rgb", rgb, strict=True) if v > 99]
        for name, rgb in COLOURS.items()
    }
    lines = (json.dumps({"path": str(file), "label": lit[file.parent.name]}) for file in files)
    channels = write(tmp_path / "channels.jsonl", "\n".join(lines))
    out = tmp_path / "out"
    found = univ_ray.run(
        "fit",
        models=[f"{tmp_path / 'vit'}@16", data.model],
        targets=[weave_folders(tmp_path / "weaves", ["rows", "columns", "plain"], 50), channels],
        out=out,
        minutes=600,
        trials=0,
        seeds=[0, 1],
        resources={"threads": 1},
        top={"share": 0.95, "epochs": 12, "learning_rate": 0.002},
    )
    reference, *others = found
    assert others == ["start", "single", "fitted"]
    assert found["fitted"]["weaves"] > found[reference]["weaves"] + 10
    assert found["fitted"]["channels"] > 90
    candidates = " ".join(row["candidate"] for row in read_csv(out / "candidates.csv"))
    assert "mirrored" in candidates
    summary = json.loads((out / "summary.json").read_text())["targets"]
    assert (summary["weaves"]["labels"], summary["channels"]["labels"]) == (150, 120)
    curves = [top["result"]["curve"] for top in stages(out, "top").values()]
    assert len(curves) == 2
    assert max(curve[-1]["loss"] for curve in curves) < min(curve[0]["loss"] for curve in curves)
    page = (out / "report.html").read_text("utf-8")
    assert "training splits are the sources" in page and "mNRG" in page


def test_a_long_budget_tries_clusters_against_a_control(no_ray, data, tmp_path):
    many = tmp_path / "many"
    shutil.copytree(data.source, many)
    class_folders(many, COLOURS, 10)
    out = tmp_path / "out"
    job = ["--model", data.model, "--source", many, data.source, "--target", data.target]
    assert fit(*job, "--out", out, "--minutes", 600, TOP) == 0
    rows = read_csv(out / "candidates.csv")
    assert any("on 2 clusters" in row["candidate"] for row in rows)
    assert any("control" in row["note"] for row in rows)


def test_a_deadline_keeps_the_best_so_far_and_a_later_run_resumes_from_the_checkpoint(
    no_ray, data, tmp_path, monkeypatch, capsys
):
    """On this clock a training step takes a minute, and nothing else takes any time."""
    steps = []
    train_step = Trainer.train_step

    def timed_step(trainer, batch):
        steps.append(trainer.step)
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", timed_step)
    monkeypatch.setattr(clock, "now", lambda: 1e9 + 60 * len(steps))
    monkeypatch.setattr("univ_ray.runtime.worker.CHECKPOINT_GAP_SECONDS", 0)
    job = ["--model", data.model, "--source", data.source, "--target", data.target]
    job += [TOP, "trials=0", "precision=fp32", "--out"]
    out, undisturbed = tmp_path / "out", tmp_path / "undisturbed"

    assert fit(*job, out, "--minutes", 22) == 0
    assert "the time is up" in capsys.readouterr().err
    assert steps == list(range(23))  # of 12 epochs of 5 steps
    assert not stages(out, "top")
    so_far = scores(out)
    assert so_far["single", "weaves"] == so_far["start", "weaves"]
    assert so_far["fitted", "weaves"] > so_far["start", "weaves"] + 10
    assert accuracy_of(out / "models/fitted", data.target, capsys) == pytest.approx(
        so_far["fitted", "weaves"], abs=1e-3
    )

    assert fit(*job, out, "--minutes", 22) == 0  # The budget is spent.
    assert len(steps) == 23

    assert fit(*job, out, "--minutes", 600) == 0
    assert steps[23:] == list(range(20, 60))
    assert journal_of(out)["seconds"] == 60 * 63
    assert scores(out)["single", "weaves"] > so_far["single", "weaves"] + 10

    assert fit(*job, undisturbed, "--minutes", 600) == 0
    weights = [folder / "models/single/network-0.safetensors" for folder in (out, undisturbed)]
    assert weights[0].read_bytes() == weights[1].read_bytes()


def test_a_journal_outlives_the_loss_of_its_cheap_stages(no_ray, data, tmp_path):
    """With no time left to choose anything anew, its candidates are still all there."""
    job = ["--model", data.model, "--source", data.source, "--target", data.target]
    job += ["--out", tmp_path, TOP, "trials=0"]
    assert fit(*job, "--minutes", 600) == 0
    before = scores(tmp_path), journal_of(tmp_path)["entries"], stages(tmp_path, "top")
    for kind in {marker["kind"] for marker in stages(tmp_path).values()}:
        if kind not in ("import", "ingest", "cut", "pass", "top"):
            shutil.rmtree(tmp_path / "stages" / kind)
    assert fit(*job, "--minutes", 0.001) == 0
    assert (scores(tmp_path), journal_of(tmp_path)["entries"], stages(tmp_path, "top")) == before

    shutil.rmtree(tmp_path / "stages/top")
    assert fit(*job, "--minutes", 0.001) == 0
    assert journal_of(tmp_path)["entries"] == before[1][:2]  # the baseline, and its every layer


def test_with_little_room_for_activations_it_samples_the_source(no_ray, data, tmp_path):
    job = ["--model", data.model, "--source", data.source, "--target", data.target]
    assert fit(*job, "--out", tmp_path, TOP, "trials=0", "trunk_gb=0.0001", "--minutes", 600) == 0
    (tuned, *_) = (
        r["candidate"] for r in read_csv(tmp_path / "candidates.csv") if "tuned" in r["candidate"]
    )
    assert "160 images" not in tuned  # There is no room for them all, nor for the target's.
    assert not stages(tmp_path, "toppass")


def test_a_dry_run_estimates_and_writes_nothing(here, data, capsys):
    job = ["--model", data.model, "--source", data.source, "--target", data.target, "--out", "out"]
    assert fit(*job, "--minutes", 60, "--dry-run") == 0
    assert "top blocks fine-tuned (160 images" in capsys.readouterr().out
    assert fit(*job, "--minutes", 0.1, "--dry-run") == 0
    assert "over the budget" in capsys.readouterr().out
    assert not (here / "out").exists()


def test_sources_share_the_images_and_lose_what_a_target_holds_out(data):
    settings = FitSettings(sources=[data.source, data.target], targets=data.target)
    found = FitData(settings, Catalogue())
    trained = found.sources["weaves"].table["id"].to_pylist()
    target = found.targets["weaves"]
    assert trained == target.table["id"].filter(target.splits() == "train").to_pylist()
    assert found.seen == ["weaves"]
    assert found.counts(100) == {"source": 50, "weaves": 50}
    assert found.counts(220) == {"source": 220 - len(trained), "weaves": len(trained)}
    few, more = (set(found.sample("source", n).table["id"].to_pylist()) for n in (60, 120))
    assert len(few) == 60
    assert few < more


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--source", "missing"], "missing"),
        (["--source", "data/red"], "data/red"),
        (["--model", "fisher"], "plain networks"),
        (["minutes=0"], "greater than 0"),
        (["top.mixx=1"], "Did you mean 'top.mix'"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(here, capsys, words, cause):
    assert fit("--target", "data", *words) == 2
    assert cause in capsys.readouterr().err
