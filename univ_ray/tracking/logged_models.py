"""Logging a saved model in MLflow: for its features, or as one target's classifier."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec, probe_file, weights_file
from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location
from univ_ray.threads import ahead
from univ_ray.tracking import mlflow_model, mlflow_saving
from univ_ray.tracking.shared_files import list_shared_files
from univ_ray.tracking.store import Store

_CONCURRENT_UPLOADS = 8  # A model has some 300 small files of code, and each is a request.


class ModelLogger:
    """Logs one job's models. In its output folder they are whole; a server gets each network once.

    Jobs share nothing, so that deleting the runs of one never breaks a model of another.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._client = store.client
        self._uploaded: dict[tuple[int, int], str] = {}  # URIs of weights, by size and checksum
        self._exporter: mlflow_saving.GraphExporter | None = None  # of the last classifier's model

    def log(
        self,
        run_id: str,
        name: str,
        model: Location,
        gives: int | str,
        parameters: Mapping[str, object],
        tags: Mapping[str, str] | None = None,
    ) -> str:
        """Log a saved model, and return its id.

        `gives` is the number of its features or, to log a classifier, the name of a target.
        """
        spec = ModelSpec.read(model)
        files = {file.name: file for file in model.children() if file.name.endswith(".safetensors")}
        outputs: int | Classifier
        if isinstance(gives, str):
            probe = probe_file(model, spec.probes.index(gives))
            files = {name: file for name, file in files.items() if not name.startswith("probe-")}
            files[probe_file(model).name] = probe
            spec = spec.model_copy(update={"probes": [gives]})
            outputs = Classifier.load(probe)
            if not self._exporter or self._exporter.folder != model:
                self._exporter = mlflow_saving.GraphExporter(model, quick=True)
            graph = self._exporter.export(outputs, gives)
        else:
            outputs, graph = gives, None

        logged = self._find_or_create(run_id, name, parameters, tags)
        with tempfile.TemporaryDirectory() as scratch:
            wrapped = Path(scratch, "model")
            mlflow_saving.save(spec, outputs, wrapped, graph)
            if destination := self._store.artifact_folder(logged.artifact_location):
                Location.of(wrapped).copy_to(destination)
                for file_name, file in files.items():
                    file.share_with(destination / mlflow_model.MODEL_FOLDER / file_name)
            else:
                networks = {weights_file(model, index).name for index in range(len(spec.networks))}
                self._add_files(wrapped, logged.artifact_location, files, networks)
                self._upload(wrapped, logged.model_id)
        self._client.finalize_logged_model(logged.model_id, "READY")
        return logged.model_id

    def _find_or_create(
        self,
        run_id: str,
        name: str,
        parameters: Mapping[str, object],
        tags: Mapping[str, str] | None,
    ) -> Any:
        """Return the run's model of this name, which an interrupted attempt may have begun."""
        from mlflow.entities import LoggedModelOutput

        client, experiment = self._client, self._store.experiment
        query = f"source_run_id = '{run_id}' AND name = '{name}'"
        params = {key: str(value) for key, value in parameters.items()}
        logged = next(iter(client.search_logged_models([experiment], query)), None)
        logged = logged or client.create_logged_model(experiment, name, run_id, tags, params)
        outputs = client.get_run(run_id).outputs.model_outputs
        if all(output.model_id != logged.model_id for output in outputs):  # Twice is an error.
            client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
        return logged

    def _add_files(
        self, wrapped: Path, model_uri: str, files: Mapping[str, Location], networks: set[str]
    ) -> None:
        """Put the files into the model that will be uploaded, but for `networks` sent earlier."""
        folder = Location.of(wrapped) / mlflow_model.MODEL_FOLDER
        elsewhere = {}
        for name, file in files.items():
            if name in networks:
                uri = f"{model_uri}/{mlflow_model.MODEL_FOLDER}/{name}"
                holder = self._uploaded.setdefault((file.info().size, checksum(file)), uri)
                if not holder.startswith(f"{model_uri}/"):
                    elsewhere[name] = holder
                    continue
            file.share_with(folder / name)
        if elsewhere:
            list_shared_files(folder, elsewhere)

    def _upload(self, wrapped: Path, model_id: str) -> None:
        def send(file: Path) -> None:
            folder = file.parent.relative_to(wrapped).as_posix()
            self._client.log_model_artifact(model_id, str(file), None if folder == "." else folder)

        files = [path for path in wrapped.rglob("*") if path.is_file()]
        list(ahead(send, files, _CONCURRENT_UPLOADS))
