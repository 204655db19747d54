"""The default models: which a budget allows, and a fit that climbs a ladder of tiny random ones."""

import json
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import transformers
from mlflow import MlflowClient

import univ_ray
from tests.helpers import WEAVES, class_folders, read_csv, stages, weave_folders
from univ_ray.cli import main
from univ_ray.models.extractor import Extractor
from univ_ray.portfolio import hardware, ladder
from univ_ray.portfolio.hardware import Hardware
from univ_ray.portfolio.ladder import BASE, SMALL, Opening, Rung
from univ_ray.runtime import clock

SMALLEST, SIGLIP = "facebook/dinov2-small@98", "google/siglip2-base-patch16-224"
TINY = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def opening(images, minutes, rate=2e11, has_large_gpu=False, unavailable=()):
    rungs = ladder.list_rungs(has_large_gpu, unavailable)
    return ladder.choose_opening(rungs, lambda r: images * r.multiply_adds / rate, 60 * minutes)


def test_the_default_model_follows_the_images_the_minutes_and_the_hardware():
    for images in range(50, 800, 50):
        assert opening(images, 3) == opening(images, 600) == Opening([SIGLIP])
    assert opening(3000, 20) == Opening([SMALLEST, SIGLIP])
    assert opening(3000, 8.5) == Opening([SMALLEST], [SIGLIP, "facebook/dinov2-base@154"])
    assert opening(40_000, 10) == opening(10**7, 10) == Opening([SMALLEST])
    assert opening(5000, 10, 5e13, has_large_gpu=True).models == [ladder.LADDER[-1].name]
    assert opening(500, 10, unavailable=[SIGLIP]).models == ["facebook/dinov2-base"]


def test_a_machine_remembers_its_rate_through_a_slow_moment(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = hardware.measure_rate("cpu", "fp32")
    monkeypatch.setattr(hardware, "_time_matrix_product", lambda *_: first / 3)
    assert hardware.measure_rate("cpu", "fp32") == first > 0


def save_random(folder, family, side=24, patch_size=4, **sizes):
    torch.manual_seed(0)
    sizes |= {"image_size": side, "patch_size": patch_size}
    if family == "DINOv2":
        model = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
    else:
        model = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**sizes))
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": side, "width": side}).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("DINOv2", {"hidden_size": 1024}),
        ("SigLIP 2", {"hidden_size": 1152, "intermediate_size": 4304}),
    ],
)
def test_a_block_of_each_large_model_gives_fp32s_features_in_bf16(family, sizes, tmp_path):
    name = save_random(
        tmp_path, family, 28, 14, num_hidden_layers=1, num_attention_heads=16, **sizes
    )
    model, _ = univ_ray.load(name)
    images = [np.random.default_rng(0).integers(256, size=(3, 28, 28, 3), dtype=np.uint8)]
    expected = model.embed(images)
    error = Extractor(model, "cpu", "bf16").embed(images) - expected
    assert 0 < np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)
    np.testing.assert_array_equal(model.embed(images), expected)  # The caller's is untouched.


@pytest.fixture(scope="module")
def tiny_rungs(tmp_path_factory):
    root = tmp_path_factory.mktemp("rungs")
    siglip = save_random(root / "siglip", "SigLIP 2", intermediate_size=64, **TINY)
    return [
        Rung(save_random(root / "small", "DINOv2", 8, **TINY), "DINOv2", SMALL, 1e9),
        Rung(siglip, "SigLIP 2", BASE, 17e9),
        Rung(save_random(root / "dino", "DINOv2", **TINY), "DINOv2", BASE, 23e9),
    ]


