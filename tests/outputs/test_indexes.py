"""An index is tied to its model by content."""

import hashlib
import os
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest
import tifffile
from PIL import Image

from tests.helpers import class_folders, picture, read_csv, write
from univ_ray.cli import main
from univ_ray.jobs.embed import full_name, weights_digest
from univ_ray.storage import digest


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    import transformers

    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(**sizes, intermediate_size=16, image_size=16, patch_size=8)
    transformers.ViTModel(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("vit")
    class_folders(tmp_path / "data", ["red", "blue"], 3)
    assert main(["search", "--model", "vit", "--collection", "data", "--index", "i.parquet"]) == 0
    return tmp_path / "vit"


def test_dates_and_places_do_not_count_and_weights_do(checkpoint, monkeypatch, capsys):
    root = checkpoint.parent
    query = ["search", "--index", str(root / "i.parquet"), "--image", str(root / "data/red/1.png")]
    moved = shutil.copytree(checkpoint, root / "moved", copy_function=shutil.copy)
    for file in checkpoint.iterdir():
        os.utime(file, (0, 0))
    monkeypatch.chdir(root / "data")
    for words in (query, [*query, "--model", str(moved)]):
        assert main(words) == 0
        assert read_csv(capsys.readouterr().out)[0]["id"] == "red/1.png"

    weights = checkpoint / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\1\2\3\4")
    os.utime(weights, (0, 0))
    assert main(query) == 2
    assert "other weights" in capsys.readouterr().err


def test_an_index_of_format_1_still_answers(checkpoint, capsys):
    files = sorted((str(f), f.stat().st_size, f.stat().st_mtime_ns) for f in checkpoint.iterdir())
    weights = hashlib.sha256(digest(["vit", files]).encode()).hexdigest()[:16]
    table = pq.read_table("i.parquet")
    earlier = {b"univ_ray.format": "1", b"univ_ray.model": "vit", b"univ_ray.weights": weights}
    pq.write_table(table.replace_schema_metadata(table.schema.metadata | earlier), "old.parquet")
    assert main(["search", "--index", "old.parquet", "--image", "data/red/1.png"]) == 0
    assert read_csv(capsys.readouterr().out)[0]["id"] == "red/1.png"


def test_a_descriptor_is_tied_to_the_images_that_it_learns_from(tmp_path):
    data = class_folders(tmp_path / "data", ["red", "blue"], 3)
    model = full_name("bow", str(data))
    before = weights_digest(model, str(data))
    os.utime(data / "red/0.png", (0, 0))
    assert weights_digest(model, str(data)) == before
    write(data / "red/0.png", picture("another"))
    assert weights_digest(model, str(data)) != before


def test_a_query_and_its_sheet_are_read_with_the_bands_of_the_index(checkpoint, capsys):
    (stacks := checkpoint.parent / "stacks").mkdir()
    for number in range(4):
        bands = np.random.default_rng(number).integers(0, 1000 * number + 500, (5, 16, 16))
        tifffile.imwrite(
            stacks / f"{number}.tif", bands.astype(np.uint16), photometric="minisblack"
        )
    index = ["search", "--index", "stacks.parquet"]
    assert main([*index, "--model", "vit", "--collection", "stacks", "bands=[5,2,1]"]) == 0
    capsys.readouterr()
    assert main([*index, "--image", "stacks/0.tif", "--sheet", "hits.png"]) == 0
    best = read_csv(capsys.readouterr().out)[0]
    assert (best["id"], float(best["score"])) == ("0.tif", pytest.approx(1, abs=1e-3))
    assert np.asarray(Image.open("hits.png"))[10:100, 10:100].mean() < 40
