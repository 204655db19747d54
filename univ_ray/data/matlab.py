"""The MATLAB files of Xian et al.'s zero-shot benchmark."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from univ_ray.data.named import make_once
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError, some
from univ_ray.storage import Location, digest, user_cache

_SPLITS = {"trainval_loc": "train", "test_seen_loc": "test", "test_unseen_loc": "test"}


def read_matlab(file: Location, *needed: str) -> dict[str, Any]:
    from scipy.io import loadmat

    content = io.BytesIO(file.required().read_bytes())
    try:
        variables = loadmat(content, simplify_cells=True)
    except Exception as error:  # scipy raises many types on a damaged file.
        raise InputError(f"{file}: not a MATLAB file up to version 7.2 ({error}).") from None
    if missing := [name for name in needed if name not in variables]:
        raise InputError(
            f"{file}: it has no variable {some(missing)}. Check that it is the right file."
        )
    return variables


def as_parquet(features: Location) -> Location:
    """Convert res101.mat, with the class names and splits of the att_splits.mat beside it."""
    splits = (features.parent / "att_splits.mat").required()
    key = digest([(str(f), f.info().size, f.info().mtime_ns) for f in (features, splits)])

    def convert(folder: Path) -> None:
        content = read_matlab(features, "features", "labels")
        about = read_matlab(splits, "allclasses_names", *_SPLITS)
        names = np.array(list(map(str, about["allclasses_names"])))
        labels = content["labels"].astype(int)
        split = np.full(len(labels), "", "U5")
        try:
            for variable, name in _SPLITS.items():
                split[np.asarray(about[variable], int) - 1] = name  # MATLAB counts from one.
            columns = {"label": names[labels - 1], "split": split}
        except IndexError:
            raise InputError(f"{splits}: it does not belong to {features.name}.") from None
        vectors = VectorCodec.encode(np.ascontiguousarray(content["features"].T, np.float32))
        table = pa.table(columns | {"features": vectors}).filter(split != "")
        pq.write_table(table, folder / "features.parquet")

    return Location.of(make_once(user_cache() / "matlab" / key, convert) / "features.parquet")
