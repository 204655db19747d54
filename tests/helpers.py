import contextlib
import csv
import io
import json
import os
import socket
import subprocess
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from univ_ray.config import gather, validate_settings
from univ_ray.data.images import decode
from univ_ray.data.reading import read_images

COLOURS = {
    "red": (200, 40, 40),
    "green": (40, 200, 40),
    "blue": (40, 40, 200),
    "yellow": (200, 200, 40),
    "cyan": (40, 200, 200),
    "pink": (200, 40, 200),
}


def picture(key, colour="red", side=20, noise=30):
    """A noisy patch of colour. The same key gives the same pixels."""
    rng = np.random.default_rng(zlib.crc32(str(key).encode()))
    base = np.array(COLOURS.get(colour, (128, 128, 128))) + rng.normal(0, noise / 2, 3)
    pixels = base + rng.normal(0, noise, (side, side + 4, 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content = encoded(content)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def class_folders(root, classes, count, noise=30):
    for name in classes:
        for index in range(count):
            key = (root.name, name, index)
            write(root / name / f"{index}.png", picture(key, name, noise=noise))
    return root


WEAVES = {"rows": (0, 1), "columns": (1, 0), "checks": (1, 1), "plain": (0, 0)}


def weave_folders(root, classes, count):
    """A faint weave under strong blotches of colour: only a trained network tells the classes."""
    x, y = np.meshgrid(np.arange(16), np.arange(16))
    for name in classes:
        for index in range(count):
            rng = np.random.default_rng(zlib.crc32(f"{root.name} {name} {index}".encode()))
            blotches = Image.fromarray(rng.integers(40, 216, (3, 3, 3), dtype=np.uint8))
            across, down = WEAVES[name]
            weave = 12 * (-1) ** (across * x + down * y + rng.integers(2))
            pixels = np.asarray(blotches.resize((16, 16), Image.Resampling.BILINEAR))
            image = Image.fromarray((pixels + weave[:, :, None]).astype(np.uint8))
            write(root / name / f"{index}.png", image)
    return root


def pretend_gpus():
    """The environment in which a Ray's workers compute on a pretend device."""
    folder = Path(__file__).parent / "gpu/pretend"
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def contents(samples):
    """What a data set says, whatever its layout: each image's pixels, classes and split."""
    rows, pixels, skipped = read_images(samples.root, samples.table, lambda b: decode(b).tobytes())
    assert not skipped
    return sorted(
        (zlib.crc32(image), [samples.classes[label] for label in row["labels"]], row["split"])
        for row, image in zip(rows.to_pylist(), pixels, strict=True)
    )


def labels_by_id(samples):
    rows = samples.table.to_pylist()
    return {row["id"]: [samples.classes[label] for label in row["labels"]] for row in rows}


def read_csv(path_or_text):
    text = path_or_text if isinstance(path_or_text, str) else path_or_text.read_text("utf-8")
    return list(csv.DictReader(io.StringIO(text)))


def stages(out, kind="*"):
    return {p.parent: json.loads(p.read_text()) for p in out.glob(f"stages/{kind}/*/done.json")}


def scores(out):
    return {(r["method"], r["target"]): float(r["score"]) for r in read_csv(out / "scores.csv")}


def feature_file(path, rows=900, classes=6, width=16, noise=1.0, seed=0, **columns):
    """Gaussian classes. The thirds of the file are the three splits."""
    rng, labels = np.random.default_rng(seed), np.arange(rows) % classes
    features = 2 * np.eye(classes, width)[labels] + noise * rng.normal(size=(rows, width))
    table = {
        "id": [f"row {index}" for index in range(rows)],
        "label": [f"class {label}" for label in labels],
        "split": np.repeat(["train", "val", "test"], rows // 3),
        "features": list(features.astype(np.float32)),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(table | columns), path, row_group_size=200)
    return path


def until(condition, seconds=240):
    """The condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.5)
    return value


def stop(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        for each in [*psutil.Process(process.pid).children(recursive=True), process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


def processes_named(title):
    """Among those that the tests started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, command, port, **options):
        self.command, self.port, self.options = list(map(str, command)), port, options

    def __enter__(self):
        self.log = tempfile.TemporaryFile("w+")
        output = {"stdout": self.log, "stderr": self.log}
        self.process = subprocess.Popen(self.command, **output, **self.options)
        until(self._listens)
        return self

    def __exit__(self, *_):
        stop(self.process)
        self.log.close()

    def _listens(self):
        if self.process.poll() is not None:
            self.log.seek(0)
            raise AssertionError(f"{self.command} ended: {self.log.read()[-3000:]}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def small_model(folder):
    """An untrained network, which is enough to tell colours apart."""
    import torch

    from univ_ray.models.network import Network
    from univ_ray.models.spec import NetworkSpec, default_view
    from univ_ray.storage import Location

    torch.manual_seed(0)
    folder.mkdir()
    Network(NetworkSpec(backbone="small", view=default_view(16), neck=32)).save(Location.of(folder))
    return folder


def download(folder):
    """A stand-in for pretrained weights, which sees the blotches of `weave_folders` best."""
    import torch

    from univ_ray.models.network import Network
    from univ_ray.storage import Location

    network = Network.load(Location.of(small_model(folder))).train()
    files = sorted(weave_folders(folder.with_name("pretraining"), WEAVES, 16).glob("*/*"))
    images = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 255
    for _ in range(30):  # for the statistics of batch normalisation
        network(images)
    network.save(Location.of(folder))
    return folder


def load_settings(kind, config=None, flags=None, overrides=()):
    return validate_settings(kind, gather(config, flags, overrides))
