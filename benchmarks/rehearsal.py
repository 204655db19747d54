"""configs/imagenet.yaml through `ray job submit` on three nodes, one of which is lost on the way.

python -m benchmarks.rehearsal [--share 0.1 1] [--data DIR] [--out DIR] [KEY=VALUE ...]
"""

import argparse
import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.imagenet_data import CONFIG, lay_out

# Every kind of stage, with a tiny network for one epoch. The other methods only add networks.
TINY = (
    *("train.backbone=small", "image_size=8", "train.width=32", "train.epochs=1"),
    *("train.batch_size=1024", "train.learning_rate=0.2", "methods=[muldip]"),
    *("groupings=[clustering]", "resources.hold_gb=0", "resources.checkpoint_minutes=0.1"),
)
NODE = {"object_store_memory": 2**28}


class Look(NamedTuple):
    when: float
    driver_gb: float
    worker_gb: float  # of the largest


@contextlib.contextmanager
def three_nodes() -> Iterator[Any]:
    os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        cluster.add_node(num_cpus=0, include_dashboard=True, **NODE)
        for _ in range(2):
            cluster.add_node(num_cpus=1, **NODE)
        yield cluster
    finally:
        cluster.shutdown()


def processes(title: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * " ".join(process.cmdline()).startswith(title)
    return found


def largest_gb(title: str) -> float:
    sizes = [0]
    for process in processes(title):
        with contextlib.suppress(psutil.Error):
            sizes.append(process.memory_info().rss)
    return max(sizes) / 1e9


def lose_a_node(cluster: Any) -> None:
    raylet = processes("ray::RayTrainWorker")[0].ppid()
    (node,) = (
        n for n in cluster.worker_nodes if n.all_processes["raylet"][0].process.pid == raylet
    )
    cluster.remove_node(node, allow_graceful=False)
    cluster.add_node(num_cpus=1, **NODE)


def rehearse(data: Path, out: Path, settings: list[str]) -> list[Look]:
    os.environ |= {"UNIV_RAY_DATA": str(data), "XDG_CACHE_HOME": f"{out}-cache"}
    job = [sys.executable, "-m", "univ_ray", "muldip"]
    with three_nodes() as cluster:
        submit = [str(Path(sys.executable).with_name("ray")), "job", "submit"]
        submit += ["--address", f"http://{cluster.head_node.webui_url}", "--", *job]
        client = subprocess.Popen([*submit, f"--config={CONFIG}", f"--out={out}", *TINY, *settings])
        looks = []
        is_lost = False
        while client.poll() is None:
            looks.append(Look(time.time(), largest_gb(" ".join(job)), largest_gb("ray::")))
            if not is_lost and any(out.glob("stages/train/*/checkpoints/*/progress.json")):
                lose_a_node(cluster)
                is_lost = True
            time.sleep(1)
    if client.returncode or not is_lost:
        sys.exit("The job failed, or ended before a node was lost.")
    return [look for look in looks if look.driver_gb]


def show(out: Path, looks: list[Look]) -> None:
    spans = defaultdict(list)
    for file in out.glob("stages/*/*/done.json"):
        marker, end = json.loads(file.read_text("utf-8")), file.stat().st_mtime
        spans[marker["kind"]].append((end - marker["seconds"], end))
    spans["planning"] = [(looks[0].when, min(map(min, spans.values()))[0])]
    for kind, own in [
        *sorted(spans.items(), key=lambda pair: min(pair[1])),
        ("all", [(looks[0].when, looks[-1].when)]),
    ]:
        during = [one for one in looks if any(a - 1 <= one.when <= b + 1 for a, b in own)]
        _, driver, worker = map(max, zip(Look(0, 0, 0), *during, strict=True))
        seconds = sum(end - start for start, end in own)
        print(
            f"{kind} ({len(own)}): {seconds:.0f} s, driver {driver:.2f} GB, worker {worker:.2f} GB"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--data", type=Path, help="where the generated images are kept")
    parser.add_argument("--out", type=Path, help="where the outputs are kept")
    parser.add_argument("settings", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folders = {
            share: Path(arguments.data or scratch, f"{share:g}") for share in arguments.share
        }
        for share, folder in folders.items():
            if not folder.exists():
                lay_out(folder, share)
        for share, folder in folders.items():
            out = Path(arguments.out or scratch, f"out-{share:g}")
            show(out, rehearse(folder, out, arguments.settings))
