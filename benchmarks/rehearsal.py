"""configs/imagenet.yaml through `ray job submit` on three nodes, one of which is lost on the way.

python -m benchmarks.rehearsal [--share 0.1 1] [--bucket] [--data DIR] [--out DIR] [KEY=VALUE ...]
"""

import argparse
import contextlib
import itertools
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.imagenet_data import CONFIG, lay_out
from benchmarks.mock_bucket import Bucket, mock_bucket
from univ_ray.runtime.checksums import MARKER
from univ_ray.storage import Location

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
    requests: int  # so far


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


def has_checkpoint(out: Location, bucket: Bucket | None) -> bool:
    if bucket:  # A look of our own would count among the job's requests.
        return any("PUT" in line and "/checkpoint.json" in line for line in bucket.requests())
    return any(Path(out.path).glob("stages/.checkpoints/*/*/checkpoint.json"))


def rehearse(
    data: Location, out: Location, settings: list[str], bucket: Bucket | None
) -> list[Look]:
    job = [sys.executable, "-m", "univ_ray", "muldip"]
    os.environ["UNIV_RAY_DATA"] = str(data)
    with three_nodes() as cluster:
        submit = [str(Path(sys.executable).with_name("ray")), "job", "submit"]
        submit += ["--address", f"http://{cluster.head_node.webui_url}", "--", *job]
        client = subprocess.Popen([*submit, f"--config={CONFIG}", f"--out={out}", *TINY, *settings])
        looks = []
        is_lost = False
        while client.poll() is None:
            sizes = largest_gb(" ".join(job)), largest_gb("ray::")
            looks.append(Look(time.time(), *sizes, len(bucket.requests()) if bucket else 0))
            if not is_lost and has_checkpoint(out, bucket):
                lose_a_node(cluster)
                is_lost = True
            time.sleep(1)
    if client.returncode or not is_lost:
        sys.exit("The job failed, or ended before a node was lost.")
    return [look for look in looks if look.driver_gb]


def show(out: Location, looks: list[Look]) -> None:
    """Print what was seen while each kind of stage ran. Kinds may overlap."""
    spans = defaultdict(list)
    for info in (out / "stages").walk():
        if info.base_name == MARKER:
            marker, end = replace(out, path=info.path).read_json(), info.mtime.timestamp()
            spans[marker["kind"]].append((end - marker["seconds"], end))
    spans["planning"] = [(looks[0].when, min(map(min, spans.values()))[0])]
    in_order = sorted(spans.items(), key=lambda pair: min(pair[1]))
    for kind, own in [*in_order, ("all", [(looks[0].when, looks[-1].when)])]:
        during = [
            now._replace(requests=now.requests - before.requests)
            for before, now in itertools.pairwise(looks)
            if any(start <= now.when and before.when <= end for start, end in own)
        ]
        _, driver, worker, requests = zip(Look(0, 0, 0, 0), *during, strict=True)
        print(
            f"{kind} ({len(own)}): {sum(end - start for start, end in own):.0f} s, "
            f"driver {max(driver):.2f} GB, worker {max(worker):.2f} GB, {sum(requests)} requests"
        )


def main(share: float, scratch: Path, arguments: argparse.Namespace) -> None:
    folder = Path(arguments.data or scratch, f"{share:g}")
    if not folder.exists():
        lay_out(folder, share)
    os.environ["XDG_CACHE_HOME"] = str(scratch / f"cache-{share:g}")
    data, out = Location.of(folder), Location.of(scratch / f"out-{share:g}")
    with mock_bucket(delay=0.02) if arguments.bucket else contextlib.nullcontext() as bucket:
        if bucket:
            data, out = bucket.uploaded(data), bucket.root / "out"
        show(out, rehearse(data, out, arguments.settings, bucket))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--bucket", action="store_true", help="use moto, and no shared disk")
    parser.add_argument("--data", type=Path, help="where the generated images are kept")
    parser.add_argument("--out", type=Path, help="where the outputs are kept")
    parser.add_argument("settings", nargs="*")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        for one in given.share:
            main(one, given.out or Path(temporary), given)
