import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import torch
from PIL import Image

import univ_ray
from tests.helpers import COLOURS, class_folders, read_csv, scores, small_model, stages, write
from tests.pretrained import RESNET, needs
from univ_ray.cli import main
from univ_ray.models.pretrained import output_classes, output_layer

IS_A = "any,warm\nany,cold\nwarm,hot\nhot,red\nhot,pink\nwarm,yellow\ncold,blue\ncold,green\n"


def run(*words):
    return main(list(map(str, words)))


@pytest.fixture(scope="module")
def job(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("semantic")
    source = class_folders(root / "source", [c for c in COLOURS if c != "cyan"], 20)
    target = class_folders(root / "target", ["red", "blue", "cyan"], 15)
    (target / "red").rename(target / "hot")
    boxes = write(root / "boxes.csv", "image,x,y,w,h\nhot/0.png,0,0,9,9\nhot/0.png,9,9,30,9\n")
    settings = [f"hierarchy.is_a={write(root / 'is_a.csv', IS_A)}", "signature.top_k=2"]
    methods = f"methods=[backbone,dense,topk,clsf,dcl,'clsf:boxes={boxes}']"
    given = ["--source", source, "--model", small_model(root / "base"), "--target", target]
    assert run("semantic", *given, "--out", root / "out", *settings, methods) == 0
    return SimpleNamespace(**locals(), out=root / "out", models=root / "out/models")


def test_signatures_transfer_and_are_stored_sparse(job):
    assert min(scores(job.out).values()) > 80
    stored = {row["method"]: float(row["values"]) for row in read_csv(job.out / "storage.csv")}
    assert (stored["dense"], stored["topk"]) == (8, 2)
    matches = {row["class"]: row["concepts"] for row in read_csv(job.out / "matches.csv")}
    assert matches == {"blue": "blue", "cyan": "", "hot": "hot"}
    assert "No concept matches &#39;cyan&#39;" in (job.out / "report.html").read_text()
    assert float(read_csv(job.out / "retrieval.csv")[0]["map@5"]) > 80


@pytest.mark.parametrize("method", ["clsf", "dcl"])
def test_a_saved_model_gives_the_signatures_that_were_scored(job, method):
    model, preprocess = univ_ray.load(job.models / method)
    found = []
    for folder in stages(job.out, "signatures"):
        first = pq.read_table(next(folder.glob("test-*"))).to_pylist()[0]
        if isinstance(first["features"], dict):
            found.append(np.zeros(8))
            found[-1][first["features"]["indices"]] = first["features"]["values"]
    direct = model(preprocess(job.target / first["id"])[None])[0].detach()
    assert any(np.allclose(one, direct, atol=0.03) for one in found)  # bf16, where the CPU has it


def test_boxes_are_read_for_the_images_that_have_them(job):
    (folder,) = stages(job.out, "boxes")
    rows = pa.concat_tables(map(pq.read_table, folder.glob("*.parquet"))).to_pylist()
    counts = {r["id"]: np.isfinite(np.reshape(r["features"], (3, -1))).all(1).sum() for r in rows}
    assert counts.pop("hot/0.png") == 3
    assert set(counts.values()) == {1}


def test_added_concepts_leave_the_old_detectors_as_they_were(job, tmp_path):
    more = class_folders(tmp_path / "more", ["cyan", "red"], 10)
    given = ["--source", more, "--target", job.target, f"bank={job.models / 'dcl'}"]
    assert run("semantic", *given, "--out", tmp_path / "out", "methods=dense") == 0
    old, new = (
        safetensors.numpy.load_file(models / "dense/network-0.safetensors")
        for models in (job.models, tmp_path / "out/models")
    )
    assert len(new["backbone.head.bank.bias"]) == 9
    assert all(new[name].tobytes().startswith(old[name].tobytes()) for name in old)


def test_transfer_takes_a_signature_like_any_model(job, tmp_path):
    assert (
        run("transfer", "--model", job.models / "topk", "--target", job.target, "--out", tmp_path)
        == 0
    )
    assert scores(tmp_path)["topk", "target"] == scores(job.out)["topk", "target"]
    (folder,) = stages(tmp_path, "features")
    assert pa.types.is_struct(pq.read_schema(next(folder.glob("test-*"))).field("features").type)


def test_describe_names_concepts_by_level(job, capsys):
    assert (
        run("describe", "--model", job.models / "dcl", "--top-k", 1, job.source / "pink/0.png") == 0
    )
    lines = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert lines == [
        ["0.png"],
        ["superordinate", "warm"],
        ["basic", "hot"],
        ["subordinate", "pink"],
    ]


def test_search_by_concept_and_by_example(job, tmp_path, capsys):
    index, model = tmp_path / "index.parquet", shutil.copytree(job.models / "topk", tmp_path / "m")
    assert run("search", "--model", model, "--collection", job.source, "--index", index) == 0

    def hits(*query):
        assert run("search", "--index", index, *query) == 0
        return [row["id"] for row in read_csv(capsys.readouterr().out)]

    assert {name.split("/")[0] for name in hits("--concept", "Green")} == {"green"}
    like = hits("--image", job.target / "blue/0.png", "--sheet", tmp_path / "hits.png")
    assert [name.split("/")[0] for name in like] == ["blue"] * 10
    assert np.asarray(Image.open(tmp_path / "hits.png"))[:128].mean((0, 1)).argmax() == 2

    assert run("search", "--index", index, "--concept", "gren") == 2
    assert run("search", "--index", index, "--text", "green") == 2
    shutil.copytree(job.models / "dcl", model, dirs_exist_ok=True)
    assert run("search", "--index", index, "--concept", "green") == 2
    errors = capsys.readouterr().err
    assert all(cause in errors for cause in ("mean 'green'", "cannot read text", "other weights"))


def test_the_backbone_gives_the_features_that_the_given_model_does(job):
    (given, preprocess), (saved, _) = map(
        univ_ray.load, (job.root / "base", job.models / "backbone")
    )
    images = preprocess(job.source / "red/0.png")[None]
    assert torch.equal(given(images), saved(images))


@needs(RESNET)
def test_a_pretrained_output_layer_is_a_bank_of_named_concepts():
    import timm

    layer, (names, nodes) = output_layer(RESNET), output_classes(RESNET)
    images, whole = torch.rand(1, 3, 64, 64), timm.create_model(RESNET.removeprefix("timm/"), True)
    (network,) = univ_ray.load(RESNET)[0].networks
    expected = whole.eval()((images - network.mean) / network.std)
    assert torch.allclose(layer(network(images)), expected, atol=1e-4)
    assert (nodes[1], names[1].split(",")[0]) == ("n01443537", "goldfish")


@pytest.fixture(scope="module")
def captioned(ray_session, tmp_path_factory):
    root = tmp_path_factory.mktemp("namrank")
    photos = class_folders(root / "photos", COLOURS, 12)
    rows = [
        f"{c}/{n}.png,{words} {c}"
        for c in COLOURS
        for n in range(12)
        for words in ("all", "a patch of")[n % 2 :]
    ]
    captions = write(root / "captions.csv", "\n".join(["image,caption", *rows, "gone.png,grey"]))
    given = ["--target", photos, "--model", small_model(root / "base"), f"captions={captions}"]
    small = "alignment={hidden: 32, width: 16, epochs: 24, batch_size: 12, learning_rate: 0.02}"
    settings = ["methods=[cca,namrank]", small, "resources.workers=2"]
    assert run("namrank", *given, *settings, "--out", root / "out") == 0
    return SimpleNamespace(**locals(), out=root / "out", model=root / "out/models/namrank")


def test_namrank_reports_recall_and_lists_the_caption_without_an_image(captioned):
    rows = read_csv(captioned.out / "scores.csv")
    assert [row["metric"] for row in rows] == ["mean_recall"] * 2
    assert all(float(row["images R@5"]) > 90 for row in read_csv(captioned.out / "recalls.csv"))
    assert [row["path"] for row in read_csv(captioned.out / "skipped.csv")] == ["gone.png"]


def test_a_sentence_finds_images_and_an_image_finds_captions(captioned, tmp_path, capsys):
    given = ["search", "--model", captioned.model, "--top-k", 2]
    index = ["--collection", captioned.photos, "--index", tmp_path / "index.parquet"]
    assert run(*given, *index, "--text", "something in Green") == 0
    assert [row["id"][:5] for row in read_csv(capsys.readouterr().out)] == ["green"] * 2
    assert (
        run(*given, "--captions", captioned.captions, "--image", captioned.photos / "red/0.png")
        == 0
    )
    assert {row["caption"] for row in read_csv(capsys.readouterr().out)} == {
        "all red",
        "a patch of red",
    }