@pytest.fixture
def climb(no_ray, tiny_rungs, tmp_path, monkeypatch):
    """Fit where SigLIP seems to take 1.7 seconds an image, and no time passes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ladder, "LADDER", list(tiny_rungs))
    monkeypatch.setattr(Hardware, "preview", lambda *_: Hardware(1, False, 1e10))
    monkeypatch.setattr(clock, "now", lambda: 1e9)
    weave_folders(tmp_path / "weaves", WEAVES, 10)

    def fit(minutes, *words):
        words = ["fit", "--target", "weaves", "--minutes", str(minutes), "--out", "out", *words]
        return main([*words, "resources.threads=1"])

    return fit


def tried(tmp_path):
    return [row["candidate"] for row in read_csv(tmp_path / "out/candidates.csv")]


def test_one_answer_everywhere_and_more_photos_keep_the_models(climb, tiny_rungs, tmp_path, capsys):
    _, siglip, dino = (rung.name for rung in tiny_rungs)
    assert climb(60) == 0
    printed, out = capsys.readouterr(), tmp_path / "out"
    assert tried(tmp_path)[:3] == [siglip, f"{siglip}, every layer", dino]
    assert printed.err.index("saved the best so far") < printed.err.index(f"{dino}:")

    summary = json.loads((out / "summary.json").read_text())
    assert list(summary) == ["model", "ms", "mb", "targets"] and summary["ms"] > 0
    assert main(["export", "--model", "out", "--out", "m.onnx"]) == 0
    assert summary["mb"] == pytest.approx((tmp_path / "m.onnx").stat().st_size / 1e6, rel=0.2)
    target = summary["targets"]["weaves"]
    assert list(target) == ["metric", "score", "low", "high", "baseline", "labels", "tuned_on"]
    assert (target["labels"], target["tuned_on"]) == (40, 0)
    headline = f"fitted is recommended: it scores {target['score']:.1f}"
    page = (out / "report.html").read_text("utf-8")
    client = MlflowClient(f"sqlite:///{out}/mlflow.db")
    (run,) = client.search_runs(["1"], "run_name LIKE 'fit weaves #%'")
    (marked,) = client.search_logged_models(["1"], "tags.`univ_ray.recommended` = 'true'")
    assert (marked.name, marked.params["method"]) == ("weaves classifier", "fitted")
    assert target["score"] in [metric.value for metric in marked.metrics]
    assert all(headline in text for text in (printed.out, page, str(run.data.tags)))
    assert "mNRG" not in printed.out + page and "Licence of" in page
    assert "More time is unlikely to help" in printed.out
    assert printed.out.endswith("univ-ray predict --model out NEW_IMAGES\n")

    before = stages(out)
    assert climb(60) == 0
    assert stages(out) == before

    # Alone, these minutes would allow only the small model.
    weave_folders(tmp_path / "weaves", ["rows"], 11)
    embedded, with_layers = [], Extractor.with_layers

    def count(self, images, *others):
        embedded.append(len(images))
        return with_layers(self, images, *others)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Extractor, "with_layers", count)
        assert climb(1) == 0
    assert tried(tmp_path)[:2] == [siglip, dino]
    assert set(embedded) == {1}


def test_a_model_out_of_reach_is_passed_over(climb, tiny_rungs, tmp_path, capsys):
    ladder.LADDER[1] = Rung("nobody/no-such-model", "SigLIP 2", BASE, 17e9)
    assert climb(60) == 0
    assert "nobody/no-such-model cannot be downloaded" in capsys.readouterr().err
    assert tiny_rungs[2].name in tried(tmp_path)
    del ladder.LADDER[::2]
    assert climb(60, "out=other") == 2
    assert "None of the default models" in capsys.readouterr().err


def test_where_only_one_family_fits_they_race(climb, tiny_rungs, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("univ_ray.portfolio.state._MIN_IMAGES_TO_RACE", 0)
    shutil.rmtree("weaves")
    weave_folders(tmp_path / "weaves", ["rows", "plain"], 60)
    assert climb(9, "--dry-run") == 0
    assert "then a race of" in capsys.readouterr().out
    assert climb(9, "trials=0", "trunk_gb=0") == 0
    log = capsys.readouterr().err
    assert log.index("saved the best so far") < log.index("a race on a sample")
    small, *others = (name for name in tried(tmp_path) if "," not in name)
    assert small == tiny_rungs[0].name
    assert f"{others[0]} has the lower loss" in log


def test_it_ends_when_nothing_is_left_to_gain(climb, tmp_path, capsys):
    shutil.rmtree("weaves")
    class_folders(tmp_path / "weaves", ["red", "green"], 20, noise=5)
    assert climb(600) == 0
    assert len(tried(tmp_path)) == 2  # one model, and its layers
    assert "More time is unlikely to help" in capsys.readouterr().out


@pytest.mark.slow
def test_without_bf16_long_extractions_are_in_int8(climb, tiny_rungs, tmp_path, monkeypatch):
    ladder.LADDER[:] = tiny_rungs[2:]
    monkeypatch.setattr(Hardware, "preview", lambda *_: Hardware(1, False, 1e10, has_bf16=False))
    monkeypatch.setattr("univ_ray.portfolio.builder._MIN_WORK_FOR_INT8", 0)
    assert climb(60) == climb(60, "precision=fp32", "out=exact") == 0
    assert {m["result"]["precision"] for m in stages(tmp_path / "out", "pass").values()} == {"int8"}

    def read_layers(out):
        passes = sorted(stages(out, "pass").items(), key=lambda pair: pair[1]["inputs"]["mirror"])
        files = [file for folder, _ in passes for file in sorted(folder.glob("*.parquet"))]
        cells = [cell for file in files for cell in pq.read_table(file)["layers"].to_pylist()]
        return np.frombuffer(b"".join(cells), np.float32)

    quantized, exact = read_layers(tmp_path / "out"), read_layers(tmp_path / "exact")
    assert 0 < np.linalg.norm(quantized - exact) < 0.05 * np.linalg.norm(exact)
