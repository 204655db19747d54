"""The Python interface. Each function imports what it needs, so `import univ_ray` is instant."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from univ_ray.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd
    import torch

    from univ_ray.data.in_memory import StoredData
    from univ_ray.evaluation.image_classifier import ImageClassifier
    from univ_ray.models.representation import Preprocess, Representation
    from univ_ray.report.findings import Results

StrPath = str | os.PathLike[str]
Column = str | Iterable[Any]  # a column's name, or a value for each image

_INPUTS = "inputs"  # the subfolder of `out` for data that was given in memory


@dataclass(frozen=True)
class FitResult:
    """What `fit` returns.

    Attributes:
        path: The output folder, with the report and the tables. It also names the recommended
            model wherever a model is taken. In a bucket, it is a string.
        scores: The recommended model's score on each target, in percent: on its test split or,
            without one, by cross-validation.
        all_scores: The scores of every method, the baselines included, by method and target.
    """

    path: Path | str
    scores: dict[str, float]
    all_scores: dict[str, dict[str, float]]

    @cached_property
    def classifier(self) -> ImageClassifier:
        """The recommended classifier. With several targets, use `load_classifier(path, target)`."""
        return load_classifier(self.path)


def fit(
    data: Any,
    labels: Column | None = None,
    *,
    groups: Column | None = None,
    minutes: float | None = None,
    out: StrPath | None = None,
    models: StrPath | Sequence[StrPath] | None = None,
    max_ms: float | None = None,
    max_mb: float | None = None,
    unlabelled: StrPath | None = None,
    **settings: Any,
) -> FitResult:
    """Find the best classifier that a time budget allows, as `univ-ray fit` does.

    Args:
        data: The labelled images. One of: a data set's path, or a list of such paths; images, as
            `embed` takes them, with `labels`; a tuple `(images, labels)`; a data frame with a
            column of images or paths; a Hugging Face, Ray or torch data set; or a dictionary of
            splits, such as a `DatasetDict`.
        labels: A label for each image, or the name of their column. Several labels an image are
            given as lists, or as a matrix of 0 and 1. By default a table's usual column is taken.
        groups: A group for each image, such as its patient, or the name of their column. A group
            stays on one side of every split.
        minutes: The budget, over all runs in `out`. The default is 10.
        out: The folder for results, by default `runs/fit`. A rerun reuses the work that is there.
        models: Pretrained or saved models to start from. By default they suit the budget.
        max_ms: The most milliseconds that the exported model may take for an image, on one thread.
        max_mb: The most megabytes of the exported model.
        unlabelled: The path of more images, from which a model within those limits learns.
        **settings: Any other setting of the command, with a dictionary for each section, as in
            `resources={"gpu": False}`.

    Returns:
        The recommended classifier, its scores and the output folder.

    Raises:
        InputError: If the data or a setting is bad. The message gives the remedy.
        StageError: If a stage fails. Finished stages are kept.
    """
    from univ_ray.cli import job_named
    from univ_ray.config import gather, validate_settings
    from univ_ray.evaluation.image_classifier import LABELS_FILE, write_labels
    from univ_ray.jobs.outputs import Inputs, Output
    from univ_ray.models.recommended import SUMMARY_FILE
    from univ_ray.storage import Location

    if "targets" in settings:
        raise InputError("Give the data as fit's first argument, not as targets=.")
    job = job_named("fit")
    settings |= {"max_ms": max_ms, "max_mb": max_mb, "unlabelled": unlabelled}
    values = gather(flags={"minutes": minutes, "out": out, "models": models, **settings})
    # A mistyped setting is refused before the data is written.
    folder = Location.of(validate_settings(job.settings, values | {"targets": "data"}).out)
    paths, stored = _as_paths(data, labels, groups, folder.uri)
    all_scores = _scores_of(job.run(validate_settings(job.settings, values | {"targets": paths})))

    summary = (folder / SUMMARY_FILE).read_json()
    scores = {name: target["score"] for name, target in summary["targets"].items()}
    file = f"{summary['model']}/{LABELS_FILE}"
    with Output(folder, Inputs()).writing(supersedes=[file]) as scratch:
        if stored:
            write_labels(scratch / file, next(iter(scores)), stored.labels)
    return FitResult(folder.uri if folder.scheme else Path(folder.path), scores, all_scores)


def embed(
    images: Any,
    model: StrPath,
    *,
    device: str | torch.device | None = None,
    precision: Literal["auto", "fp32", "bf16"] = "auto",
    **settings: Any,
) -> np.ndarray:
    """Compute the features of images, in this process.

    Args:
        images: A list or any other iterable of images, or a stacked batch. An image is a path,
            a file's bytes, a Pillow image, an array (height x width, with any channels last) or a
            tensor (channels first). A data frame, or a Hugging Face or Ray data set, gives its
            column of images. A folder's path gives its images in the order of their paths.
        model: A pretrained model's name, a saved model's folder, or a fit's output folder.
            `A+B` fuses two.
        device: `cpu`, `cuda` or `cuda:N`. By default the GPU, if there is one.
        precision: `auto` is bf16 where the hardware computes in it, and else fp32.
        **settings: `pixel_min`, `pixel_max` and `bands`, for scientific images.

    Returns:
        A float32 array, images x features. Row `i` belongs to image `i`.

    Raises:
        InputError: If an image cannot be read. No row is ever left out.
    """
    from univ_ray.config import validate_settings
    from univ_ray.data.settings import PixelSettings
    from univ_ray.jobs.embed_in_process import embed_images

    if precision not in ("auto", "fp32", "bf16"):
        raise InputError(f"precision={precision!r}: choose auto, fp32 or bf16.")
    scale = validate_settings(PixelSettings, settings).pixel_scale
    return embed_images(images, os.fspath(model), scale, device, precision)


def review(
    data: Any,
    labels: Column | None = None,
    *,
    groups: Column | None = None,
    model: StrPath | None = None,
    out: StrPath | None = None,
    **settings: Any,
) -> pd.DataFrame:
    """Find likely wrong labels, near duplicates and outliers, as `univ-ray review` does.

    Args:
        data: One data set, in any form that `fit` takes.
        labels: A label for each image, or the name of their column.
        groups: A group for each image, or the name of their column.
        model: The model whose features are compared. The default is DINOv2-small.
        out: The folder for findings.csv and the report, by default `runs/review`.
        **settings: Any other setting of the command, with a dictionary for each section.

    Returns:
        The rows of findings.csv, the most certain first. `kind` is `label`, `duplicate` or
        `outlier`; `given` is the image's label; `suggested` is a better label, or the `id` of the
        image that it repeats. For data in memory, `row` is the image's position in it, and
        `duplicate_of` the position of the image that it repeats.

    Raises:
        InputError: If the data or a setting is bad. The message gives the remedy.
    """
    from univ_ray.audit_labels.job import ReviewSettings
    from univ_ray.audit_labels.job import review as run_review
    from univ_ray.config import gather, validate_settings

    checked = validate_settings(ReviewSettings, gather(flags={"out": out, **settings}))
    paths, stored = _as_paths(data, labels, groups, checked.out)
    if len(paths) > 1:
        raise InputError(f"A review takes one data set, and was given {len(paths)}.")
    findings = run_review(paths[0], checked, os.fspath(model) if model else None)
    return _trace_findings(findings, stored) if stored else findings


def load(model: StrPath) -> tuple[Representation, Preprocess]:
    """Open a model as a torch module, without starting Ray.

    Args:
        model: A pretrained model's name, a saved model's folder, or a fit's output folder.

    Returns:
        The module, in evaluation mode, and the function that turns an image into its input:
        `module(preprocess(image)[None])`.
    """
    from univ_ray.models.representation import open_model

    representation = open_model(os.fspath(model))
    return representation, representation.preprocess


def load_classifier(
    model: StrPath | None = None,
    target: str | None = None,
    device: str | torch.device | None = None,
    *,
    classes: StrPath | Iterable[str] | Mapping[str, str | Sequence[str]] | None = None,
) -> ImageClassifier:
    """Open a saved classifier, or make one from class names. This imports neither Ray nor MLflow.

    Args:
        model: A saved model's folder, or a fit's output folder. With `classes`, a CLIP- or
            SigLIP-style model; by default SigLIP 2 base, a download of 1.4 GB.
        target: The data set whose classes to predict. It may be left out if there is only one.
        device: `cpu`, `cuda` or `cuda:N`. By default the GPU, if there is one.
        classes: Names, a mapping from names to descriptions, or a file of them. Nothing is trained,
            so there is no score, and the probabilities are the model's own, not calibrated.

    Returns:
        A classifier with `classes_`, `predict`, `predict_proba`, `score` and `save`.
    """
    from univ_ray.evaluation.image_classifier import ImageClassifier

    if classes is not None:
        from univ_ray.data.class_names import read_classes
        from univ_ray.evaluation.from_names import ClassifierFromNames
        from univ_ray.models.text_tower import DEFAULT_MODEL

        if target:
            raise InputError("target= chooses a saved classifier. Leave it out with classes=.")
        named = read_classes(os.fspath(classes) if isinstance(classes, os.PathLike) else classes)
        return ClassifierFromNames(os.fspath(model or DEFAULT_MODEL), named, device)
    if model is None:
        raise InputError("Give a saved model's folder, or classes=[...].")
    return ImageClassifier(os.fspath(model), target, device)


def run(job: str, /, **settings: Any) -> dict[str, dict[str, float]]:
    """Run any job but `tune`, as its command does.

    Args:
        job: The command's name, such as `muldip` or `transfer`.
        **settings: Its settings, with a dictionary for each section, as in `train={"epochs": 5}`.

    Returns:
        The scores in percent, by method and target.
    """
    from univ_ray.cli import run_job
    from univ_ray.config import apply_changes

    return _scores_of(run_job(job, apply_changes({}, settings)))


def _scores_of(findings: Results) -> dict[str, dict[str, float]]:
    table = findings.table
    rows = zip(table.methods, table.values.tolist(), strict=True)
    return {method: dict(zip(table.targets, row, strict=True)) for method, row in rows}


def _as_paths(
    data: Any, labels: Column | None, groups: Column | None, out: str
) -> tuple[list[str], StoredData | None]:
    """Return the data sets as a job takes them. Data in memory is first stored in `out`."""
    from univ_ray.data.in_memory import store_labelled
    from univ_ray.storage import Location

    given = {"label": labels, "group": groups}
    columns = {option: column for option, column in given.items() if column is not None}
    are_names = all(isinstance(column, str) for column in columns.values())
    if isinstance(data, str | os.PathLike):
        if not are_names:
            raise InputError(f"{data}: with a path, labels= and groups= must each name a column.")
        data = [data]
    elif not (are_names and _lists_data_sets(data)):
        stored = store_labelled(data, labels, groups, Location.of(out) / _INPUTS)
        return [stored.path], stored
    options = "".join(f":{option}={column}" for option, column in columns.items())
    return [os.fspath(path) + options for path in data], None


def _lists_data_sets(data: Any) -> bool:
    from univ_ray.data.images import is_image_name

    if not (isinstance(data, list | tuple) and data):
        return False
    return all(isinstance(p, str | os.PathLike) and not is_image_name(os.fspath(p)) for p in data)


def _trace_findings(findings: pd.DataFrame, stored: StoredData) -> pd.DataFrame:
    """Add each image's position in the caller's data, and restore the caller's labels."""
    import pandas as pd

    row_at = {place: row for row, place in reversed(list(enumerate(stored.places)))}
    rows, originals, suggested = [], [], []
    for image_id, kind, text in findings[["id", "kind", "suggested"]].itertuples(index=False):
        rows.append(row_at[stored.place_of(image_id)])
        originals.append(row_at[stored.place_of(text)] if kind == "duplicate" else None)
        suggested.append(stored.labels.get(text, text) if kind == "label" else text)
    findings = findings.assign(
        given=[stored.labels.get(name, name) for name in findings["given"]],
        suggested=pd.Series(suggested, dtype=object),
        duplicate_of=pd.array(originals, "Int64"),
    )
    findings.insert(0, "row", pd.Series(rows, dtype="int64"))
    return findings
