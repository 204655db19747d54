"""Where MLflow keeps a job's runs: on a server, or in a SQLite file in the output folder."""

import contextlib
import logging
import os
import re
import shlex
import shutil
import sqlite3
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat

from univ_ray.errors import InputError
from univ_ray.settings import Section
from univ_ray.storage import Location, user_cache
from univ_ray.tracking.relocation import ARTIFACTS, artifact_root, relocate_artifacts

LOCAL_PORT = 5000  # MLflow's default
_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The scheduler waits while MLflow retries, so the tracker does its own waiting.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}
# These have rows even in a new database.
_SEEDED_TABLES = {"alembic_version", "workspaces", "sqlite_sequence"}


class TrackingSettings(Section):
    uri: str | None = None
    """Any MLflow tracking URI. By default MLFLOW_TRACKING_URI, else OUT/mlflow.db. Never logged."""
    experiment: Annotated[str, Field(min_length=1, max_length=500)] = "univ-ray"
    """The MLflow experiment."""
    wait_minutes: NonNegativeFloat = 10
    """How long a finished job waits for a tracking server that is down."""


class Store:
    """An open MLflow store and its experiment. A bucket's database is used through a local copy."""

    def __init__(self, settings: TrackingSettings, out: Location) -> None:
        given = _given_uri(settings)
        self.out = out
        self.is_embedded = not given
        self._stored = self._working = out / "mlflow.db"
        if out.scheme and not given:  # SQLite needs a disk.
            self._scratch = tempfile.TemporaryDirectory()
            self._working = Location.of(self._scratch.name) / "mlflow.db"
            if self._stored.exists():
                self._stored.copy_to(self._working)
        self._uri = given or sqlite_uri(self._working)
        if not given and (not self._working.exists() or _is_unused(self._working)):
            # MLflow takes seconds to create one in place, and cannot open what a kill leaves.
            (self._working.parent / "mlflow.db-journal").remove()
            self._working.replace_with(_empty_database())
        with _connecting(self._uri) as self.client:
            if self.is_embedded:
                relocate_artifacts(self._working, out)
            self.experiment = self._open_experiment(settings.experiment)

    def describe(self, error: Exception) -> str:
        return _describe_failure(self._uri, error)

    def keep(self) -> None:
        """Put the working copy of the database, if there is one, into the output folder."""
        if self._working != self._stored:
            self._working.copy_to(self._stored)

    def artifact_folder(self, artifact_uri: str) -> Location | None:
        """Return the artifacts' folder if it lies in the output folder, or else None.

        We write there ourselves: MLflow would need a bucket's SDK, and would copy weights that can
        be hard-linked.
        """
        prefix = f"{artifact_root(self.out)}/"
        inside = artifact_uri.startswith(prefix)
        return self.out / ARTIFACTS / artifact_uri.removeprefix(prefix) if inside else None

    def how_to_open(self) -> list[str]:
        """Say how to see the table of runs: its address, after any command that serves it."""
        shown = _without_password(self._uri)
        if shown.startswith("http"):
            return [runs_address(shown, self.experiment)]
        if self.is_embedded:
            out = self.out.uri if self.out.scheme else _shorten(Path(self.out.path))
            command = [_find_program("univ-ray"), "browse", out]
        else:
            command = [_find_program("mlflow"), "ui", "--backend-store-uri", shown]
        address = runs_address(f"http://127.0.0.1:{LOCAL_PORT}", self.experiment)
        return [shlex.join(command), f"then open {address}"]

    def _open_experiment(self, name: str) -> str:
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise ValueError(f"its experiment {name!r} was deleted; set tracking.experiment")
            return experiment.experiment_id
        from mlflow.exceptions import MlflowException

        # A server keeps artifacts itself; a bare database would put them in ./mlruns.
        try:
            return self.client.create_experiment(
                name,
                None if self._uri.startswith(("http", "databricks")) else artifact_root(self.out),
                # Without this, the UI opens the experiment on its pages for language models.
                tags={"mlflow.experimentKind": "custom_model_development"},
            )
        except MlflowException:
            if experiment := self.client.get_experiment_by_name(name):  # Another job was first.
                return experiment.experiment_id
            raise


def reach_server(settings: TrackingSettings) -> str:
    """Ask the tracking server for the experiment, changing nothing, and say where runs will go."""
    if not (uri := _given_uri(settings)):
        return "no server is set, so a job keeps its runs in OUT/mlflow.db"
    with _connecting(uri) as client:
        client.get_experiment_by_name(settings.experiment)
    return f"{_without_password(uri)} answers"


def runs_address(server: str, experiment: str) -> str:
    """Return the address of an experiment's table of runs."""
    # Without the query, a browser's first visit gets the UI's pages for language models.
    return f"{server.rstrip('/')}/#/experiments/{experiment}/runs?workflowType=machine_learning"


def _find_program(name: str) -> str:
    """Return what to type to run a program of this Python environment, activated or not."""
    program = Path(sys.executable).with_name(name)
    if not program.exists() or shutil.which(name) == str(program):
        return name
    return _shorten(program)


def _shorten(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def sqlite_uri(file: Location) -> str:
    return "sqlite:///" + file.path.replace("%", "%25").replace("?", "%3F")


def _empty_database() -> bytes:
    """Return a new MLflow database's bytes. It is made once, and kept in the user's cache."""
    cached = Location.of(user_cache() / f"mlflow-{metadata.version('mlflow')}.db")
    if cached.exists() and _is_unused(cached):
        return cached.read_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        file = Location.of(scratch) / "mlflow.db"
        with _connecting(sqlite_uri(file)) as client:
            client.search_experiments()
        # The default experiment names this working directory. MLflow adds it again when missing.
        with contextlib.closing(sqlite3.connect(file.path)) as database, database:
            database.execute("DELETE FROM experiments")
        content = file.read_bytes()
    with contextlib.suppress(OSError, InputError):  # The cache only saves time.
        cached.replace_with(content)
    return content


def _is_unused(file: Location) -> bool:
    """Whether the file is an MLflow database with no records, or one that was only half created."""
    try:
        with contextlib.closing(sqlite3.connect(file.path)) as database:
            listed = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            tables = {name for (name,) in listed}
            if tables and "experiments" not in tables:
                return False
            queries = (f'SELECT 1 FROM "{name}" LIMIT 1' for name in tables - _SEEDED_TABLES)
            return not any(database.execute(query).fetchone() for query in queries)
    except sqlite3.Error:
        return False


def _given_uri(settings: TrackingSettings) -> str | None:
    return settings.uri or os.environ.get("MLFLOW_TRACKING_URI")


@contextlib.contextmanager
def _connecting(uri: str) -> Iterator[Any]:
    """Give a client, and turn a failure of its first calls into a message."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from mlflow import MlflowClient

    for logger in ("mlflow", "alembic", "urllib3"):
        logging.getLogger(logger).setLevel(logging.ERROR)
    try:
        yield MlflowClient(uri)
    except Exception as error:  # Database drivers raise their own types.
        raise InputError(
            f"{_describe_failure(uri, error)}. "
            "Check tracking.uri, or leave it unset for a local store."
        ) from None


def _describe_failure(uri: str, error: Exception) -> str:
    cause = _without_password(str(error).partition("\n")[0])[:300]
    return f"{_without_password(uri)}: MLflow cannot use it ({cause})"


def _without_password(text: str) -> str:
    text = re.sub(r"(?i)(password|token|secret)=[^&\s]*", r"\1=***", text)
    return re.sub(r"(://[^/:@\s]*):\S*@", r"\1:***@", text)
