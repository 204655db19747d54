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
from univ_ray.report.findings import MethodSummary, Picture, Results
from univ_ray.storage import Location, digest
from univ_ray.terminal import say
from univ_ray.tracking.datasets import DataSet, as_inputs, name_run
from univ_ray.tracking.logged_models import ModelLogger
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
        data_sets: Sequence[DataSet] = (),
    ) -> None:
        self._store = Store(settings, out)
        self._data_sets = data_sets
        self._targets = {data.name: data for data in data_sets if data.role == "target"}
        self._client = self._store.client
        self._wait_seconds = 60 * settings.wait_minutes
        self._children: dict[str, str] = {}
        self._last_logged: dict[tuple[str, str], int] = {}
        # Each call holds all of a curve, so only the latest for a run has to be kept.
        self._unsent: dict[str, Callable[[], None]] = {}
        self._fault = ""
        self._retry_at = 0.0
        parameters = {**parameters, **{f"version.{n}": v for n, v in versions().items()}}
        name = name_run(job, data_sets, out.name)
        self.run_id, self._complete = self._open_run(name, key, parameters, data_sets, {})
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
        """The lines that follow `MLflow  ` in a job's closing words."""
        return "\n        ".join(self._store.how_to_open())

    def log_curve(
        self,
        key: str,
        name: str,
        parameters: Mapping[str, Any],
        curve: Sequence[Mapping[str, float]],
        status: str | None = None,
        data_sets: Sequence[DataSet] | None = None,
    ) -> None:
        """Log a growing curve, of which only the new points are sent. A `status` ends the run.

        The run's data sets are by default the job's.
        """

        def send() -> None:
            run_id = self._child(key, name, parameters, data_sets)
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

    def log_summary(
        self, description: str, metrics: Mapping[str, float], files: list[Location]
    ) -> None:
        """Log the outcome of a job that compares no methods."""
        if not self._complete:
            self._deliver(partial(self._send_summary, description, metrics, files))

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
        logger = ModelLogger(self._store)
        recommended = findings.recommendation and findings.recommendation.method
        best = {diagnosis.target: diagnosis.method for diagnosis in findings.diagnoses}
        # The first model that needs a network holds its weights, so the likeliest to ship lead.
        for method in sorted(findings.methods, key=lambda m: m.name not in best.values()):
            best_on = [target for target, name in best.items() if name == method.name]
            run_id = self._log_method(findings, method, logger, models[method.name], best_on)
            if method.name == recommended:
                self._client.set_tag(run_id, _RECOMMENDED_TAG, "true")
                self._client.set_tag(self.run_id, _RECOMMENDED_TAG, recommended)
        description = f"{findings.headline}. See report.html under Artifacts."
        pictures = [picture for section in findings.sections for picture in section.pictures]
        self._send_summary(description, _overview(findings, best), files, pictures)

    def _send_summary(
        self,
        description: str,
        metrics: Mapping[str, float],
        files: list[Location],
        pictures: Sequence[Picture] = (),
    ) -> None:
        self._log_metrics(self.run_id, _at_step_zero(metrics))
        self._describe(self.run_id, description)
        with tempfile.TemporaryDirectory() as scratch:
            folder = Location.of(scratch)
            for file in files:
                file.copy_to(folder / file.name)
            for number, picture in enumerate(pictures):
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
        findings: Results,
        method: MethodSummary,
        logger: ModelLogger,
        model: Location,
        best_on: list[str],
    ) -> str:
        """Log a method's run and return its id. Its classifiers are logged for `best_on`."""
        parameters = {"method": method.name, "networks": method.networks, "width": method.width}
        run_id = self._child(method.name, method.name, parameters)
        self._describe(run_id, method.about)
        recommendation = findings.recommendation
        is_recommended = recommendation and recommendation.method == method.name
        tags = {_RECOMMENDED_TAG: "true"} if is_recommended else {}
        has_classifier = ModelSpec.read(model).probes if method.networks else []
        for target in method.results[0]:
            model_id = None
            if target in best_on and target in has_classifier:
                name = _model_name(f"{target} classifier")
                model_id = logger.log(run_id, name, model, target, parameters, tags)
            scores = _at_step_zero(_scores(findings, method, target))
            self._log_metrics(run_id, scores, model_id, self._targets.get(target))
        model_id = None
        if method.networks:
            model_id = logger.log(run_id, _model_name(method.name), model, method.width, parameters)
        margins = findings.evidence.aggregate_margins[method.name]
        aggregates = findings.table.universality()[method.name]
        aggregates = aggregates | {f"{name}_margin": margin for name, margin in margins.items()}
        self._log_metrics(run_id, _at_step_zero(aggregates), model_id)
        return run_id

    def _describe(self, run_id: str, text: str) -> None:
        escaped = re.sub(r"([\\`*_\[\]<>~$])", r"\\\1", text)  # The UI reads it as Markdown.
        self._client.set_tag(run_id, "mlflow.note.content", escaped[:_MAX_PARAMETER])

    def _child(
        self,
        key: str,
        name: str,
        parameters: Mapping[str, Any],
        data_sets: Sequence[DataSet] | None = None,
    ) -> str:
        if key not in self._children:
            tags = {"mlflow.parentRunId": self.run_id}
            child_key = digest([self.run_id, key])
            data_sets = self._data_sets if data_sets is None else data_sets
            self._children[key], _ = self._open_run(name, child_key, parameters, data_sets, tags)
        return self._children[key]

    def _open_run(
        self,
        name: str,
        key: str,
        parameters: Mapping[str, Any],
        data_sets: Sequence[DataSet],
        tags: dict[str, str],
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
            given = {name: str(value) for name, value in parameters.items() if value is not None}
            values = [Param(_name(name), text[:_MAX_PARAMETER]) for name, text in given.items()]
            client.log_batch(run.info.run_id, params=values)
        if data_sets and not run.inputs.dataset_inputs:
            client.log_inputs(run.info.run_id, as_inputs(data_sets))
        return run.info.run_id, run.info.status == "FINISHED"

    def _log_metrics(
        self,
        run_id: str,
        points: Iterable[tuple[str, float, int]],
        model_id: str | None = None,
        data: DataSet | None = None,
    ) -> None:
        """Log each (name, value, step) on a run, and on the model and data set that it is of."""
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        links = {"dataset_name": data.name, "dataset_digest": data.digest} if data else {}
        metrics = [
            Metric(key, float(value), now, step, model_id=model_id, **links)
            for key, value, step in points
        ]
        self._client.log_batch(run_id, metrics=metrics)


def _scores(findings: Results, method: MethodSummary, target: str) -> dict[str, float]:
    """Return a method's metrics on a target, and the half-width of the main one's 95% interval."""
    table = findings.table
    cell = table.methods.index(method.name), table.targets.index(target)
    scores = method.means(target, "scores") | method.means(target, "details")
    scores[f"{findings.metrics[target]}_margin"] = findings.evidence.score_margins[cell]
    return {_metric_name(target, metric): value for metric, value in scores.items()}


def _overview(findings: Results, best: Mapping[str, str]) -> dict[str, float]:
    """Return the parent run's metrics: every method's scores, and each target's `best` one's."""
    table, aggregates = findings.table, findings.table.universality()
    overview = {}
    for method, scores in zip(table.methods, table.values, strict=True):
        overview[f"{_name(method)}/mnrg"] = aggregates[method]["mnrg"]
        for target, score in zip(table.targets, scores, strict=True):
            overview[f"{_name(method)}/{_name(target)}"] = score
            if best.get(target) == method:
                overview[_metric_name(target, findings.metrics[target])] = score
    return overview


def _at_step_zero(metrics: Mapping[str, float]) -> list[tuple[str, float, int]]:
    return [(name, value, 0) for name, value in metrics.items()]


def _metric_name(target: str, metric: str) -> str:
    return f"{_name(target)}/{_name(metric.replace('@', '_at_'))}"


def _model_name(text: str) -> str:
    return re.sub(r"[/:.%\"']", "_", _name(text))


def _name(text: str) -> str:
    """Make a name that MLflow allows. A changed one gets a suffix, so that two never merge."""
    allowed = re.sub(r"[^\w.\- /]|(?<![^/])[./]|/$", "_", text)[:100]
    return text if allowed == text else f"{allowed}-{digest(text)[:4]}"
