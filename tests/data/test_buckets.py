"""How many requests reading a data set from a bucket takes, and that the result is the same."""

import io
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.mock_bucket import mock_bucket
from tests.helpers import encoded, free_port, picture, write
from univ_ray.data import ingest, shards
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.runtime.plan import ON_THE_DRIVER
from univ_ray.runtime.repair import discard_damaged
from univ_ray.runtime.stages import Stage, find_damaged_files
from univ_ray.storage import Location
from univ_ray.threads import ahead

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


class Reader(Stage):
    kind = "reader"


def test_a_worker_waits_out_seconds_of_throttling(bucket):
    folder = pickle.loads(pickle.dumps(bucket.root / "throttled"))  # as Ray sends it
    (folder / "old").write_bytes(b"old")
    calls = [(folder / "old").read_bytes, lambda: folder.entries()[-1].base_name] * 15
    calls.append(lambda: (folder / "new").write_bytes(b"new"))
    bucket.throttle(3)
    with bucket.counting() as made:
        answers = list(ahead(lambda call: call(), calls, len(calls)))
    assert made["503"] > 3 * len(calls)
    assert answers == [b"old", "old"] * 15 + [None]
    assert (folder / "new").read_bytes() == b"new"


def test_a_job_downloads_no_shard_to_check_what_it_has_just_written(bucket, tmp_path):
    stage = ingested(manifest(tmp_path), (bucket.root / "fresh").uri)
    reader = Reader(stage.store, "reader", {}, [stage])
    checked = set()
    with bucket.counting(".parquet") as made:
        assert not list(discard_damaged([stage, reader], checked))
        stage.execute(ON_THE_DRIVER)
        assert not list(discard_damaged([stage, reader], checked))
    assert made["PUT"] and not made["GET"]
    assert not find_damaged_files(stage.folder)
    (stage.folder / stage.shards.pieces[0].file).write_bytes(b"damaged")
    assert len(list(discard_damaged([stage, reader], set()))) == 1


@pytest.mark.parametrize("layout", [manifest, tar])
def test_an_interrupted_ingest_keeps_its_intact_shards(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 30 * 3 * 8 * 8)
    file, written = layout(tmp_path / "data"), []

    def write_shards(folder, rows, column):
        if len(written) == 4:
            written.append(None)
            raise OSError("SlowDown")
        written.append(shards.write_shards(folder, rows, column))
        return written[-1]

    monkeypatch.setattr(ingest, "write_shards", write_shards)
    with pytest.raises(OSError, match="SlowDown"):
        ingested(file, tmp_path / "resumed").execute(ON_THE_DRIVER)
    resumed = ingested(file, tmp_path / "resumed")
    damaged, *intact = written[:4]
    (resumed.folder / next(iter(damaged)).file).write_bytes(b"damaged")
    (resumed.folder / "train-stray.parquet").write_bytes(b"")
    resumed.execute(ON_THE_DRIVER)
    assert damaged in written[5:] and not any(pieces in written[5:] for pieces in intact)

    undisturbed = ingested(file, tmp_path / "undisturbed")
    undisturbed.execute(ON_THE_DRIVER)
    assert (resumed.result, resumed.digest) == (undisturbed.result, undisturbed.digest)
    assert all(entry.is_file for entry in resumed.folder.entries())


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
