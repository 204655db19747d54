import json
import subprocess
import sys
from importlib import resources
from pathlib import Path

import jsonschema
import pytest
import yaml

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
