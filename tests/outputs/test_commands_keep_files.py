"""No command loses a file: it is refused, with exit status 2, and nothing has changed."""

import os
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.mock_bucket import mock_bucket
from tests.helpers import class_folders, encoded, picture, small_model, write
from univ_ray.cli import main
from univ_ray.jobs.output_folder import check_output
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.sgd.job import LinearSettings

TRANSFER = "transfer --model model probe.protocol=logistic"


def files_in(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def refused(capsys):
    def run(command, cause):
        before = files_in(".")
        assert main(command.split()) == 2
        assert cause in capsys.readouterr().err
        assert files_in(".") == before

    return run


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders(Path("data"), ["red", "green", "blue"], 8)
    small_model(Path("model"))
    rows = (f"{file},{file.parent.name}\n" for file in sorted(Path("data").glob("*/*")))
    write(Path("classes.csv"), "path,label\n" + "".join(rows))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--target data --out data", "among the data"),
        ("--target data --out data/red/../runs/a", "among the data"),
        ("--target alias --out data/runs", "among the data"),
        ("--target data --out alias/runs", "among the data"),
        ("--target data --out elsewhere/runs", "among the data"),
        ("--target data:levels=1 --out data/runs", "among the data"),
        ("--target data --out out cache=data/cache", "outside it for cache="),
        ("--target data --out out cache=.", "where the job writes"),
        ("--target work/models --out work", "among the data"),
        ("--target classes.csv --out .", "classes.csv: it is an input"),
        ("--target data --out .", "classes.csv: it exists"),
        ("--target data --out . --dry-run", "classes.csv: it exists"),
    ],
)
def test_a_job_writes_neither_into_its_data_nor_over_a_table(refused, words, cause):
    Path("alias").symlink_to("data")
    class_folders(Path("work/models"), ["red", "blue"], 8)
    class_folders(Path("elsewhere"), ["pink"], 8)
    Path("data/more").symlink_to("../elsewhere")
    if "among" not in cause:
        Path("data/more").unlink()
    refused(f"{TRANSFER} {words}", cause)


@pytest.mark.parametrize(
    "command", ["fit --target data", "tune --model model --target data", "review data"]
)
def test_nor_do_the_commands_that_plan_for_themselves(refused, command):
    refused(f"{command} --out data/runs", "among the data")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("embed --model model x.parquet --out x.parquet", "it is an input"),
        ("embed --model model data --out x.parquet", "no record"),
        ("embed --model model data --out data/f.parquet", "among the data"),
        ("embed --model model data --out model", "this is a folder"),
        ("embed --model model data --out classes.csv/f.parquet", "a folder is needed"),
        ("export --model model --out classes.csv", "no record"),
        ("export --model model --out model/network-0.safetensors", "it is an input"),
        ("inspect data --sheet classes.csv", "choose another --sheet"),
        ("inspect classes.csv --sheet data/red/0.png", "no record"),
        ("inspect data --sheet data/red/sheet.png", "among the data"),
        ("search --model model --collection x.parquet --index x.parquet", "it is an input"),
        ("search --model model --collection data --index i --sheet i --image a.png", "--index too"),
        ("search --model model --collection data --index i --sheet a.png --image a.png", "input"),
        ("add-classes --model model --describe a b --out model", "it is an input"),
        ("add-classes --model model --describe a b --out mine", "no record"),
    ],
)
def test_a_single_output_replaces_no_file_of_the_users(refused, command, cause):
    pq.write_table(pa.table({"image": [encoded(picture(0))], "label": ["a"]}), "x.parquet")
    write(Path("a.png"), picture(1))
    write(Path("mine/model.json"), "{}")
    refused(command, cause)


def test_a_single_output_is_written_again_until_it_is_edited(refused):
    for command in (
        "inspect data --sheet sheet.png",
        "embed --model model data --out f.parquet",
        "search --model model --collection data --index i --image data/red/0.png --sheet hits.png",
    ):
        assert main(command.split()) == 0
        assert main(command.split()) == 0
    refused("search --index i --image hits.png --sheet hits.png", "it is an input")
    write(Path("sheet.png"), picture("annotated"))
    refused("inspect data --sheet sheet.png", "it has changed")


