"""How many requests reading a data set from a bucket takes, and that the result is the same."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.mock_bucket import mock_bucket
from tests.helpers import encoded, free_port, picture, write
from univ_ray.data import shards
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.storage import Location

COUNT = 240
IMAGES = [(n % 2, encoded(picture(n, side=40), "BMP")) for n in range(COUNT)]


@pytest.fixture(scope="module")
def bucket():
    with mock_bucket(delay=0) as served:
        yield served


def manifest(root, folders=2):
    for number, (_, content) in enumerate(IMAGES):
        write(root / f"images/{number % folders}/{number}.bmp", content)
    rows = (f"images/{n % folders}/{n}.bmp,c{label}\n" for n, (label, _) in enumerate(IMAGES))
    return write(
        root / "list.csv", "path,label\n" + next(rows) + "images/0/gone.bmp,c0\n" + "".join(rows)
    )


def scattered(root):
    return manifest(root, folders=COUNT)


def tar(root, mode="w"):
    with tarfile.open(file := write(root / "all.tar", b""), mode) as archive:
        for number, (label, content) in enumerate(IMAGES):
            for name, data in ((f"{number}.bmp", content), (f"{number}.cls", b"%d" % label)):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file


def compressed(root):
    return tar(root, "w:gz")


def parquet(root):
    table = pa.Table.from_pylist([{"label": f"c{n}", "image": image} for n, image in IMAGES])
    pq.write_table(table, file := write(root / "all.parquet", b""), row_group_size=150)
    return file


def ingested(path, store):
    (samples,) = Catalogue().targets([str(path)], 0).values()
    return Ingest(Location.of(store), "data", samples, shards.Codec(View(8, 8)), 0)


@pytest.mark.parametrize("layout", [manifest, scattered, tar, compressed, parquet])
def test_requests_do_not_grow_with_the_images(layout, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 60 * 3 * 8 * 8)
    monkeypatch.setattr("univ_ray.storage.REQUEST_BYTES", 2**17)
    file = layout(tmp_path / "data")
    Location.of(file.parent).copy_to(remote := bucket.root / layout.__name__)
    ingested(remote / file.name, tmp_path / "first")  # It reads everything, once.
    with bucket.counting() as planning:
        stage = ingested(remote / file.name, tmp_path / "remote")
    assert planning["requests"] < COUNT / 4
    with bucket.counting() as reading:
        stage.execute(ON_THE_DRIVER)
    if stage.samples.packed:
        assert reading["requests"] < COUNT / 4
        assert reading["bytes"] < 1.4 * file.stat().st_size
    else:
        assert reading["GET"] == COUNT
        assert reading["requests"] <= 2 * COUNT

    local = ingested(file, tmp_path / "local")
    local.execute(ON_THE_DRIVER)
    assert (stage.key, stage.result) == (local.key, local.result)
    assert stage.rows() == COUNT
    assert np.array_equal(stage.shards.read_all()[1], local.shards.read_all()[1])


def test_a_file_comes_from_its_own_server_whatever_the_environment_names(bucket, monkeypatch):
    (file := bucket.root / "a b+é.gz").write_bytes(b"content")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")
    assert file.read_bytes() == b"content"
    with pytest.raises(FileNotFoundError):
        (bucket.root / "gone").read_bytes()


@pytest.mark.parametrize("new", [[1], list(range(50_000))])
def test_a_file_that_is_replaced_while_it_is_read_comes_whole(bucket, monkeypatch, new):
    (file := bucket.root / "record.json").write_json([1, 2, 3])
    open_file = Location.open

    def open_then_replace(self):
        opened = open_file(self)  # This has asked for the size.
        monkeypatch.setattr(Location, "open", open_file)
        self.write_json(new)
        return opened

    monkeypatch.setattr(Location, "open", open_then_replace)
    with bucket.counting() as made:
        assert file.read_json() == new
    assert made["GET"] <= 2
    assert (bucket.root / "gone.json").read_json() is None
