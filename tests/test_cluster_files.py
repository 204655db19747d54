import json
import re
import subprocess
import sys
import tomllib
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

FOLDER = Path(__file__).parent.parent / "cluster"


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_cloud_definition_is_valid_private_and_scales_from_zero(cloud):
    text = (FOLDER / f"{cloud}.yaml").read_text()
    config = yaml.safe_load(text)
    schema = resources.files("ray") / "autoscaler/ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["provider"]["use_internal_ips"]
    assert "0.0.0.0" not in text
    assert {kind["min_workers"] for kind in config["available_node_types"].values()} == {0}
    for role in ("head", "worker"):
        assert "RAY_AUTH_MODE=token ray start" in config[f"{role}_start_ray_commands"][-1]


def test_a_g2_machine_boots_from_a_disk_that_it_takes_in_its_own_zone():
    config = yaml.safe_load((FOLDER / "gcp.yaml").read_text())
    machine = config["available_node_types"]["gpu"]["node_config"]
    assert machine["machineType"].startswith("g2-")
    # Ray expands a bare machine type to a URL, but not a bare disk type.
    types = f"zones/{config['provider']['availability_zone']}/diskTypes"
    (disk,) = machine["disks"]
    assert disk["initializeParams"].get("diskType") in (f"{types}/pd-balanced", f"{types}/pd-ssd")


def test_the_image_pins_a_cuda_12_torch_that_the_package_accepts():
    text = (FOLDER / "Dockerfile").read_text().replace("\\\n", "")
    assert re.search(r"^ARG CUDA=cu12\d$", text, re.MULTILINE)
    first, second = re.findall(r"^RUN pip install .*", text, re.MULTILINE)
    assert "--index-url https://download.pytorch.org/whl/${CUDA} " in first
    pins = dict(re.findall(r"(\S+)==(\S+)", first))
    assert set(pins) == {"torch", "torchvision"}
    # Outside these bounds, the second install would quietly swap in PyPI's build.
    pins |= re.findall(r"(\S+)==(\S+)", second)
    project = tomllib.loads((FOLDER.parent / "pyproject.toml").read_text())["project"]
    bounds = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    for name, version in pins.items():
        assert version in bounds[name], name


@pytest.mark.parametrize(
    ("labels", "ports"),
    [
        ({"name": "kuberay-operator", "component": "kuberay-operator"}, [8265]),
        ({"name": "kuberay", "component": "kuberay-operator"}, [8265]),
        ({"name": "kuberay", "created-by": "kuberay-operator"}, []),
    ],
    ids=["Helm's operator", "kustomize's operator", "another Ray cluster"],
)
def test_from_other_namespaces_only_the_operator_connects_and_only_to_submit(labels, ports):
    _, policy, _ = yaml.safe_load_all((FOLDER / "kuberay.yaml").read_text())
    labels = {f"app.kubernetes.io/{key}": value for key, value in labels.items()}
    admitted = [
        port["port"]
        for rule in policy["spec"]["ingress"]
        for peer in rule["from"]
        if peer.get("namespaceSelector") == {}
        and peer["podSelector"]["matchLabels"].items() <= labels.items()
        for port in rule.get("ports", [{"port": "all"}])
    ]
    assert admitted == ports


def test_the_tracking_server_follows_the_compose_schema():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    assert subprocess.run([*check, FOLDER / "mlflow/compose.yaml"]).returncode == 0


def test_the_kubernetes_job_runs_a_shipped_config_behind_a_token():
    *_, job = yaml.safe_load_all((FOLDER / "kuberay.yaml").read_text())
    _, script, _, config, *_ = job["spec"]["entrypoint"].split()
    assert all((FOLDER.parent / path).exists() for path in (script, config))
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    version = job["spec"]["rayClusterSpec"]["rayVersion"]
    assert f"ray=={version} " in (FOLDER / "Dockerfile").read_text()
