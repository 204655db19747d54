"""The shipped MLflow server's own flags, against the requests that its UI sends."""

import http.client
import json
import os
import re
import shlex
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.helpers import Server, free_port

pytestmark = pytest.mark.slow

COMPOSE = Path(__file__).parents[2] / "cluster/mlflow/compose.yaml"
ADDRESS = "10.0.0.5"  # only ever a header: every connection goes to 127.0.0.1
SEARCHES = {"experiments/search": {"max_results": 25}, "runs/search": {"experiment_ids": ["0"]}}


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    variables = {"PRIVATE_ADDRESS": ADDRESS, "ARTIFACTS": str(folder / "artifacts")}
    command = yaml.safe_load(COMPOSE.read_text())["services"]["mlflow"]["command"]
    words = shlex.split(re.sub(r"\$\{(\w+)[^}]*\}", lambda name: variables[name[1]], command))
    local = {"--host": "127.0.0.1", "--port": port, "--backend-store-uri": "sqlite:///mlflow.db"}
    for flag, value in local.items():
        words[words.index(flag) + 1] = value
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Server([*words, "--workers", 1], port, cwd=folder, env=variables):
        yield port


def post(port, search, host, origin):
    headers = {"Host": host, "Origin": origin, "Content-Type": "application/json"}
    body = json.dumps(SEARCHES[search])
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request("POST", f"/ajax-api/2.0/mlflow/{search}", body, headers)
        response = connection.getresponse()
        return response.status, response.read().decode()


@pytest.mark.parametrize(
    "host", [f"{ADDRESS}:5000", "localhost:5000", "127.0.0.1:5000", "localhost:5001"]
)
def test_the_ui_works_at_the_private_address_and_through_a_tunnel(port, host):
    for search in SEARCHES:
        status, text = post(port, search, host, f"http://{host}")
        assert status == 200, text


@pytest.mark.parametrize(
    "origin", ["http://elsewhere.example", "http://10.0.0.6:5000", f"http://{ADDRESS}:8080"]
)
def test_a_page_from_another_origin_is_refused(port, origin):
    status, text = post(port, "runs/search", f"{ADDRESS}:5000", origin)
    assert status == 403
    assert "Cross-origin" in text


def test_another_name_for_the_server_is_refused(port):
    status, text = post(port, "runs/search", "elsewhere.example:5000", f"http://{ADDRESS}:5000")
    assert status == 403
    assert "Host header" in text
