"""Timing a call, and timing a command while watching its memory."""

from __future__ import annotations

import contextlib
import csv
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_SAMPLE_SECONDS = 5  # Each look at the memory takes a tenth of a second from the job's cores.


def shared_data(name: str) -> Path:
    if not os.environ.get("UNIV_RAY_DATA"):
        sys.exit("Set UNIV_RAY_DATA to the data sets' folder: see docs/results.md.")
    return Path(os.environ["UNIV_RAY_DATA"], name)


def column(file: Path, name: str) -> list[float]:
    return [float(row[name]) for row in csv.DictReader(file.read_text("utf-8").splitlines())]


def timed(call: Callable[..., T], *arguments: object) -> tuple[float, T]:
    started = time.perf_counter()
    result = call(*arguments)
    return time.perf_counter() - started, result


def python(*words: object) -> str:
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True).stdout


def in_new_process(module: str, call: str, variables: dict[str, str]) -> Any:
    """The call's result. The allocator reads its variables only as a process starts."""
    code = f"import json, {module}; print(json.dumps({module}.{call}))"
    output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables)
    return json.loads(output.splitlines()[-1])


@dataclass
class Usage:
    seconds: float = 0
    all_gb: float = 0  # the peak over every process together; shared pages count once
    driver_gb: float = 0


def run_job(*arguments: object) -> Usage:
    usage, started = Usage(), time.perf_counter()
    command = [sys.executable, "-m", "univ_ray", *map(str, arguments)]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as driver:
        while driver.returncode is None:
            with contextlib.suppress(psutil.Error):
                family = [driver, *driver.children(recursive=True)]
                sizes = [process.memory_full_info().pss / 1e9 for process in family]
                usage.all_gb = max(usage.all_gb, sum(sizes))
                usage.driver_gb = max(usage.driver_gb, sizes[0])
            with contextlib.suppress(psutil.TimeoutExpired):
                driver.wait(_SAMPLE_SECONDS)
    if driver.returncode:
        sys.exit(driver.returncode)
    usage.seconds = time.perf_counter() - started
    return usage