def test_a_job_beside_its_manifest_runs_again_until_a_result_is_edited(refused):
    command = f"{TRANSFER} --target classes.csv --out runs/x"
    assert main(command.split()) == 0
    notes = write(Path("runs/x/models/model/notes.txt"), "mine")
    assert main(command.split()) == 0
    assert notes.read_text() == "mine"
    for name in ("scores.csv", "models/model/model.json"):
        original = (file := Path("runs/x", name)).read_bytes()
        file.write_bytes(original + b"\n")
        refused(command, f"{name}: it has changed")
        file.write_bytes(original)


def test_a_classifier_is_replaced_only_by_one_for_the_same_data(refused):
    def site(name, seed):
        for colour in ("red", "blue"):
            for index in range(8):
                image = picture((seed, colour, index), colour)
                write(Path(f"{name}/photos/{colour}/{index}.png"), image)
        return f"{TRANSFER} --target {name}/photos --out out"

    assert main(site("siteA", 0).split()) == 0
    refused(site("siteB", 1), "siteA/photos, and this job would replace it")

    Path("siteA").rename("moved")
    Path("moved/photos/red/0.png").rename("moved/photos/blue/was red.png")
    class_folders(Path("moved/photos"), ["green"], 30)
    assert main(f"{TRANSFER} --target moved/photos --out out".split()) == 0


def test_a_classifier_for_another_column_is_another_classifier(refused):
    files = sorted(Path("data").glob("*/*"))
    rows = (f"{file},{file.parent.name},{'ab'[n % 2]}\n" for n, file in enumerate(files))
    write(Path("m.csv"), "path,colour,grade\n" + "".join(rows))
    assert main(f"{TRANSFER} --target m.csv:label=colour --out out".split()) == 0
    refused(f"{TRANSFER} --target m.csv:label=grade --out out", "predicts 'colour'")


@pytest.fixture(params=["0.1.0", "0.2.0"])
def earlier(request):
    shutil.rmtree("data")
    with tarfile.open(Path(__file__).parents[1] / f"stored/{request.param}.tar.xz") as archive:
        archive.extractall(filter="data")
    return request.param


def test_an_earlier_releases_folder_is_adopted_without_what_may_be_the_users(earlier, refused):
    check_output("transfer", LinearSettings(targets="data", out="out"))
    write(Path("out/findings.csv"), "id,kind,suggested,score,given,data\n")
    refused("review data --model model --out out", "findings.csv: it exists")

    command = f"{TRANSFER} --target data --out out"
    later = Path("out/report.html").stat().st_mtime + 3600
    os.utime("out/scores.csv", (later, later))
    refused(command, "scores.csv: it exists")
    Path("out/scores.csv").unlink()
    shutil.copy("classes.csv", "out/classes.csv")
    os.utime("out/classes.csv", (0, 0))
    refused(command, "classes.csv: it exists")


@pytest.mark.parametrize("earlier", ["0.2.0"], indirect=True)
def test_an_earlier_releases_classifier_is_kept_from_other_data(earlier, refused):
    Path("model").rename("reference")
    for colour in ("red", "blue"):
        for index in range(8):
            write(Path(f"siteB/data/{colour}/{index}.png"), picture((colour, index), colour))
    refused("transfer --model reference --target siteB/data --out out", "other images")
    assert main(["transfer", "--model", "reference", "--target", "data", "--out", "out"]) == 0


def test_a_job_in_a_bucket_runs_again_until_a_result_is_edited(capsys, monkeypatch):
    # The workers of a Ray that other tests have started lack the mock bucket's credentials.
    monkeypatch.setattr("univ_ray.jobs.execution.plan_in_process", lambda *_, **__: ON_THE_DRIVER)
    with mock_bucket(delay=0) as bucket:
        command = f"{TRANSFER} --target data --out {bucket.root}/out".split()
        assert main(command) == 0
        assert main([*command, "probe.protocol=knn"]) == 0
        (bucket.root / "out/scores.csv").write_bytes(b"edited")
        assert main(command) == 2
        assert "scores.csv: it has changed" in capsys.readouterr().err
        assert (bucket.root / "out/scores.csv").read_bytes() == b"edited"
