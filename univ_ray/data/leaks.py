"""Which of a target's images cannot be scored, and how a model records what it was trained on."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import safetensors.numpy
from safetensors import SafetensorError

from univ_ray.data.contents import number_for
from univ_ray.data.copies import compact_hashes, matches
from univ_ray.data.samples import Samples, with_column
from univ_ray.errors import InputError, check_format
from univ_ray.migrate import training_image_hashes
from univ_ray.storage import Location

TRAINING_IMAGES_FILE = "training-images.safetensors"
CROSS_VALIDATED = "cross_validated"  # a column that marks a target
_FORMAT = 1
_LEFT_OUT = "or on their copies or groups, so those are not scored."


def trained_on(table: pa.Table) -> np.ndarray:
    """Mask the rows on which, or on whose group, one of the job's saved models was trained."""
    if "trained_on" not in table.column_names:
        return np.zeros(len(table), bool)
    return table["trained_on"].to_numpy()


def is_cross_validated(table: pa.Table) -> bool:
    """Say whether a target was given no test split, and its classifier learns from every row."""
    return CROSS_VALIDATED in table.column_names


def leaked(table: pa.Table, split: str = "test") -> np.ndarray:
    """Mask the rows of the scored `split` that would flatter a model, and so are not scored.

    They share a group with a row that the classifier learns from, or a saved model has seen them.
    """
    if is_cross_validated(table):  # Its folds keep groups whole.
        return np.zeros(len(table), bool)
    splits, groups = table["split"].to_numpy(), table["group"].to_numpy()
    is_learnt = (splits != split) & (splits != "test")
    return (splits == split) & (np.isin(groups, groups[is_learnt]) | trained_on(table))


def mark_trained_on(samples: Samples, rows: np.ndarray, who: str) -> Samples:
    """Mark these rows, and the rest of their groups, as images on which `who` was trained."""
    if not rows.any():
        return samples
    table = samples.table
    groups = table["group"].to_numpy()
    rows = np.isin(groups, groups[rows])
    warnings = samples.warnings
    if is_cross_validated(table):
        warning = f"{who} was trained on {rows.sum():,} of its images, {_LEFT_OUT}"
        warnings = (*warnings, warning)
    elif tested := int(np.sum(rows & (samples.splits() == "test"))):
        warning = f"{who} was trained on {tested:,} of its test images, {_LEFT_OUT}"
        warnings = (*warnings, warning)
    table = with_column(table, "trained_on", pa.array(rows | trained_on(table)))
    return replace(samples, table=table, warnings=warnings)


def with_trained_on(table: pa.Table, training_tables: Iterable[pa.Table]) -> pa.Table:
    """Mark the groups that share an image, or their name, with one of the `training_tables`."""
    groups, rows = table["group"].to_numpy(), trained_on(table)
    for trained in training_tables:
        rows = rows | np.isin(groups, trained["group"])
        rows = rows | np.isin(table["content"], trained["content"])
    return with_column(table, "trained_on", pa.array(np.isin(groups, groups[rows])))


def exclude_training_images(samples: Samples, models: Iterable[str]) -> Samples:
    """Mark the images and groups on which any of these models was trained, if it is a saved one."""
    for model in models:
        if (hashes := read_training_images(Location.of(model))) is not None:
            names = _names_as_contents(samples.table["group_name"].to_pylist())
            is_named = matches(names, hashes) & (samples.table["group_name"].to_numpy() != "")
            samples = mark_trained_on(samples, is_named | matches(samples.table, hashes), model)
    return samples


def check_scorable(samples: Samples, split: str) -> None:
    """Refuse a target that has no image left to score, or too few groups to hold some out."""
    if samples.refusal_to_score:
        raise InputError(f"{samples.root}: {samples.refusal_to_score}")
    table = samples.table
    if is_cross_validated(table) and trained_on(table).all():
        raise _all_trained_on(samples, "images")
    is_scored = samples.splits() == split
    if not is_scored.any() or not leaked(table, split)[is_scored].all():
        return
    if trained_on(table)[is_scored].all():
        raise _all_trained_on(samples, f"{split} images")
    raise InputError(
        f"{samples.root}: each of its {split} images is a copy of a training image or in one's "
        "group, so no score would be honest. To draw the splits anew, add :split=none to its path "
        "and choose a new --out. If the groups are wrong, set group_column=none."
    )


def _all_trained_on(samples: Samples, images: str) -> InputError:
    remedy = "Give images that it has not seen."
    if samples.table["group_name"].to_numpy().any():
        remedy += " If other groups only have the same names, rename them or add :group=none."
    return InputError(
        f"{samples.root}: a network of this job was trained on all of its {images}, or on their "
        f"copies or groups, so no score would be honest. {remedy}"
    )


def with_hashes_for_sketches(source: Samples) -> Samples:
    """Replace a source's large `sketch` column by the small `hashes` that saved models keep."""
    hashes = compact_hashes(source.table)
    column = pa.FixedSizeListArray.from_arrays(hashes.ravel(), hashes.shape[1])
    table = source.table.drop_columns("sketch").append_column("hashes", column)
    return replace(source, table=table)


def training_images_file(tables: Sequence[pa.Table], inherited: Sequence[np.ndarray]) -> bytes:
    """Serialise the hashes of these tables' images and groups, and those of earlier models."""
    parts = [*map(_hashes_of, tables), *map(_group_hashes_of, tables), *inherited]
    hashes = np.unique(np.concatenate(parts), axis=0)
    return safetensors.numpy.save({"format": np.array([_FORMAT]), "hashes": hashes})


def read_training_images(model: Location) -> np.ndarray | None:
    """Read the hashes of the images on which a saved model was trained, if it has any."""
    if not model.is_dir():
        return None
    if not (file := model / TRAINING_IMAGES_FILE).exists():
        contents = training_image_hashes(model)
        return None if contents is None else compact_hashes(pa.table({"content": contents}))
    try:
        tensors = safetensors.numpy.load(file.read_bytes())
    except SafetensorError as error:
        raise InputError(f"{file}: damaged ({error}). Run the model's job again.") from None
    check_format(int(tensors["format"][0]), _FORMAT, file)
    return tensors["hashes"]


def _hashes_of(table: pa.Table) -> np.ndarray:
    if "hashes" not in table.column_names:
        return compact_hashes(table)
    column = table["hashes"].combine_chunks()
    return column.flatten().to_numpy().reshape(len(table), column.type.list_size)


def _group_hashes_of(table: pa.Table) -> np.ndarray:
    names = set(table["group_name"].to_pylist()) - {""}
    return compact_hashes(_names_as_contents(names))


def _names_as_contents(names: Iterable[str]) -> pa.Table:
    """Hash the names of groups, which a model then records as it would files with those bytes."""
    return pa.table({"content": pa.array([number_for(n.encode()) for n in names], pa.uint64())})
