import subprocess
import sys

import pytest
import torch

from tests.helpers import class_folders, free_port, small_model, write
from univ_ray.cli import main
from univ_ray.runtime import autoscaler, cluster, diagnoses
from univ_ray.runtime.plan import Plan
from univ_ray.storage import Location
from univ_ray.versions import versions


@pytest.mark.parametrize(
    ("cause", "build", "driver", "remedy"),
    [
        ("Torch not compiled with CUDA enabled", None, "580.65", "a CUDA build"),
        ("CUDA error: initialization error", "13.0", "550.54.15", "driver 580 or newer"),
        ("The NVIDIA driver on your system is too old", "12.6", "", "driver 525 or newer"),
        ("CUDA error: no kernel image is available", "13.0", "580.65", "kernels for this GPU"),
        ("Found no NVIDIA driver on your system", "13.0", "", "Install NVIDIA's driver"),
    ],
)
def test_each_failure_of_a_gpu_has_its_remedy(cause, build, driver, remedy):
    assert remedy in diagnoses.gpu_remedy(cause, build, driver)


@pytest.mark.parametrize(
    ("drivers", "state"),
    [
        ({"torch": versions()["torch"].partition("+")[0] + "+other"}, "ok"),
        ({"timm": "0.1"}, "warning"),
        ({"univ-ray": "0.0"}, "FAILED"),
    ],
)
def test_versions_are_compared_with_the_drivers(drivers, state):
    assert diagnoses.software(versions() | drivers).state == state


def test_a_folder_that_a_node_cannot_see_or_write_fails(tmp_path):
    here, file = Location.of(tmp_path), Location.of(write(tmp_path / "file", ""))
    assert diagnoses.storage(here, [file]).state == "ok"
    assert "gone: not every node" in diagnoses.storage(here, [here / "gone"]).text
    assert "cannot be used" in diagnoses.storage(file, []).text


def test_faiss_never_joins_torch_in_a_process():
    code = (
        "import sys, numpy; from univ_ray import neighbours as n; rows = numpy.eye(300)[:, :8] + 1;"
        "n.kmeans(rows, 2, 0); n.cosine_search(rows, rows, 1);"
        "n.quantize(rows, n.train_codebooks(rows, 2, 1, 0)); sys.exit('faiss' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_private_call_that_fails_leaves_a_fixed_cluster(ray_session, monkeypatch):
    monkeypatch.setattr(autoscaler, "_answers", {})
    monkeypatch.setitem(sys.modules, "ray.core.generated.autoscaler_pb2", None)
    with pytest.warns(UserWarning, match="only the nodes that are up"):
        assert not autoscaler.manages_nodes()


@pytest.mark.parametrize(
    ("limit", "granted", "requests"),
    [(3, [2, 2, 3, 3, 1], [2, 4]), (None, [0] * 5, [2])],
    ids=["it answers", "it is silent, as on a fixed KubeRay cluster"],
)
@pytest.mark.filterwarnings("ignore:Ray's autoscaler")
def test_the_autoscaler_is_not_asked_what_it_has_already_answered(
    ray_session, monkeypatch, limit, granted, requests
):
    def answer(request, slots_up):
        made.append(request.slots)
        if limit is None:
            raise TimeoutError("it does not answer")
        return min(limit, request.slots)

    made = []
    monkeypatch.setattr(autoscaler, "_answers", {})
    monkeypatch.setattr(autoscaler, "_request_slots", answer)
    phases = [Plan(slots, 1, 1, False) for slots in (2, 2, 4, 8, 1)]
    assert [autoscaler.slots_granted(plan, lambda: 0) for plan in phases] == granted
    assert made == requests


def test_a_local_job_makes_no_private_call(ray_session, monkeypatch):
    monkeypatch.delattr(autoscaler, "manages_nodes")
    assert cluster.is_private()


def test_doctor_gives_a_remedy_for_each_failure(ray_session, tmp_path, capsys):
    out, server = write(tmp_path / "file", "") / "runs", f"http://127.0.0.1:{free_port()}"
    assert main(["doctor", "--out", str(out), f"tracking.uri={server}"]) == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert len(failed) == 2
    assert "Check tracking.uri" in failed[0]
    assert "Check --out" in failed[1]


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would work")
def test_a_gpu_that_torch_cannot_use_is_refused_before_ingest(tmp_path):
    """The caller's own Ray leases a GPU that is not there."""
    data, model = class_folders(tmp_path / "data", ["red", "blue"], 6), small_model(tmp_path / "m")
    code = (
        "import os, sys; os.environ['RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER'] = '0'; import ray;"
        "ray.init(num_gpus=1, include_dashboard=False);"
        "from univ_ray.cli import main; sys.exit(main())"
    )
    job = ["transfer", "--model", model, "--target", data, "--out", tmp_path / "out"]
    done = subprocess.run([sys.executable, "-c", code, *job], capture_output=True, text=True)
    assert done.returncode == 2
    assert "torch cannot use the GPU" in done.stderr
    assert "resources.gpu=false" in done.stderr
    assert not (tmp_path / "out/stages/ingest").exists()
