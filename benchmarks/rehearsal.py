"""`fit` through `ray job submit` on three nodes. One is drained, and the bucket is throttled.

python -m benchmarks.rehearsal [--share 0.1 1] [--data DIR] [--data-in-bucket] [KEY=VALUE ...]
"""

import argparse
import contextlib
import itertools
import os
import re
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
import torch

from benchmarks.imagenet_data import SIDE, lay_out
from benchmarks.mock_bucket import Bucket, mock_bucket
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec, default_view
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.stages import read_markers
from univ_ray.storage import Location

RAY = str(Path(sys.executable).with_name("ray"))
JOB = sys.executable, str(Path(__file__).parents[1] / "jobs/fit.py")
# One epoch of a tiny network. Its weights are random, so it needs a high rate.
TINY = (
    *("minutes=60", "trials=0", "finetune.depth=all", "finetune.epochs=1"),
    *("finetune.learning_rate=0.01", "finetune.batch_size=256", "resources.workers=2"),
    *("resources.hold_gb=0", "resources.checkpoint_minutes=0"),
)
THROTTLED_SECONDS, THROTTLED_EVERY = 4, 40
NODE = {"object_store_memory": 2**28}


class Look(NamedTuple):
    when: float
    driver_gb: float  # at its peak so far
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


def find_processes(title: str) -> list[psutil.Process]:
    matching = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith(title):
                matching.append(process)
    return matching


def measure_peak_gb(title: str) -> float:
    """Return the greatest resident size that one of these processes has had."""
    peaks = [0]
    for process in find_processes(title):
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{process.pid}/status").read_text("utf-8")
            peaks += map(int, re.findall(r"VmHWM:\s*(\d+)", status))
    return max(peaks) * 1024 / 1e9


def drain_a_node(cluster: Any) -> None:
    """Drain a training worker's node, as when a spot machine is reclaimed, and add another."""
    raylet = find_processes("ray::RayTrainWorker")[0].ppid()
    (node,) = (
        n for n in cluster.worker_nodes if n.all_processes["raylet"][0].process.pid == raylet
    )
    command = ["drain-node", "--address", cluster.address, "--node-id", node.node_id]
    command += ["--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "reclaimed"]
    subprocess.run([RAY, *command, "--deadline-remaining-seconds", "1"], check=True)
    cluster.remove_node(node, allow_graceful=True)
    cluster.add_node(num_cpus=1, **NODE)


def rehearse(arguments: list[str], bucket: Bucket) -> list[Look]:
    with three_nodes() as cluster:
        submit = [RAY, "job", "submit", "--address", f"http://{cluster.head_node.webui_url}"]
        client = subprocess.Popen([*submit, "--", *JOB, *arguments])
        looks = []
        is_drained, throttled_at = False, time.time()
        while client.poll() is None:
            peaks = measure_peak_gb(" ".join(JOB)), measure_peak_gb("ray::")
            looks.append(Look(time.time(), *peaks, len(requests := bucket.requests())))
            if time.time() > throttled_at + THROTTLED_EVERY:
                bucket.throttle(THROTTLED_SECONDS)
                throttled_at = time.time()
            # By the log, since a look of our own would count among the job's requests.
            puts = (line for line in requests if line.startswith("PUT"))
            if not is_drained and any("/checkpoint.json" in line for line in puts):
                drain_a_node(cluster)
                is_drained = True
            time.sleep(1)
    if client.returncode or not is_drained:
        sys.exit("The job failed, or ended before a node was drained.")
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
    for kind, times in [*in_order, ("all", [(looks[0].when, looks[-1].when)])]:
        during = [
            now._replace(requests=now.requests - before.requests)
            for before, now in itertools.pairwise(looks)
            if any(start <= now.when and before.when <= end for start, end in times)
        ]
        _, driver, worker, requests = zip(Look(0, 0, 0, 0), *during, strict=True)
        print(
            f"{kind} ({len(times)}): {sum(end - start for start, end in times):.0f} s, "
            f"driver {max(driver):.2f} GB, worker {max(worker):.2f} GB, {sum(requests)} requests"
        )


def check_tuning(out: Location) -> None:
    """Exit unless the recommended model was tuned on the whole training split."""
    (target,) = (out / "summary.json").read_json()["targets"].values()
    ingests = [
        marker["result"]["shards"] for marker in read_markers(out / "stages/ingest").values()
    ]
    training = max(sum(s[-1] for s in shards if s[1] == "train") for shards in ingests)
    print(f"{training:,} training images; {target}")
    if target["tuned_on"] != training:
        sys.exit("It was not tuned on every training image.")


def main(share: float, scratch: Path, arguments: argparse.Namespace) -> None:
    folder = Path(arguments.data or scratch, f"{share:g}", "imagenet")
    if not folder.exists():
        lay_out(folder, share)
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    (model := Location.of(scratch / "tiny")).mkdir()
    torch.manual_seed(0)
    Network(NetworkSpec(backbone="small", view=default_view(SIDE), neck=8)).save(model)
    with mock_bucket(delay=0.02) as bucket:
        data, out = Location.of(folder), bucket.root / "out"
        if arguments.data_in_bucket:
            data = bucket.uploaded(data)
        job = [str(data), f"--model={model}", f"--out={out}", *TINY, *arguments.settings]
        show(out, rehearse(job, bucket))
        print(
            f"{sum(line.startswith('503') for line in bucket.requests())} requests were throttled"
        )
        check_tuning(out)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=float, nargs="+", default=[0.1, 1])
    parser.add_argument("--data", type=Path, help="where the generated images are kept")
    parser.add_argument("--data-in-bucket", action="store_true", help="and not on a shared disk")
    parser.add_argument("settings", nargs="*")
    given = parser.parse_args()
    for each in given.share:
        with tempfile.TemporaryDirectory() as temporary:
            main(each, Path(temporary), given)
