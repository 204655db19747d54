"""The `browse` command: MLflow's UI on the runs in an output folder."""

import contextlib
import os
import socket
import sqlite3
import subprocess
import sys
import tempfile

from univ_ray.errors import InputError, StageError
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.tracking.relocation import relocate_artifacts
from univ_ray.tracking.store import LOCAL_PORT, runs_address, sqlite_uri

_HOST = "127.0.0.1"  # The UI has no login.
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",  # It starts processes that only GenAI needs.
}


def browse(out: str, port: int = LOCAL_PORT) -> None:
    """Serve the folder's runs until Ctrl-C. A bucket's database is read through a local copy."""
    folder = Location.of(out).required()
    database = folder / "mlflow.db"
    if not (folder.is_dir() and database.exists()):
        raise InputError(
            f"{folder}: it has no mlflow.db. Give a job's --out. "
            "If the job had a tracking server, its runs are there."
        )
    _check_free(port)
    with tempfile.TemporaryDirectory() as scratch:
        if folder.scheme:
            database.copy_to(database := Location.of(scratch) / "mlflow.db")
            say("This is a copy of the runs: what you change here is not saved.", stderr=True)
        try:
            relocate_artifacts(database, folder)
            experiment = _find_latest_experiment(database)
        except sqlite3.Error as error:
            raise InputError(
                f"{folder / 'mlflow.db'}: it cannot be used ({error}). "
                "Copy the whole folder again, to a place where you may write."
            ) from None
        say(f"Open {runs_address(f'http://{_HOST}:{port}', experiment)}", "bold")
        say("MLflow takes a few seconds to start. Ctrl-C stops it.")
        _serve(database, port)


def _check_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"Port {port} cannot be used ({error}). Choose another --port.") from None


def _find_latest_experiment(database_file: Location) -> str:
    with contextlib.closing(sqlite3.connect(database_file.path)) as database:
        query = "SELECT experiment_id FROM runs ORDER BY start_time DESC LIMIT 1"
        (experiment,) = database.execute(query).fetchone() or [0]
    return str(experiment)


def _serve(database: Location, port: int) -> None:
    command = [sys.executable, "-m", "mlflow", "ui", "--backend-store-uri", sqlite_uri(database)]
    command += ["--host", _HOST, "--port", str(port), "--workers", "1"]
    command += ["--uvicorn-opts", "--log-level warning"]  # Its log would scroll the address away.
    with subprocess.Popen(command, env=_ENVIRONMENT | os.environ) as server:
        try:
            if server.wait():
                raise StageError("MLflow's server has stopped. Its message is above.")
        except KeyboardInterrupt:
            server.terminate()  # It passes that on to its worker, which a kill would leave running.
