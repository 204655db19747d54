"""Adds this version's outline to the folder: `python -m tests.stored.outline`. Old ones stay.

An outline is the stage store that `test_keys.JOBS` would leave, without pixels, features or
weights: every stage's marker, each data set's rows, and each imported model's description.
"""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path

import pyarrow.compute as pc
import pyarrow.parquet as pq
import safetensors.numpy

import univ_ray
from tests.stored.test_keys import JOBS, keys, lay_out
from tests.stored.write import anonymous
from univ_ray.data.shards import COLUMNS, shuffle_samples
from univ_ray.runtime.locks import make_writable
from univ_ray.runtime.stages import Stage


def planned_stages():
    stages, construct = {}, Stage.__init__

    def construct_and_collect(stage, *arguments, **options):
        construct(stage, *arguments, **options)
        stages[f"{stage.kind}/{stage.key[:8]}"] = stage

    Stage.__init__ = construct_and_collect
    names = {name for job in JOBS for name in keys(job).split()}
    return [stages[name] for name in sorted(names)]


def write_outline(stage):
    folder = Path(stage.folder.path)
    folder.mkdir(parents=True, exist_ok=True)
    make_writable(stage.store)
    marker = stage._identity | {"seconds": 0, "result": {}, "files": {}}
    if stage.kind == "import":
        stage.execute(None)
        marker = json.loads((folder / "done.json").read_text())
        (folder / "network-0.safetensors").unlink()
    elif stage.kind == "ingest":
        table = shuffle_samples(stage.samples, stage.seed)
        marker["result"] = {"shards": [], "unreadable": []}
        for split in pc.unique(table["split"]).to_pylist():
            rows = table.filter(pc.field("split") == split).select(COLUMNS)
            pq.write_table(rows, folder / f"{split}.parquet")
            marker["result"]["shards"].append([f"{split}.parquet", split, 0, len(rows)])
        hashes = {"hashes": table["content"].to_numpy()}
        safetensors.numpy.save_file(hashes, folder / "contents.safetensors")
    (folder / "done.json").write_text(json.dumps(marker))


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"outline-{univ_ray.__version__}.tar.xz").absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        lay_out()
        for stage in planned_stages():
            write_outline(stage)
        with tarfile.open(archive, "x:xz") as tar:
            tar.add("new/stages", filter=anonymous)
