"""One real job on small data, and all that can be done with what it leaves."""

import base64
import html
import itertools
import shutil
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import requests
import safetensors.numpy
import torch
from mlflow import MlflowClient

import univ_ray
from tests.helpers import (
    COLOURS,
    Server,
    class_folders,
    free_port,
    picture,
    read_csv,
    scores,
    stages,
    stop,
    until,
    write,
)
from tests.pretrained import RESNET, needs
from univ_ray.cli import main
from univ_ray.runtime.checkpoints import last_checkpoint
from univ_ray.storage import Location

ODD_TARGET, ODD_CLASS = "=cat, tabby@1 <b>$x$", "=<i>red"
METHODS = ["reference", "ensemble", "muldip"]


@pytest.fixture(scope="module")
def job(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("job")
    source = class_folders(root / "source", COLOURS, 100, noise=60)
    target = class_folders(root / ODD_TARGET, ["red", "pink", "yellow"], 30, noise=90)
    (target / "red").rename(target / ODD_CLASS)
    write(target / "pink/<script>.png", b"")
    names = [f"{colour}/{index}.png" for colour in COLOURS for index in range(10)]
    tags = (
        ";".join(c for c, v in zip("rgb", COLOURS[n.split("/")[0]], strict=True) if v > 99)
        for n in names
    )
    manifest = write(
        root / "tags.csv", "".join(f"source/{n},{t}\n" for n, t in zip(names, tags, strict=True))
    )

    common = [
        "muldip",
        "--source",
        str(source),
        "image_size=16",
        "train.epochs=6",
        "train.width=33",
    ]
    out = root / "out"
    arguments = [*common, "--target", str(target), "--target", str(manifest), "--out", str(out)]
    assert main(arguments) == 0
    return SimpleNamespace(
        **locals(), model=out / "models/muldip", uri=f"sqlite:///{out}/mlflow.db"
    )


def test_the_tables(job):
    rows = read_csv(job.out / "scores.csv")
    targets = [(f"'{ODD_TARGET}", "accuracy"), ("tags", "map")]
    assert [(r["method"], r["target"], r["metric"]) for r in rows] == [
        (method, *target) for method in METHODS for target in targets
    ]
    assert all(60 < float(row["score"]) <= 100 for row in rows)
    assert [row["path"] for row in read_csv(job.out / "skipped.csv")] == ["pink/<script>.png"]


def test_score_recomputes_the_universality_table(job, capsys):
    assert main(["score", str(job.out / "scores.csv"), "--reference", "reference"]) == 0
    again, written = read_csv(capsys.readouterr().out), read_csv(job.out / "universality.csv")
    assert [row.pop("method") for row in written] == [row.pop("method") for row in again] == METHODS
    for ours, theirs in zip(again, written, strict=True):
        assert list(map(float, ours.values())) == pytest.approx(
            [float(theirs[name]) for name in ours], 1e-3, 0.1
        )


def test_the_report_is_self_contained_and_keeps_names_as_text(job):
    page = (job.out / "report.html").read_text("utf-8")
    assert html.escape(ODD_TARGET) in page
    assert "<script" not in page
    assert page.count('src="data:image/') == page.count("src=") >= 3
    assert "href=" not in page


def test_networks_trained_at_the_same_time_and_each_once(job):
    trained = stages(job.out, "train").values()
    assert len(trained) == 5  # The reference is also the first of the ensemble and of muldip.
    assert all(stage["result"]["curve"][-1]["val_top1"] > 80 for stage in trained)
    epochs = [stage["result"]["epochs"] for stage in trained]
    assert any(
        max(one[0], other[0]) < min(one[1], other[1])
        for first, second in itertools.combinations(epochs, 2)
        for one, other in itertools.product(first, second)
    )
    # Four networks on two targets, and the reference on the source for clustering.
    assert len(stages(job.out, "features")) == 4 * 2 + 1


def test_muldip_is_as_wide_as_one_network_and_each_part_is_normalised(job):
    widths = {
        m: [n.width for n in univ_ray.load(job.out / "models" / m)[0].networks] for m in METHODS
    }
    assert widths == {"reference": [33], "ensemble": [33, 33], "muldip": [17, 16]}
    model, preprocess = univ_ray.load(job.model)
    features = model(preprocess(picture(1))[None])[0].detach()
    assert features[:17].max() == features[17:].max() == 1


def test_fsft_starts_from_the_trained_network_and_the_ensemble_does_not(job):
    def first_layer(method, index):
        file = job.out / f"models/{method}/network-{index}.safetensors"
        return safetensors.numpy.load_file(file)["backbone.0.weight"].ravel()

    reference = first_layer("reference", 0)
    assert 0.9 < np.corrcoef(reference, first_layer("muldip", 0))[0, 1] < 1 - 1e-6
    assert np.corrcoef(reference, first_layer("ensemble", 1))[0, 1] < 0.5


def test_mlflow_has_the_runs_curves_and_scores(job):
    client = MlflowClient(job.uri)
    runs = {run.info.run_name: run for run in client.search_runs(["1"])}
    parent = runs.pop(next(name for name in runs if name.endswith("(out)")))
    (trained_on,) = runs["train original"].inputs.dataset_inputs
    assert (trained_on.dataset.name, trained_on.tags[0].value) == (job.source.name, "training")
    assert {run.data.tags["mlflow.parentRunId"] for run in runs.values()} == {parent.info.run_id}
    assert {run.info.status for run in [parent, *runs.values()]} == {"FINISHED"}
    assert parent.data.params["train.epochs"] == "6"
    assert parent.data.params["version.torch"] in torch.__version__
    assert len(client.get_metric_history(runs["train clustering"].info.run_id, "val_top1")) == 6
    for method in METHODS:
        logged = runs[method].data.metrics["tags/map"]
        assert logged == pytest.approx(scores(job.out)[method, "tags"], abs=1e-3)
    assert "report.html" in [file.path for file in client.list_artifacts(parent.info.run_id)]


def test_a_registered_model_answers_image_requests_in_another_process(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", job.uri)
    client = MlflowClient()
    (logged,) = client.search_logged_models(["1"], "name = 'muldip'")
    client.create_registered_model("fused")
    client.create_model_version("fused", logged.artifact_location, model_id=logged.model_id)
    port = free_port()
    monkeypatch.setenv("PATH", sys.executable.rpartition("/")[0], prepend=":")
    serve = f"mlflow models serve -m models:/fused/1 --env-manager local -h 127.0.0.1 -p {port}"
    files = [job.source / "red/0.png", job.source / "blue/0.png"]
    records = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
    with Server(serve.split(), port, cwd=job.root):
        url = f"http://127.0.0.1:{port}/invocations"
        answer = requests.post(url, json={"dataframe_records": records}, timeout=120).json()
    model, preprocess = univ_ray.load(job.model)
    expected = model(torch.stack([preprocess(file) for file in files])).detach()
    assert np.allclose(answer["predictions"], expected, atol=1e-4)


def test_a_second_run_reuses_everything_without_ray(job):
    before = stages(job.out), scores(job.out)
    code = "import sys; from univ_ray.cli import main; sys.exit(main() or 'ray' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, *job.arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "0 stages to run" in done.stderr
    assert f"univ-ray browse {job.out}" in done.stdout
    assert (stages(job.out), scores(job.out)) == before


def test_changing_one_target_computes_only_that_target(job, tmp_path):
    shutil.copytree(job.out / "stages", tmp_path / "out/stages")
    changed = shutil.copytree(job.target, tmp_path / "changed")
    write(changed / "pink/new.png", picture("new", "pink"))
    before = stages(tmp_path / "out")
    targets = ["--target", str(changed), str(job.manifest)]
    assert main([*job.common, *targets, "--out", str(tmp_path / "out"), "methods=[muldip]"]) == 0
    new = [s["kind"] for path, s in stages(tmp_path / "out").items() if before.get(path) != s]
    assert sorted(new) == ["features"] * 3 + ["ingest"] + ["probe"] * 2


@pytest.mark.slow
def test_a_killed_job_resumes_from_its_checkpoint_and_ends_the_same(job, tmp_path):
    """The command itself, with its own Ray, which must listen on loopback only."""
    arguments = [*job.common, "--target", str(job.manifest), "--out", str(tmp_path)]
    # One thread, as in the undisturbed run: sums depend on how they are split.
    arguments += ["methods=[reference]", "resources.threads=1"]
    process = subprocess.Popen([sys.executable, "-m", "univ_ray", *arguments, "resources.cpus=1"])
    try:
        store, deadline = Location.of(tmp_path / "stages"), time.monotonic() + 240
        while not any(
            last_checkpoint(store, folder.name) for folder in (store / "train").children()
        ):
            assert process.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.02)
        family = psutil.Process(process.pid).children(recursive=True)
        sockets = [connection for each in family for connection in each.net_connections()]
    finally:
        stop(process)
    killed_at = time.time()
    listening = {each.laddr.ip for each in sockets if each.status == "LISTEN"}
    assert listening
    assert listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert not stages(tmp_path, "train")

    assert main(arguments) == 0
    (stage,) = stages(tmp_path, "train").values()
    assert stage["result"]["epochs"][0][1] < killed_at < stage["result"]["epochs"][-1][0]
    weights = "models/reference/network-0.safetensors"
    assert (tmp_path / weights).read_bytes() == (job.out / weights).read_bytes()
    runs = MlflowClient(f"sqlite:///{tmp_path}/mlflow.db").search_runs(["1"])
    assert [run.info.status for run in runs] == ["FINISHED"] * 3


@pytest.mark.slow
def test_sigterm_ends_a_job_as_ctrl_c_does(job, tmp_path):
    arguments = [*job.common, "--target", job.manifest, "--out", tmp_path, "train.epochs=10000"]
    command = [sys.executable, "-m", "univ_ray", *arguments, "methods=[reference]"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    try:
        until(lambda: list(tmp_path.glob("stages/train/*/progress.json")))
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        errors = process.communicate(timeout=120)[1]
        until(lambda: not any(p.is_running() and p.status() != "zombie" for p in family))
    finally:
        stop(process)
    assert process.returncode == 130, errors
    assert errors.endswith("interrupted. Finished work is kept.\n")
    assert "SIGTERM" not in errors
    assert "Traceback" not in errors


def test_transfer_scores_saved_models_as_the_job_did(job, tmp_path):
    models = [str(job.out / "models" / name) for name in ("reference", "muldip")]
    arguments = [
        "--model",
        *models,
        "+".join(models),
        "--target",
        str(job.manifest),
        str(job.target),
    ]
    assert main(["transfer", *arguments, "--out", str(tmp_path)]) == 0
    found, expected = scores(tmp_path), scores(job.out)
    assert all(found[key] == score for key, score in expected.items() if key[0] != "ensemble")
    assert univ_ray.load(tmp_path / "models/reference+muldip")[0].width == 66
    assert len(stages(tmp_path, "features")) == 3 * 2


@pytest.mark.slow
@needs(RESNET)
def test_muldip_starts_from_pretrained_weights(job, tmp_path):
    settings = [f"train.backbone={RESNET}", "train.pretrained=true", "methods=[reference]"]
    settings += ["image_size=32", "train.epochs=1", "probe.protocol=knn"]
    assert (
        main([*job.common, "--target", str(job.manifest), "--out", str(tmp_path), *settings]) == 0
    )
    (tuned,), (original,) = (
        univ_ray.load(m)[0].networks for m in (tmp_path / "models/reference", RESNET)
    )
    weights = [network.backbone.conv1.weight.detach().flatten() for network in (tuned, original)]
    assert 0.99 < np.corrcoef(*weights)[0, 1] < 1
    assert scores(tmp_path)["reference", "tags"] > 60


def test_embed_writes_each_readable_image_once(job, tmp_path):
    images = shutil.copytree(job.source, tmp_path / "images")
    write(images / "loose.jpg", picture("loose"))
    write(images / "red/broken.png", b"?")
    assert (
        main(
            ["embed", "--model", str(job.model), str(images), "--out", str(tmp_path / "f.parquet")]
        )
        == 0
    )
    table = pq.read_table(tmp_path / "f.parquet").to_pydict()
    expected = ["loose.jpg", *(f"{colour}/{i}.png" for colour in COLOURS for i in range(100))]
    assert sorted(table["id"]) == sorted(expected)
    model, preprocess = univ_ray.load(job.model)
    direct = model(torch.stack([preprocess(images / name) for name in table["id"]])).detach()
    assert np.allclose(table["features"], direct, atol=0.05)  # bf16, where the CPU has it


def test_predict_names_the_classes_of_new_images(job, tmp_path, capsys):
    class_folders(tmp_path, ["red", "pink", "yellow"], 4, noise=40)
    command = ["predict", "--model", str(job.model), str(tmp_path), "--top-k", "2"]
    assert main(command) == 2
    assert "Choose with --target" in capsys.readouterr().err
    assert main([*command, f"--target={ODD_TARGET}"]) == 0
    rows = read_csv(capsys.readouterr().out)
    assert [row["rank"] for row in rows] == ["1", "2"] * 12
    right = {"red": f"'{ODD_CLASS}", "pink": "pink", "yellow": "yellow"}
    assert sum(row["label"] == right[row["id"].split("/")[0]] for row in rows[::2]) >= 11
    assert all(
        float(a["probability"]) > float(b["probability"])
        for a, b in zip(rows[::2], rows[1::2], strict=True)
    )
