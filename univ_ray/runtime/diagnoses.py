"""Checks that run on one node: of its software versions, its storage and its GPU."""

from __future__ import annotations

import shutil
import subprocess
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from univ_ray.errors import InputError
from univ_ray.storage import Location
from univ_ray.versions import MISSING, versions

SAME_IMAGE = "Run the same image, or install the same packages, on every node."
_SHARED_STORAGE = (
    "Keep data and --out on s3:// or gs://, or on a disk that all nodes mount under one path."
)
_ON_CPUS = "To run on CPUs, set resources.gpu=false."
_LEAST_DRIVER = {"12": 525, "13": 580}  # by CUDA's major version


@dataclass(frozen=True)
class Diagnosis:
    """The outcome of one check."""

    subject: str
    text: str
    remedy: str = ""
    state: Literal["ok", "warning", "FAILED"] = "ok"

    @classmethod
    def failed(cls, subject: str, text: str, remedy: str) -> Diagnosis:
        return cls(subject, text, remedy, "FAILED")

    def __str__(self) -> str:
        return f"{self.text}. {self.remedy}" if self.remedy else self.text


def software(expected: dict[str, str]) -> Diagnosis:
    """Compare the versions with the driver's. The build may differ, as a head needs no CUDA."""
    installed = versions()
    del installed["mlflow"]  # Only the driver records.
    differing = [
        name
        for name, version in installed.items()
        if version == MISSING or version.partition("+")[0] != expected[name].partition("+")[0]
    ]
    if not differing:
        shown = ("univ-ray", "python", "ray", "torch")
        return Diagnosis("versions", ", ".join(f"{name} {installed[name]}" for name in shown))
    text = ", ".join(
        f"{n} is {installed[n]} here and {expected[n]} on the driver" for n in differing
    )
    is_fatal = "univ-ray" in differing or MISSING in installed.values()
    return Diagnosis("versions", text, SAME_IMAGE, "FAILED" if is_fatal else "warning")


def storage(scratch: Location | None, data: Sequence[Location]) -> Diagnosis:
    """Look for the data, and write into `scratch`, which the driver has just made."""
    places = {where: where for where in data} | ({scratch: scratch.parent} if scratch else {})
    for where, shown in places.items():
        try:
            if not where.exists():
                text = f"{shown}: not every node of the cluster can see it"
                return Diagnosis.failed("storage", text, _SHARED_STORAGE)
            if where is scratch:
                (file := where / uuid.uuid4().hex).write_bytes(b"?")
                file.read_bytes()
        except OSError as error:
            remedy = "Give every node's user or role the right to read the data and write --out."
            return Diagnosis.failed("storage", f"{shown}: cannot be used ({error})", remedy)
    return Diagnosis("storage", f"reaches {', '.join(map(str, places.values()))}")


def gpu() -> Diagnosis:
    """Run a convolution on the GPU, which needs the driver, a kernel for it, and cuDNN."""
    import torch

    name, driver = _nvidia_gpu()
    build = torch.version.cuda or torch.version.hip
    about = f"{name or 'a GPU'}, driver {driver or 'unknown'}, torch for CUDA {build}"
    try:
        with warnings.catch_warnings(action="ignore"):
            ones = torch.ones(1, 1, 3, 3, device="cuda")
            torch.nn.functional.conv2d(ones, ones).item()
    except (RuntimeError, AssertionError) as error:
        cause = str(error).strip().partition("\n")[0].partition(". ")[0]
        remedy = f"{gpu_remedy(cause, build, driver)} {_ON_CPUS}"
        return Diagnosis.failed("GPU", f"torch cannot use the GPU ({about}): {cause}", remedy)
    return Diagnosis("GPU", about)


def require_gpu() -> None:
    """Refuse this process's GPU if torch cannot compute on it, as with a driver that is too old."""
    if (outcome := gpu()).state == "FAILED":
        raise InputError(str(outcome))


def unused_gpu() -> Diagnosis:
    """Warn if the node has an NVIDIA GPU that the job will not use."""
    name, _ = _nvidia_gpu()
    if not name:
        return Diagnosis("GPU", "none")
    remedy = "To use it, install a CUDA build of torch, and leave resources.gpu unset."
    return Diagnosis("GPU", f"its {name} will not be used", remedy, "warning")


def gpu_remedy(cause: str, build: str | None, driver: str) -> str:
    """Say what cures a GPU's failure, given torch's CUDA version and the driver's."""
    if not build:
        return "Install a CUDA build of torch."
    least = _LEAST_DRIVER.get(build.partition(".")[0])
    is_old = driver and least and int(driver.partition(".")[0]) < least
    if is_old or "too old" in cause:
        newer = f"driver {least} or newer" if least else "a newer driver"
        return f"Install {newer}, or a build of torch for an older CUDA."
    if "no kernel image" in cause or "unable to find an engine" in cause:
        return "Install a build of torch that has kernels for this GPU: see docs/clusters.md."
    if not driver:
        return "Install NVIDIA's driver; in a container, also pass the GPU in."
    return "Check with `nvidia-smi` that the GPU is healthy and free."


def _nvidia_gpu() -> tuple[str, str]:
    """Return the first GPU's name and the driver's version, or nothing."""
    if not shutil.which("nvidia-smi"):
        return "", ""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    process = subprocess.run(command, capture_output=True, text=True)
    name, _, driver = process.stdout.partition("\n")[0].rpartition(", ")
    return ("", "") if process.returncode else (name, driver)
