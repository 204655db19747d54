"""Every built-in method, trained, analysed and scored in one real job."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mlflow import MlflowClient

import univ_ray
from tests.helpers import (
    WEAVES,
    class_folders,
    download,
    picture,
    read_csv,
    scores,
    stages,
    weave_folders,
    write,
)
from univ_ray.cli import main
from univ_ray.muldip.recipes import built_in_recipes
from univ_ray.training.stage import Train

# `names` needs a sentence encoder; the other two differ from `categorical` only in their table.
# The fine-tunings need a pretrained network, and have tests of their own.
LEFT_OUT = ("names", "superordinate", "hierarchical", "top", "merged-tops", "merged-tops-control")
METHODS = [m for m in built_in_recipes() if m not in LEFT_OUT and "finetuned" not in m]
ADDED = ["cyan", "pink"]


@pytest.fixture(scope="module")
def job(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("methods")
    table = "rows,a\nchecks,a\ncolumns,b\nplain,b\ncyan,pale\npink,pale\n"
    groups = write(root / "g.csv", table)
    extra = class_folders(weave_folders(root / "extra", ["rows", "columns"], 20), ADDED, 20)
    arguments = [
        *("--source", weave_folders(root / "source", WEAVES, 40)),
        *("--target", weave_folders(root / "target", ["rows", "columns", "plain"], 50)),
        *("--out", root / "out", f"extra={extra}"),
        *(f"hierarchy.groups={groups}", f"hierarchy.extra_groups={groups}"),
        *("image_size=16", "train.epochs=4", "train.width=24", "groupings=[categorical]"),
    ]
    arguments = [str(argument) for argument in arguments]
    with pytest.MonkeyPatch.context() as patch:
        # Starting a trainer takes far longer than these networks train.
        patch.setattr(Train, "is_brief", True)
        assert main(["muldip", *arguments, f"methods=[{','.join(METHODS)}]"]) == 0
        every = scores(root / "out"), read_csv(root / "out/universality.csv")
        models = {m: univ_ray.load(root / "out/models" / m)[0] for m in METHODS}
        trained = list(stages(root / "out", "train").values())
        idle = [f"out={root / 'idle'}", "train.learning_rate=1e-12", "methods=[]"]
        assert main(["muldip", *arguments, *idle]) == 0
        assert main(["analyze", *arguments, "seeds=[0,1]"]) == 0
    return SimpleNamespace(
        out=root / "out", scores=every[0], table=every[1], models=models, trained=trained
    )


def test_every_method_transfers_and_its_model_is_as_wide_as_reported(job):
    assert [method for method, _ in job.scores] == METHODS
    (untrained,) = scores(job.out.with_name("idle")).values()
    assert min(job.scores.values()) > untrained + 15
    # A read-out finds the weaves in untrained layers too, so the networks are held to their tasks.
    assert np.median([stage["result"]["curve"][-1]["val_top1"] for stage in job.trained]) > 90
    for row in job.table:
        model = job.models[row["method"]]
        assert model(model.preprocess(picture(0))[None]).shape == (1, int(row["width"]))


def test_tuned_tops_stand_beside_their_download_at_its_cost(job, monkeypatch):
    monkeypatch.setattr(Train, "is_brief", True)
    root = job.out.parent
    settings = {"source": root / "source", "targets": root / "target", "out": root / "tops"}
    train = {"backbone": download(root / "download"), "pretrained": True, "epochs": 1}
    top = {"share": 0.95, "epochs": 12, "learning_rate": 0.002, "mix": 0.8}
    found = univ_ray.run("muldip", **settings, train=train, top=top, methods=LEFT_OUT[3:])
    assert list(found) == ["download", "reference", *LEFT_OUT[3:]]
    assert all(found[name]["target"] > found["download"]["target"] + 10 for name in LEFT_OUT[3:])
    rows = read_csv(root / "tops/universality.csv")
    assert len({(r["width"], r["multiply_adds"]) for r in rows if r["method"] != "reference"}) == 1
    assert len(stages(root / "tops", "top")) == 3
    assert "points over the frozen download" in (root / "tops/report.html").read_text("utf-8")


def test_widths_and_costs(job):
    rows = {row.pop("method"): {k: float(v) for k, v in row.items()} for row in job.table}
    widths = {m: rows[m]["width"] for m in ("muldip", "splitting", "growbrain", "distilled")}
    assert widths == {"muldip": 24, "splitting": 48, "growbrain": 36, "distilled": 24}
    one = rows["reference"]
    assert rows["mucale"]["parameters"] == 2 * one["parameters"]
    assert rows["readout"]["multiply_adds"] == 2 * one["multiply_adds"]
    assert rows["distilled"]["multiply_adds"] < 2.1 * one["multiply_adds"]
    assert rows["fsft"]["training_seconds"] > one["training_seconds"] > 0


def test_frozen_layers_stay_and_the_others_move(job):
    def first_layer(method):
        return job.models[method].networks[0].backbone[0].weight

    assert torch.equal(first_layer("frozen"), first_layer("reference"))
    moved = [(first_layer(m) - first_layer("reference")).norm() for m in ("fsft", "sft")]
    assert 0 < moved[0] < moved[1]


def test_problems_have_the_classes_that_they_should(job):
    groups = [stage["result"]["groups"] for stage in stages(job.out, "problem").values()]
    assert sorted([*WEAVES, *ADDED]) in groups
    assert ["checks", "columns", "pale (added)", "plain", "rows"] in groups
    assert [f"{name} {n}" for name in sorted(WEAVES) for n in (1, 2, 3)] in groups
    rows = sorted(
        sum(p[3] for p in s["result"]["shards"]) for s in stages(job.out, "subset").values()
    )
    assert rows == [60, 80, 80]  # three of the pool's four classes, and the source's halves


def test_scores_are_means_over_seeds_within_their_intervals(job):
    by_seed = [r for r in read_csv(job.out / "seeds.csv") if r["metric"] == "accuracy"]
    for row in read_csv(job.out / "intervals.csv"):
        own = {r["seed"]: float(r["score"]) for r in by_seed if r["method"] == row["method"]}
        assert list(own) == ["0", "1"]
        assert float(row["score"]) == pytest.approx(np.mean(list(own.values())), abs=1e-3)
        assert float(row["low"]) <= float(row["score"]) <= float(row["high"])


def test_the_report_shows_ties_groups_and_filters(job):
    page = (job.out / "report.html").read_text("utf-8")
    assert "cannot be told apart" in page
    assert "categorical: 4 classes in 2 groups" in page
    rows = read_csv(job.out / "filters.csv")
    assert {row["network"] for row in rows} == {"second seed (control)", "categorical, seed 0"}
    assert all(0.3 < float(row["best_match"]) < 1 for row in rows)
    client = MlflowClient(f"sqlite:///{job.out}/mlflow.db")
    (run,) = client.search_runs(["1"], "run_name LIKE 'analyze %'")
    assert len(client.list_artifacts(run.info.run_id, "pictures")) == 6
