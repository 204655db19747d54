"""Saving a job's models over earlier ones, without losing a classifier that it does not replace."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from univ_ray.data.ingest import Ingest
from univ_ray.data.leaks import TRAINING_IMAGES_FILE
from univ_ray.data.named import short_names
from univ_ray.data.options import split_options
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError, some
from univ_ray.jobs.comparison import Method
from univ_ray.jobs.outputs import Output
from univ_ray.models.features import FeatureStage
from univ_ray.models.saving import MODEL_FILE, has_networks, save_model, saved_probes
from univ_ray.models.spec import Reading, probe_file
from univ_ray.runtime.checksums import checksum
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location
from univ_ray.terminal import say

_SAMPLED_IMAGES = 64  # whose hashes identify a data set


def model_folder(method_name: str) -> str:
    """Return the path of a method's model within the output folder."""
    # A name may hold a path, in an option; its dots must not lead out of the folder.
    return "models/" + re.sub(r"(^|/)[./]+", r"\1_", method_name)


def count_megabytes(out: Location, method_name: str) -> float:
    """Add up the files of a method's model, which is saved below `out`."""
    entries = (out / model_folder(method_name)).entries()
    return sum(info.size for info in entries if MODEL_FILE.fullmatch(info.base_name)) / 1e6


def model_files(output: Output, method_name: str) -> list[str]:
    """List the files of an earlier model that saving this method would replace or delete."""
    folder = model_folder(method_name)
    entries = (output.folder / folder).entries() if (output.folder / folder).is_dir() else []
    names = [info.base_name for info in entries if MODEL_FILE.fullmatch(info.base_name)]
    return [f"{folder}/{name}" for name in dict.fromkeys(["model.json", *names])]


def damaged_weights(output: Output, method_name: str) -> list[str]:
    """List an earlier model's changed files that are still hard links, such as to a stage's.

    Damage to the stage is damage to them too, so it is no edit that must stop the job.
    """
    if output.folder.scheme:
        return []
    paths = {name: Path((output.folder / name).path) for name in model_files(output, method_name)}
    return [
        name
        for name, path in paths.items()
        if path.suffix == ".safetensors" and name in output.record.files and path.is_file()
        if path.stat().st_nlink > 1 and checksum(Location.of(path)) not in output.record.files[name]
    ]


def set_aside_damaged_weights(output: Output, methods: Sequence[Method]) -> None:
    """Rename the `damaged_weights`, so that the job can save its models and nothing is lost."""
    for name in (name for method in methods for name in damaged_weights(output, method.name)):
        output.inputs.check_not_read(file := output.folder / name, output.option)
        aside = Path(file.path).rename(f"{file.path}.damaged-{checksum(file):08x}")
        say(f"{file} is damaged, and will be written anew. It is now {aside.name}.", stderr=True)


def check_classifiers(output: Output, method: Method, is_finished: bool = False) -> None:
    """Refuse a method whose model would displace the classifier of another data set."""
    folder = output.folder / model_folder(method.name)
    earlier = saved_probes(folder)
    recorded = output.record.models.get(model_folder(method.name), {})
    for target, stage in method.evaluations().items():
        origin = recorded.get("targets", {}).get(target)
        if target not in earlier or not origin:
            continue
        samples = stage.vectors.data.samples
        if not _is_same_data(origin, samples):
            raise InputError(
                f"{folder}: its classifier {target!r} was fitted on {origin['root']}, and this job "
                f"would replace it with one for other images, in {samples.root}. "
                "Choose another --out, or give the new data another name."
            )
        columns = {origin["label_column"], _label_column(output, target)} - {None}
        if len(columns) > 1:
            raise InputError(
                f"{folder}: its classifier {target!r} predicts {origin['label_column']!r}, and "
                "this job would replace it with one for another column. Choose another --out."
            )
    not_given = [target for target in earlier if target not in method.scorers[0]]
    if not_given and _changes_networks(method, folder, recorded.get("networks"), is_finished):
        raise InputError(
            f"{folder}: this job would replace its networks, and its classifiers for "
            f"{some(not_given)} would be lost. Give those targets too, or choose another --out."
        )


def write_model(
    output: Output, method: Method, sources: Sequence[Ingest], scratch: Location
) -> Location:
    """Write a finished method's model below `scratch`, and return where it will be installed.

    The classifiers of the model that it replaces are kept, if the networks are the same.
    """
    check_classifiers(output, method, is_finished=True)
    name = model_folder(method.name)
    model = method.models[0]
    networks = [network.folder for network in model.networks]
    readings = {target: _reading(scorer) for target, scorer in method.scorers[0].items()}
    fitted = {
        target: stage
        for target, stage in method.evaluations().items()
        if method.saves_probes and method.scorers[0][target].result.has_classifier
    }
    probes = {target: (probe_file(s.folder), readings[target]) for target, s in fitted.items()}
    origins = {}
    for target, stage in fitted.items():
        samples = stage.vectors.data.samples
        contents = samples.table["content"].to_numpy()
        origins[target] = describe_data(str(samples.root), contents, _label_column(output, target))
    if has_networks(output.folder / name, networks, model.normalize):
        probes = {**saved_probes(output.folder / name), **probes}
        origins = output.record.models.get(name, {}).get("targets", {}) | origins
    ranges = [s.samples.pixel_scale for s in sources] + [r.pixel_scale for r in readings.values()]
    pixel_scale = next(filter(None, ranges), None)
    save_model(scratch / name, networks, model.normalize, probes, method.attachments, pixel_scale)
    if hashes := model.training_images():
        (scratch / name / TRAINING_IMAGES_FILE).write_bytes(hashes)
    keys = [network.key for network in model.networks]
    output.record.models[name] = {"networks": keys, "targets": origins}
    return output.folder / name


def describe_data(root: str, hashes: np.ndarray, label_column: str | None) -> dict[str, Any]:
    """Describe a classifier's data for the record. The smallest hashes are a random sample."""
    sample = np.unique(hashes)[:_SAMPLED_IMAGES].tolist()
    return {"root": root, "images": sample, "label_column": label_column}


def _label_column(output: Output, target: str) -> str | None:
    """Return the column that the target's path names as `label=`, if it names one."""
    paths = (path for path in output.inputs.data if short_names([path]) == [target])
    return next((split_options(path)[1].values.get("label") for path in paths), None)


def _is_same_data(origin: dict[str, Any], samples: Samples) -> bool:
    """Say whether the data set lies where the earlier one did, or holds most of its images."""
    if origin["root"] == str(samples.root):
        return True
    earlier = np.array(origin["images"], np.uint64)
    return np.isin(earlier, samples.table["content"].to_numpy()).mean() > 0.5


def _changes_networks(
    method: Method, folder: Location, recorded_keys: list[str] | None, is_finished: bool
) -> bool:
    """Compare the weights or, before they exist, the keys of the stages that make them."""
    model = method.models[0]
    if not is_finished and recorded_keys == [stage.key for stage in model.networks]:
        return False
    if all(stage.done for stage in model.networks):
        return not has_networks(folder, [stage.folder for stage in model.networks], model.normalize)
    return recorded_keys is not None


def _reading(scorer: Stage) -> Reading:
    features = next((need for need in scorer.needs if isinstance(need, FeatureStage)), None)
    if not features:
        return Reading()
    precision = features.computed_in.replace("int8", "fp32")  # with which it was found to agree
    return Reading(precision=precision, pixel_scale=features.data.samples.pixel_scale)
