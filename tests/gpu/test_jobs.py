"""Every job that can use a GPU, through Ray, against the same job on CPUs."""

import shutil
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.helpers import (
    COLOURS,
    class_folders,
    download,
    feature_file,
    processes_named,
    read_csv,
    scores,
    small_model,
    stages,
    until,
    write,
)
from univ_ray.cli import main
from univ_ray.runtime import remote
from univ_ray.runtime.training import TrainingStage
from univ_ray.training.stage import Train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("two_gpus")]
SMALL = ["image_size=16", "train.width=24", "train.epochs=10"]


def run(*words):
    assert main(list(map(str, words))) == 0


def on_cpus(out, *words):
    """In this process and on the GPU run's shards, which saves the starts."""
    shutil.copytree(out.with_name("gpu") / "stages/ingest", out / "stages/ingest")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingStage, "needs_trainer", lambda *_: False)
        patch.setattr(remote, "_call_in_task", lambda _, call: call())
        run(*words, "--out", out, "resources={gpu: false, concurrent: 1}")
    return scores(out)


@pytest.fixture
def like_on_cpus(tmp_path, capsys):
    def compare(*words, above, within=5):
        run(*words, "--out", tmp_path / "gpu", "resources.concurrent=1")
        assert "with a GPU" in capsys.readouterr().err
        found = scores(tmp_path / "gpu")
        assert found == pytest.approx(on_cpus(tmp_path / "cpu", *words), abs=within)
        assert min(found.values()) > above
        return tmp_path / "gpu"

    return compare


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    photos = class_folders(root / "photos", COLOURS, 15)
    return SimpleNamespace(root=root, photos=photos, model=small_model(root / "model"))


def test_networks_train_at_once_and_outlive_a_lost_worker(weaves, tmp_path, capsys, monkeypatch):
    job = ["analyze", "--source", weaves / "source", "--target", weaves / "target", *SMALL]
    job += ["methods=[mucale]", "groupings=[original]"]
    out = tmp_path / "gpu"

    def held_at_a_checkpoint(work):
        """Neither training may end before the kill, however far one is ahead."""

        def wrapped(worker):
            import ray.train

            def checkpoint(state):
                type(worker).checkpoint(worker, state)
                if (tmp_path / "killed").exists():
                    return
                ray.train.get_all_reported_checkpoints()  # It waits until Ray Train has them.
                (tmp_path / f"held-{worker.folder.name}").touch()
                while not (tmp_path / "killed").exists():
                    time.sleep(0.1)

            worker.checkpoint = checkpoint
            return work(worker)

        return wrapped

    def kill_a_worker():
        try:
            until(lambda: len(list(tmp_path.glob("held-*"))) == 2)
            processes_named("ray::RayTrainWorker")[0].kill()
        finally:
            (tmp_path / "killed").touch()

    work = Train.work
    monkeypatch.setattr(Train, "work", lambda stage, plan: held_at_a_checkpoint(work(stage, plan)))
    threading.Thread(target=kill_a_worker, daemon=True).start()
    run(*job, "--out", out)
    assert "a worker was lost" in capsys.readouterr().err
    first, second = (stage["result"]["epochs"] for stage in stages(out, "train").values())
    assert max(first[0][0], second[0][0]) < min(first[-1][1], second[-1][1])
    assert scores(out) == pytest.approx(on_cpus(tmp_path / "cpu", *job), abs=5)
    assert min(scores(out).values()) > 90
    ours, theirs = (read_csv(tmp_path / side / "filters.csv") for side in ("gpu", "cpu"))
    matches = [[float(row["best_match"]) for row in rows] for rows in (ours, theirs)]
    assert matches[0] == pytest.approx(matches[1], abs=0.15)


def test_transfer(colours, like_on_cpus):
    fused = f"{colours.model}+fisher:words=2:size=24:dimensions=8"
    like_on_cpus("transfer", "--model", fused, "--target", colours.photos, above=80)


def test_fit_fine_tunes_on_two_gpus(weaves, tmp_path):
    job = ["fit", "--model", download(tmp_path / "model"), "--source", weaves / "source"]
    job += ["--target", weaves / "target", "--minutes", 600, "trials=0"]
    job += ["finetune={epochs: 12, learning_rate: 0.004}", "top.mix=1"]
    run(*job, "--out", tmp_path / "gpu", "resources.workers=2")
    trainings = stages(tmp_path / "gpu", "train").values()
    assert [training["result"]["workers"] for training in trainings] == [2]
    found = scores(tmp_path / "gpu")
    assert found["single", "target"] > found["model", "target"] + 10


