"""The one rule of every writer: replace only what we wrote and nobody has changed."""

import itertools
import shutil
from pathlib import Path

import pytest

from benchmarks.mock_bucket import mock_bucket
from tests.helpers import write
from univ_ray.errors import InputError
from univ_ray.jobs.outputs import Inputs, Output, OutputFile
from univ_ray.storage import Location

NAMES = ["a.csv", "models/m/b.bin"]


def save(folder, content, names=NAMES, inputs=None):
    output = Output(folder, inputs or Inputs())
    output.check(NAMES)
    with output.writing(supersedes=NAMES) as scratch:
        for name in names:
            write(Path(scratch.path, name), content)


def check_the_rule(folder):
    save(folder, "first")
    save(folder, "second")
    assert [(folder / name).read_bytes() for name in NAMES] == [b"second"] * 2
    save(folder, "third", NAMES[:1])
    assert not (folder / NAMES[1]).exists()

    (folder / "a.csv").write_bytes(b"Third")
    with pytest.raises(InputError, match=r"a\.csv: it has changed.*Move or delete it"):
        save(folder, "fourth")
    assert (folder / "a.csv").read_bytes() == b"Third"
    (folder / "a.csv").remove()
    (folder / NAMES[1]).write_bytes(b"third")
    with pytest.raises(InputError, match=r"b\.bin: it exists, and univ-ray has no record"):
        save(folder, "fourth")


def test_on_a_disk(tmp_path):
    check_the_rule(Location.of(tmp_path))


def test_in_a_bucket():
    with mock_bucket(delay=0) as bucket:
        check_the_rule(bucket.root / "out")


def test_a_copied_folder_is_still_ours(tmp_path):
    save(Location.of(tmp_path / "out"), "first")
    copy = shutil.copytree(tmp_path / "out", tmp_path / "copy", copy_function=shutil.copy)
    save(Location.of(copy), "second")
    assert (copy / "a.csv").read_text() == "second"
    assert (tmp_path / "out/a.csv").read_text() == "first"


@pytest.mark.parametrize("earlier", [True, False])
@pytest.mark.parametrize("renames", range(4))  # the record, two files, and the record again
def test_a_kill_at_any_step_leaves_the_folder_usable(tmp_path, monkeypatch, renames, earlier):
    folder = Location.of(tmp_path)
    if earlier:
        save(folder, "first")
    count, rename = itertools.count(), Path.replace

    def dying(source, destination):
        if next(count) >= renames:
            raise KeyboardInterrupt
        return rename(source, destination)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", dying)
        save(folder, "second")
    save(folder, "third")
    assert [(tmp_path / name).read_text() for name in NAMES] == ["third"] * 2


def test_a_file_that_appears_during_the_work_stops_all_writing(tmp_path):
    output = Output(Location.of(tmp_path), Inputs())
    with pytest.raises(InputError, match="no record"), output.writing() as scratch:
        for name in NAMES:
            write(Path(scratch.path, name), "ours")
        write(tmp_path / NAMES[1], "theirs")
    assert [file.read_text() for file in tmp_path.rglob("*.*")] == ["theirs"]


def test_our_own_file_is_kept_when_it_is_an_input_by_any_name(tmp_path):
    save(Location.of(tmp_path / "out"), "first")
    (tmp_path / "link.csv").symlink_to("out/a.csv")
    for name in ("link.csv", "out/models/../a.csv"):
        for path in (f"{tmp_path}/{name}", f"file://{tmp_path}/{name}"):
            with pytest.raises(InputError, match="it is an input"):
                save(Location.of(tmp_path / "out"), "second", inputs=Inputs(others=[path]))


def test_side_files_are_protected_and_removed_with_their_file(tmp_path):
    def export(*names):
        output = OutputFile(tmp_path / "m.onnx", Inputs(), side_files=[".data"])
        with output.writing() as file:
            for name in names:
                write(file.with_name(name), "ours")

    export("m.onnx", "m.onnx.data")
    export("m.onnx")
    assert not (tmp_path / "m.onnx.data").exists()
    write(tmp_path / "m.onnx.data", "theirs")
    with pytest.raises(InputError, match=r"m\.onnx\.data: it exists"):
        export("m.onnx", "m.onnx.data")


def test_a_newer_record_is_refused(tmp_path):
    write(tmp_path / ".univ-ray.json", '{"format": 99}')
    with pytest.raises(InputError, match="format version is 99"):
        save(Location.of(tmp_path), "first")
