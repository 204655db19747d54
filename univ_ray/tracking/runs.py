"""A job's record in MLflow: a parent run, and a child for each network and each method."""

from __future__ import annotations

import logging
import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from univ_ray.errors import InputError
from univ_ray.settings import TrackingSettings
from univ_ray.storage import digest
from univ_ray.tracking import mlflow_model
from univ_ray.tracking.findings import Findings, MethodFacts, versions

_KEY_TAG = "univ_ray.key"
_MAX_PARAMETER, _MAX_NAME = 6000, 200


class Tracker:
    """Use it from one thread of one process: SQLite has room for one writer.

    A run is found again by its key, so repeating or resuming a job continues its run.
    """

    def __init__(
        self,
        settings: TrackingSettings,
        out: Path,
        job: str,
        key: str,
        parameters: Mapping[str, Any],
    ) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")
        from mlflow import MlflowClient

        for logger in ("mlflow", "alembic"):
            logging.getLogger(logger).setLevel(logging.ERROR)
        given = settings.uri or os.environ.get("MLFLOW_TRACKING_URI")
        self._uri = given or f"sqlite:///{_escaped((out / 'mlflow.db').as_posix())}"
        try:
            self._client = MlflowClient(self._uri)
            self._experiment = self._open_experiment(settings.experiment, out)
        except Exception as error:  # Database drivers raise their own types.
            cause = _without_password(str(error).partition("\n")[0])[:300]
            raise InputError(
                f"{_without_password(self._uri)}: MLflow cannot use it ({cause}). "
                "Check tracking.uri, or leave it unset for a local store."
            ) from None
        self._key, self._children = key, dict[str, str]()
        self._last_logged: dict[tuple[str, str], int] = {}
        parameters = {**parameters, **{f"version.{n}": v for n, v in versions().items()}}
        self.run_id, self._complete = self._open_run(f"{job} {out.name}", key, parameters, {})

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._complete:
            return
        status = "KILLED" if kind is KeyboardInterrupt else "FAILED" if kind else "FINISHED"
        for run_id in (*self._children.values(), self.run_id):
            self._client.set_terminated(run_id, status)

    @property
    def how_to_open(self) -> str:
        if self._uri.startswith("http"):
            page = f"#/experiments/{self._experiment}/runs/{self.run_id}"
            return f"{_without_password(self._uri).rstrip('/')}/{page}"
        beside = Path(sys.executable).with_name("mlflow")
        if beside.is_relative_to(Path.cwd()):
            beside = beside.relative_to(Path.cwd())
        command = str(beside) if beside.exists() else "mlflow"
        return shlex.join([command, "ui", "--backend-store-uri", _without_password(self._uri)])

    def log_curve(
        self,
        key: str,
        name: str,
        parameters: Mapping[str, Any],
        curve: Sequence[Mapping[str, float]],
        status: str | None = None,
    ) -> None:
        """Call it as the curve grows; only the new points are sent. A `status` ends the run."""
        if self._complete:
            return
        run_id = self._child(key, name, parameters)
        for metric in sorted({name for point in curve for name in point} - {"step", "epoch"}):
            if (run_id, metric) not in self._last_logged:
                history = self._client.get_metric_history(run_id, metric)
                self._last_logged[run_id, metric] = max(
                    (point.step for point in history), default=0
                )
            last = self._last_logged[run_id, metric]
            new = [
                (metric, p[metric], int(p["step"]))
                for p in curve
                if metric in p and p["step"] > last
            ]
            if new:
                self._log_metrics(run_id, new)
                self._last_logged[run_id, metric] = new[-1][2]
        if status:
            self._client.set_terminated(self._children.pop(key), status)

    def log_findings(
        self, findings: Findings, models: Mapping[str, Path], files: list[Path]
    ) -> None:
        if self._complete:
            return
        aggregates = findings.table.universality()
        for method in findings.methods:
            margins = findings.evidence.aggregate_margins[method.name]
            summary = aggregates[method.name] | {f"{name}_margin": v for name, v in margins.items()}
            self._log_method(method, summary, models[method.name])
        overview = [
            (f"{_name(method)}/{name}", value, 0)
            for method, scores in zip(findings.table.methods, findings.table.values, strict=True)
            for name, value in (
                ("mnrg", aggregates[method]["mnrg"]),
                *zip(map(_name, findings.table.targets), scores, strict=True),
            )
        ]
        self._log_metrics(self.run_id, overview)
        self._describe(self.run_id, f"{findings.headline}. See report.html under Artifacts.")
        for file in files:
            self._client.log_artifact(self.run_id, str(file))
        with tempfile.TemporaryDirectory() as scratch:
            for number, picture in enumerate(p for s in findings.sections for p in s.pictures):
                words = "-".join(re.findall("[a-z0-9]+", picture.caption.lower()))[:60]
                Path(scratch, f"{number:02}-{words}.{picture.kind}").write_bytes(picture.content)
            if any(Path(scratch).iterdir()):
                self._client.log_artifacts(self.run_id, scratch, "pictures")

    def _log_method(self, method: MethodFacts, aggregates: dict[str, float], model: Path) -> None:
        parameters = {"method": method.name, "networks": method.networks, "width": method.width}
        run_id = self._child(method.name, method.name, parameters)
        self._describe(run_id, method.about)
        scores = {
            f"{_name(target)}/{_name(metric.replace('@', '_at_'))}": value
            for target in method.results[0]
            for part in ("scores", "details")
            for metric, value in method.means(target, part).items()
        }
        self._log_metrics(run_id, [(key, value, 0) for key, value in scores.items()])
        model_id = self._log_model(run_id, method, model) if method.networks else None
        self._log_metrics(run_id, [(key, v, 0) for key, v in aggregates.items()], model_id)

    def _log_model(self, run_id: str, method: MethodFacts, model: Path) -> str:
        from mlflow.entities import LoggedModelOutput

        name = re.sub(r"[/:.%\"']", "_", _name(method.name))
        logged = self._client.create_logged_model(self._experiment, name, source_run_id=run_id)
        with tempfile.TemporaryDirectory() as scratch:
            mlflow_model.save(model, method.width, Path(scratch) / "model")
            self._client.log_model_artifacts(logged.model_id, str(Path(scratch) / "model"))
        self._client.finalize_logged_model(logged.model_id, "READY")
        self._client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        return logged.model_id

    def _describe(self, run_id: str, text: str) -> None:
        escaped = re.sub(r"([\\`*_\[\]<>~$])", r"\\\1", text)  # The UI reads it as Markdown.
        self._client.set_tag(run_id, "mlflow.note.content", escaped[:_MAX_PARAMETER])

    def _open_experiment(self, name: str, out: Path) -> str:
        if experiment := self._client.get_experiment_by_name(name):
            if experiment.lifecycle_stage != "active":
                raise ValueError(f"its experiment {name!r} was deleted; set tracking.experiment")
            return experiment.experiment_id
        # A server keeps artifacts itself; a bare database would put them in ./mlruns.
        is_server = self._uri.startswith(("http", "databricks"))
        return self._client.create_experiment(
            name,
            None if is_server else (out / "mlartifacts").as_uri(),
            # Without this, the UI opens the experiment on its pages for language models.
            tags={"mlflow.experimentKind": "custom_model_development"},
        )

    def _child(self, key: str, name: str, parameters: Mapping[str, Any]) -> str:
        if key not in self._children:
            tags = {"mlflow.parentRunId": self.run_id}
            self._children[key], _ = self._open_run(
                name, digest([self.run_id, key]), parameters, tags
            )
        return self._children[key]

    def _open_run(
        self, name: str, key: str, parameters: Mapping[str, Any], tags: dict[str, str]
    ) -> tuple[str, bool]:
        """The run's id, and whether it had already finished."""
        from mlflow.entities import Param

        client = self._client
        for run in client.search_runs(
            [self._experiment], f"tags.`{_KEY_TAG}` = '{key}'", max_results=1
        ):
            if run.info.status != "FINISHED":
                client.update_run(run.info.run_id, "RUNNING")
            return run.info.run_id, run.info.status == "FINISHED"
        tags = tags | {
            _KEY_TAG: key,
            "mlflow.source.name": "univ-ray",
            "mlflow.source.type": "LOCAL",
        }
        run_id = client.create_run(
            self._experiment, tags=tags, run_name=name[:_MAX_NAME]
        ).info.run_id
        values = [Param(_name(n), str(value)[:_MAX_PARAMETER]) for n, value in parameters.items()]
        client.log_batch(run_id, params=values)
        return run_id, False

    def _log_metrics(
        self, run_id: str, points: Iterable[tuple[str, float, int]], model_id: str | None = None
    ) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(key, float(v), now, step, model_id=model_id) for key, v, step in points]
        self._client.log_batch(run_id, metrics=metrics)


def _name(text: str) -> str:
    """Within what MLflow allows in a key. A changed name gets a suffix, so that two never merge."""
    allowed = re.sub(r"[^\w.\- /]|(?<![^/])[./]|/$", "_", text)[:100]
    return text if allowed == text else f"{allowed}-{digest(text)[:4]}"


def _escaped(path: str) -> str:
    return path.replace("%", "%25").replace("?", "%3F")


def _without_password(text: str) -> str:
    return re.sub(r"(://[^/:@\s]*):[^@\s]*@", r"\1:***@", text)
