"""Where MLflow keeps a job's runs: on a server, or in a SQLite file in the output folder."""

import contextlib
import logging
import os
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeFloat

from univ_ray.errors import InputError
from univ_ray.settings import Section
from univ_ray.storage import Location

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # The scheduler waits while MLflow retries, so the tracker does its own waiting.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
}


class TrackingSettings(Section):
    uri: str | None = None
    experiment: Annotated[str, Field(min_length=1, max_length=500)] = "univ-ray"
    wait_minutes: NonNegativeFloat = 10


class Store:
    def __init__(self, settings: TrackingSettings, out: Location) -> None:
        given = _given_uri(settings)
        self.out = out
        self.is_embedded = not given
        self._kept = self._working = out / "mlflow.db"
        if out.scheme and not given:  # SQLite needs a disk.
            self._scratch = tempfile.TemporaryDirectory()
            self._working = Location.of(self._scratch.name) / "mlflow.db"
            if self._kept.exists():
                self._kept.copy_to(self._working)
        escaped = self._working.path.replace("%", "%25").replace("?", "%3F")
        self._uri = given or f"sqlite:///{escaped}"
        with _connecting(self._uri) as self.client:
            self.experiment = self._open_experiment(settings.experiment)

    def describe(self, error: Exception) -> str:
        return _described(self._uri, error)

    def keep(self) -> None:
        """Put the working copy of the database, if there is one, into the output folder."""
        if self._working != self._kept:
            self._working.copy_to(self._kept)

    def own_folder(self, artifact_uri: str) -> Location | None:
        """Locate artifacts that lie in the output folder, where they are written without MLflow.

        It would need a bucket's SDK, and would copy weights that can be linked.
        """
        prefix = f"{self.out}/" if self.out.scheme else f"{Path(self.out.path).as_uri()}/"
        inside = artifact_uri.startswith(prefix)
        return self.out / artifact_uri.removeprefix(prefix) if inside else None

    def how_to_open(self, run_id: str) -> str:
        shown = _without_password(self._uri)
        if shown.startswith("http"):
            return f"{shown.rstrip('/')}/#/experiments/{self.experiment}/runs/{run_id}"
        if self._working != self._kept:
            return f"download {self._kept}, then: mlflow ui --backend-store-uri sqlite:///mlflow.db"
        beside = Path(sys.executable).with_name("mlflow")
        if beside.is_relative_to(Path.cwd()):
            beside = beside.relative_to(Path.cwd())
        command = str(beside) if beside.exists() else "mlflow"
        return shlex.join([command, "ui", "--backend-store-uri", shown])

    def _open_experiment(self, name: str) -> str:
        if experiment := self.client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise ValueError(f"its experiment {name!r} was deleted; set tracking.experiment")
            return experiment.experiment_id
        from mlflow.exceptions import MlflowException

        # A server keeps artifacts itself; a bare database would put them in ./mlruns.
        artifacts = self.out / "mlartifacts"
        own = str(artifacts) if artifacts.scheme else Path(artifacts.path).as_uri()
        try:
            return self.client.create_experiment(
                name,
                None if self._uri.startswith(("http", "databricks")) else own,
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
            f"{_described(uri, error)}. Check tracking.uri, or leave it unset for a local store."
        ) from None


def _described(uri: str, error: Exception) -> str:
    cause = _without_password(str(error).partition("\n")[0])[:300]
    return f"{_without_password(uri)}: MLflow cannot use it ({cause})"


def _without_password(text: str) -> str:
    text = re.sub(r"(?i)(password|token|secret)=[^&\s]*", r"\1=***", text)
    return re.sub(r"(://[^/:@\s]*):\S*@", r"\1:***@", text)
