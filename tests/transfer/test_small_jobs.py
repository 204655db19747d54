"""Jobs that train nothing: in the process, two on one cache, and in int8."""

import json
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch

import univ_ray
from tests.helpers import COLOURS, class_folders, feature_file, scores, small_model, stages
from univ_ray.cli import main
from univ_ray.models import int8
from univ_ray.models.representation import open_model
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

WITHOUT_RAY = """
import json, sys
from univ_ray.cli import main
assert not any(main(words) for words in json.loads(sys.argv[1]))
assert "ray" not in sys.modules
"""


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    root = tmp_path_factory.mktemp("small")
    photos = class_folders(root / "photos", COLOURS, 50, noise=90)
    model = small_model(root / "net")
    transfer = ["transfer", "--model", str(model), "--target", str(photos)]
    return SimpleNamespace(root=root, photos=photos, model=model, transfer=transfer)


def without_ray(*jobs):
    command = [sys.executable, "-c", WITHOUT_RAY, json.dumps([list(map(str, j)) for j in jobs])]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def test_in_the_process_and_on_one_cache_it_gives_what_ray_does(ray_session, given, tmp_path):
    vectors = feature_file(tmp_path / "vectors.parquet")
    jobs = {"images": given.transfer, "vectors": ["linear", "--target", vectors, "methods=svm"]}
    embed = ["embed", "--model", given.model, given.photos, "precision=fp32", "--out"]
    cache = f"cache={tmp_path}/shared/stages"
    both = [
        without_ray(
            *([*job, cache, "--out", tmp_path / side / name] for name, job in jobs.items()),
            [*embed, tmp_path / side / "e.parquet"],
        )
        for side in "ab"
    ]
    for process in both:
        errors = process.communicate()[1]
        assert process.returncode == 0, errors

    on_ray = set()
    for name, job in jobs.items():
        assert main([*map(str, job), "--out", str(tmp_path / name)]) == 0
        assert scores(tmp_path / "a" / name) == scores(tmp_path / "b" / name)
        assert scores(tmp_path / "a" / name) == pytest.approx(scores(tmp_path / name), abs=1.2)
        on_ray |= {folder.name for folder in stages(tmp_path / name)}
    assert on_ray == {folder.name for folder in stages(tmp_path / "shared")}
    shards = [
        {
            folder.name: marker["files"]
            for out in outs
            for folder, marker in stages(tmp_path / out, "ingest").items()
        }
        for outs in (jobs, ["shared"])
    ]
    assert shards[0] == shards[1]
    assert main([*map(str, embed), str(tmp_path / "e.parquet")]) == 0
    ours, rays = (pq.read_table(tmp_path / side / "e.parquet") for side in ("a", "."))
    assert ours["id"] == rays["id"]
    assert np.allclose(*(np.stack(t["features"].to_numpy()) for t in (ours, rays)), atol=1e-5)


def test_ctrl_c_reaches_a_stage_in_the_process(tmp_path):
    class Interrupted(Stage):
        kind = "interrupted"

        def run(self, plan) -> None:
            raise KeyboardInterrupt

    stage = Interrupted(Location.of(tmp_path), "it", {})
    with pytest.raises(KeyboardInterrupt):
        list(run_stages([stage], ON_THE_DRIVER))
    assert not stage.done


@pytest.mark.parametrize("accepted", [True, False])
def test_int8_is_used_only_if_it_passes_the_check(accepted, given, monkeypatch, capsys):
    # In this process even where another test has started Ray, so that the bound is seen.
    monkeypatch.setattr("univ_ray.jobs.execution.plan_in_process", lambda *_, **__: ON_THE_DRIVER)
    monkeypatch.setattr(int8, "LEAST_AGREEMENT", 0.9 if accepted else 1.1)
    out = given.root / f"int8-{accepted}"
    found = {}
    for precision in ("auto", "int8"):
        assert main([*given.transfer, "--out", str(out), f"precision={precision}"]) == 0
        found[precision] = scores(out)["net", "photos"]
    assert f"int8 is {'accepted' if accepted else 'refused'}" in capsys.readouterr().err
    used = [marker["result"]["precision"] for marker in stages(out, "features").values()]
    assert ("int8" in used) == accepted
    assert found["int8"] == pytest.approx(found["auto"], abs=5 * accepted)
    assert univ_ray.load_classifier(out / "models/net").predict([given.photos / "red/0.png"])

    file = out / "small.onnx"
    export = ["export", "--model", str(out / "models/net"), "--target", "photos"]
    export += ["--out", str(file), "--input", "resized", "precision=int8"]
    assert main(export) == 2
    assert main([*export, "--images", str(given.photos)]) == (not accepted)
    assert file.exists() == accepted
    if accepted:
        model = open_model(str(given.model))
        files = sorted(given.photos.glob("*/1?.png"))
        images = torch.stack([model.preprocess(one) for one in files]).numpy()
        session = onnxruntime.InferenceSession(file)
        (labels,) = session.run(["labels"], {"images": images})
        exact = univ_ray.load_classifier(out / "models/net").predict(files)
        assert np.mean(labels == exact) > 0.85
        assert json.loads(session.get_modelmeta().custom_metadata_map["univ_ray.classes"])
        assert file.stat().st_size < 0.5 * (given.model / "network-0.safetensors").stat().st_size
