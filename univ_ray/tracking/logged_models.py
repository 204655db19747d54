"""Logging a saved model in MLflow: for its features, or as one target's classifier."""

import tempfile
from pathlib import Path

from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec, probe_file
from univ_ray.storage import Location
from univ_ray.tracking import mlflow_model
from univ_ray.tracking.store import Store


def log_model(store: Store, run_id: str, name: str, model: Location, gives: int | str) -> str:
    """Log a saved model, and return its id.

    `gives` is the number of its features or, to log a classifier, the name of a target.
    """
    from mlflow.entities import LoggedModelOutput

    spec = ModelSpec.read(model)
    files = {file.name: file for file in model.children() if file.name.endswith(".safetensors")}
    outputs: int | Classifier
    if isinstance(gives, str):
        probe = probe_file(model, spec.probes.index(gives))
        files = {name: file for name, file in files.items() if not name.startswith("probe-")}
        files[probe_file(model).name] = probe
        spec = spec.model_copy(update={"probes": [gives]})
        outputs = Classifier.load(probe)
    else:
        outputs = gives

    client = store.client
    query = f"source_run_id = '{run_id}' AND name = '{name}'"  # An earlier attempt may have begun.
    begun = client.search_logged_models([store.experiment], query)
    logged = next(iter(begun), None) or client.create_logged_model(
        store.experiment, name, source_run_id=run_id
    )
    with tempfile.TemporaryDirectory() as scratch:
        wrapped = Path(scratch, "model")
        mlflow_model.save(spec, outputs, wrapped)
        destination = store.artifact_folder(logged.artifact_location)
        if destination:
            Location.of(wrapped).copy_to(destination)
        folder = (destination or Location.of(wrapped)) / mlflow_model.MODEL_FOLDER
        for file_name, file in files.items():
            file.share_with(folder / file_name)
        if not destination:
            client.log_model_artifacts(logged.model_id, str(wrapped))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
    return logged.model_id
