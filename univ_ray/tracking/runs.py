"""A job's record in MLflow: a parent run, and a child for each network and each method."""

from __future__ import annotations

import contextlib
import re
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from univ_ray.errors import StageError
from univ_ray.models.spec import ModelSpec
from univ_ray.report.findings import MethodSummary, Results
from univ_ray.storage import Location, digest
from univ_ray.terminal import say
from univ_ray.tracking.logged_models import log_model
from univ_ray.tracking.store import Store, TrackingSettings
from univ_ray.versions import versions

_KEY_TAG = "univ_ray.key"
_RECOMMENDED_TAG = "univ_ray.recommended"
_MAX_PARAMETER = 6000
_MAX_NAME = 200
_RETRY_SECONDS = 10


class Tracker:
    """A job's MLflow runs. Use it from one thread of one process: SQLite takes one writer.

    A run is found again by its key, so repeating or resuming a job continues its run.
    """

    def __init__(
        self,
        settings: TrackingSettings,
        out: Location,
        job: str,
        key: str,
        parameters: Mapping[str, Any],
    ) -> None:
        self._store = Store(settings, out)
        self._client = self._store.client
        self._wait_seconds = 60 * settings.wait_minutes
        self._children: dict[str, str] = {}
        self._last_logged: dict[tuple[str, str], int] = {}
        # Each call holds all of a curve, so only the latest for a run has to be kept.
        self._unsent: dict[str, Callable[[], None]] = {}
        self._fault = ""
        self._retry_at = 0.0
        parameters = {**parameters, **{f"version.{n}": v for n, v in versions().items()}}
        self.run_id, self._complete = self._open_run(f"{job} {out.name}", key, parameters, {})
        self._store.keep()

    def __enter__(self) -> Tracker:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._complete:
            return
        if kind is None:
            self._deliver(partial(self._end, "FINISHED"))
        elif not self._fault:
            with contextlib.suppress(Exception):  # The job's own error says more.
                self._end("FAILED" if issubclass(kind, Exception) else "KILLED")

    @property
    def how_to_open(self) -> str:
        return self._store.how_to_open(self.run_id)

    def log_curve(
        self,
        key: str,
        name: str,
        parameters: Mapping[str, Any],
        curve: Sequence[Mapping[str, float]],
        status: str | None = None,
    ) -> None:
        """Log a growing curve, of which only the new points are sent. A `status` ends the run."""

        def send() -> None:
            run_id = self._child(key, name, parameters)
            self._log_new_points(run_id, curve)
            if status:
                self._client.set_terminated(run_id, status)
                del self._children[key]

        if not self._complete:
            self._unsent[key] = send
            self._send()

    def log_findings(
        self, findings: Results, models: Mapping[str, Location], files: list[Location]
    ) -> None:
        if not self._complete:
            self._deliver(partial(self._send_findings, findings, models, files))

    def _send(self) -> None:
        """Send what is unsent. While a server is down, that waits, and the job goes on."""
        if time.monotonic() < self._retry_at:
            return
        try:
            for key, send in list(self._unsent.items()):
                send()
                del self._unsent[key]
            self._fault = ""
        except Exception as error:  # HTTP clients and database drivers raise their own types.
            if self._store.is_embedded:
                raise StageError(self._store.describe(error)) from error
            if not self._fault:
                say(f"{self._store.describe(error)}. The job goes on, and retries.", stderr=True)
            self._fault = self._store.describe(error)
            self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _deliver(self, send: Callable[[], None]) -> None:
        self._unsent[""] = send
        self._retry_at = 0
        deadline = time.monotonic() + self._wait_seconds
        self._send()
        while self._unsent:
            if time.monotonic() > deadline:
                raise StageError(
                    f"{self._fault}. The results are in {self._store.out}; "
                    "run the command again to record them."
                )
            time.sleep(1)
            self._send()

    def _end(self, status: str) -> None:
        for run_id in (*self._children.values(), self.run_id):
            self._client.set_terminated(run_id, status)
        self._store.keep()

    def _log_new_points(self, run_id: str, curve: Sequence[Mapping[str, float]]) -> None:
        for metric in sorted({name for point in curve for name in point} - {"step", "epoch"}):
            if (run_id, metric) not in self._last_logged:
                history = self._client.get_metric_history(run_id, metric)
                self._last_logged[run_id, metric] = max((p.step for p in history), default=0)
            last = self._last_logged[run_id, metric]
            points = (point for point in curve if metric in point and point["step"] > last)
            if new := [(metric, point[metric], int(point["step"])) for point in points]:
                self._log_metrics(run_id, new)
                self._last_logged[run_id, metric] = new[-1][2]

    def _send_findings(
        self, findings: Results, models: Mapping[str, Location], files: list[Location]
    ) -> None:
        aggregates = findings.table.universality()
        for method in findings.methods:
            margins = findings.evidence.aggregate_margins[method.name]
            summary = aggregates[method.name] | {f"{name}_margin": v for name, v in margins.items()}
            best_on = [one.target for one in findings.diagnoses if one.method == method.name]
            self._log_method(method, summary, models[method.name], best_on)
        overview = [
            (f"{_name(method)}/{name}", value, 0)
            for method, scores in zip(findings.table.methods, findings.table.values, strict=True)
            for name, value in (
                ("mnrg", aggregates[method]["mnrg"]),
                *zip(map(_name, findings.table.targets), scores, strict=True),
            )
        ]
        self._log_metrics(self.run_id, overview)
        if findings.recommendation:
            self._client.set_tag(self.run_id, _RECOMMENDED_TAG, findings.recommendation.method)
        self._describe(self.run_id, f"{findings.headline}. See report.html under Artifacts.")
        with tempfile.TemporaryDirectory() as scratch:
            folder = Location.of(scratch)
            for file in files:
                file.copy_to(folder / file.name)
            for number, picture in enumerate(p for s in findings.sections for p in s.pictures):
                words = "-".join(re.findall("[a-z0-9]+", picture.caption.lower()))[:60]
                file = folder / f"pictures/{number:02}-{words}.{picture.kind}"
                file.parent.mkdir()
                file.write_bytes(picture.content)
            artifact_uri = self._client.get_run(self.run_id).info.artifact_uri
            if destination := self._store.artifact_folder(artifact_uri):
                folder.copy_to(destination)
            else:
                self._client.log_artifacts(self.run_id, scratch)

    def _log_method(
        self,
        method: MethodSummary,
        aggregates: dict[str, float],
        model: Location,
        best_on: list[str],
    ) -> None:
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
        model_id = None
        if method.networks:
            model_id = log_model(self._store, run_id, _model_name(method.name), model, method.width)
            for target in filter(ModelSpec.read(model).probes.__contains__, best_on):
                log_model(self._store, run_id, _model_name(f"{target} classifier"), model, target)
        self._log_metrics(run_id, [(key, v, 0) for key, v in aggregates.items()], model_id)

    def _describe(self, run_id: str, text: str) -> None:
        escaped = re.sub(r"([\\`*_\[\]<>~$])", r"\\\1", text)  # The UI reads it as Markdown.
        self._client.set_tag(run_id, "mlflow.note.content", escaped[:_MAX_PARAMETER])

    def _child(self, key: str, name: str, parameters: Mapping[str, Any]) -> str:
        if key not in self._children:
            tags = {"mlflow.parentRunId": self.run_id}
            child_key = digest([self.run_id, key])
            self._children[key], _ = self._open_run(name, child_key, parameters, tags)
        return self._children[key]

    def _open_run(
        self, name: str, key: str, parameters: Mapping[str, Any], tags: dict[str, str]
    ) -> tuple[str, bool]:
        """Find or create a run. Return its id, and whether it had already finished."""
        from mlflow.entities import Param

        client = self._client
        tags = tags | {_KEY_TAG: key, "mlflow.source.name": "univ-ray", "mlflow.source.type": "JOB"}
        earlier = client.search_runs([self._store.experiment], f"tags.`{_KEY_TAG}` = '{key}'")
        run = next(iter(earlier), None) or client.create_run(
            self._store.experiment, tags=tags, run_name=name[:_MAX_NAME]
        )
        if run.info.status not in ("FINISHED", "RUNNING"):
            client.update_run(run.info.run_id, "RUNNING")
        if not run.data.params:  # MLflow refuses to change them, and resources may have.
            values = [Param(_name(n), str(v)[:_MAX_PARAMETER]) for n, v in parameters.items()]
            client.log_batch(run.info.run_id, params=values)
        return run.info.run_id, run.info.status == "FINISHED"

    def _log_metrics(
        self, run_id: str, points: Iterable[tuple[str, float, int]], model_id: str | None = None
    ) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(key, float(v), now, step, model_id=model_id) for key, v, step in points]
        self._client.log_batch(run_id, metrics=metrics)


def _model_name(text: str) -> str:
    return re.sub(r"[/:.%\"']", "_", _name(text))


def _name(text: str) -> str:
    """Make a name that MLflow allows. A changed one gets a suffix, so that two never merge."""
    allowed = re.sub(r"[^\w.\- /]|(?<![^/])[./]|/$", "_", text)[:100]
    return text if allowed == text else f"{allowed}-{digest(text)[:4]}"