def test_semantic(colours, like_on_cpus):
    boxes = write(colours.root / "boxes.csv", "image,x,y,w,h\nred/0.png,0,0,9,9\n")
    edges = "".join(f"{'warm' if rgb[0] > 99 else 'cold'},{c}\n" for c, rgb in COLOURS.items())
    is_a = write(colours.root / "is_a.csv", f"any,warm\nany,cold\n{edges}")
    data = ["--source", colours.photos, "--target", colours.photos, f"hierarchy.is_a={is_a}"]
    methods = f"methods=[topk,dcl,'clsf:boxes={boxes}']"
    like_on_cpus("semantic", "--model", colours.model, *data, methods, above=80)


def test_linear_averages_over_no_more_workers_than_its_key_says(tmp_path, like_on_cpus):
    file = feature_file(tmp_path / "rows.parquet", rows=3000)
    methods = "methods=[logistic,kshot,knn,w-ovr,war:pq=2]"
    out = like_on_cpus("linear", "--target", file, methods, above=50)
    assert {stage["result"]["workers"] for stage in stages(out, "descent").values()} == {1}


def test_zeroshot(tmp_path, like_on_cpus):
    rng, labels = np.random.default_rng(0), np.arange(960) % 24
    vectors = rng.random((24, 6))
    rows = vectors[labels] @ rng.normal(size=(6, 16)) + 0.1 * rng.normal(size=(960, 16))
    columns = {"label": [f"c{n}" for n in labels], "features": list(rows), "split": ["train"] * 960}
    file = feature_file(tmp_path / "rows.parquet", 960, **columns)
    lines = (f"c{n},{','.join(map(str, vector))}\n" for n, vector in enumerate(vectors))
    table = write(tmp_path / "a.csv", "class,a,b,c,d,e,f\n" + "".join(lines))
    settings = ["methods=[ale,ale:objective=ridge,dap]", "embedding.epochs=10", "shots=2"]
    settings += ["generalised=false", "draws=1", f"attributes={table}"]
    like_on_cpus("zeroshot", "--target", file, *settings, above=40, within=8)


def test_namrank(tmp_path, like_on_cpus):
    file = feature_file(tmp_path / "rows.parquet", 360, classes=12, noise=0.2)
    lines = (f"row {row},word{row % 12}\n" for row in range(360))
    captions = write(tmp_path / "captions.csv", "image,caption\n" + "".join(lines))
    small = "alignment={hidden: 32, width: 16, epochs: 6, batch_size: 24, learning_rate: 0.02}"
    settings = [f"captions={captions}", small, "methods=[namrank,infonce,two-way]"]
    like_on_cpus("namrank", "--target", file, *settings, above=15, within=8)


def test_tune(tmp_path, like_on_cpus):
    file = feature_file(tmp_path / "rows.parquet")
    settings = ["methods=svm", "search.over=lambda", "search.trials=2", "search.concurrent=1"]
    out = like_on_cpus("tune", "--target", file, *settings, above=60)
    assert [trial["error"] for trial in read_csv(out / "trials.csv")] == ["", ""]


def test_embed_on_two_gpus(colours, tmp_path):
    photos = class_folders(tmp_path / "photos", COLOURS, 90)
    write(photos / "red/broken.png", b"?")
    tables = []
    for gpu in (True, False):
        settings = [f"resources.gpu={gpu}", "precision=fp32"]
        run("embed", "--model", colours.model, photos, "--out", tmp_path / "f.parquet", *settings)
        tables.append(pq.read_table(tmp_path / "f.parquet").to_pydict())
    assert len(tables[0]["id"]) == 540
    assert tables[0]["id"] == tables[1]["id"]
    assert np.allclose(tables[0]["features"], tables[1]["features"], atol=1e-3)


def test_doctor_trains_on_both_gpus_and_leaves_nothing(tmp_path, capsys):
    run("doctor", "--out", tmp_path / "runs/a")
    assert "an all-reduce among 2 GPUs" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
