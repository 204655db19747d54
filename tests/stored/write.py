"""Adds this version's archive to the folder: `python -m tests.stored.write`. Old ones stay."""

import contextlib
import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

import safetensors.torch

import univ_ray
from tests.helpers import class_folders, write
from univ_ray.cli import main
from univ_ray.runtime.checksums import MARKER, checksums
from univ_ray.storage import Location

MULDIP = (
    "muldip --source data --target data --out out image_size=16 methods=reference train.width=8"
)
BASE = "--model out/models/reference --target data"
COMMANDS = [
    MULDIP,
    f"semantic {BASE} --source data --out semantic methods=topk signature.top_k=2",
    f"namrank {BASE} captions=captions.csv --out namrank methods=ranking "
    "alignment.hidden=16 alignment.width=8 alignment.epochs=60",
    "search --model semantic/models/topk --collection data --index sparse.parquet",
    "embed --model namrank/models/ranking data --out dense.parquet precision=fp32",
]
MODELS = ["out/models/reference", "semantic/models/topk", "namrank/models/ranking"]
COLOURS = ["blue", "green", "red"]


def features(folder):
    model, preprocess = univ_ray.load(folder)
    return model(preprocess("data/red/0.png")[None])[0].tolist()


def coarsen_the_network():
    """Rounded weights compress to a small archive. All that follows from them is written anew."""
    (file,) = Path("out/stages/train").glob("*/*.safetensors")
    weights = safetensors.torch.load(file.read_bytes())
    coarse = {name: (w * 32).round() / 32 if w.ndim == 4 else w for name, w in weights.items()}
    file.write_bytes(safetensors.torch.save(coarse))
    marker = Location.of(file.with_name(MARKER))
    marker.write_json(marker.read_json() | {"files": checksums(marker.parent)})
    for folder in ("stages/features", "stages/probe", "stages/answers", "models"):
        shutil.rmtree(Path("out", folder))


def anonymous(member):
    """MLflow's own files are left out: their format is MLflow's to keep."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return None if "mlflow.db" in member.name or "mlartifacts" in member.name else member


if __name__ == "__main__":
    archive = Path(__file__).with_name(f"{univ_ray.__version__}.tar.xz").absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for file in class_folders(Path("data"), COLOURS, 10).glob("*/*"):
            os.utime(file, (10**9, 10**9))  # An archive keeps only whole seconds exactly.
        rows = (f"{colour}/{number}.png,{colour}\n" for colour in COLOURS for number in range(10))
        write(Path("captions.csv"), "image,caption\n" + "".join(rows))
        assert main(MULDIP.split()) == 0
        coarsen_the_network()
        for command in COMMANDS:
            assert main(command.split()) == 0
        write(Path("features.json"), json.dumps({model: features(model) for model in MODELS}))
        with tarfile.open(archive, "x:xz") as tar:
            for name in (
                "data",
                "out",
                *MODELS[1:],
                "sparse.parquet",
                "dense.parquet",
                "features.json",
            ):
                tar.add(name, filter=anonymous)
