import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.helpers import labels_by_id
from univ_ray.data.feature_files import by_row_group, read_feature_files, with_features
from univ_ray.data.shards import VectorCodec
from univ_ray.errors import InputError


def listed(tmp_path, **columns):
    pq.write_table(pa.table(columns), tmp_path / "f.parquet", row_group_size=2)
    return read_feature_files(str(tmp_path / "f.parquet"))


def test_each_row_keeps_its_features_and_bad_rows_get_a_reason(tmp_path):
    features = [[0.0, 1], [1, 1], [np.nan, 1], [3, 1], [4], None, [6, 1]]
    labels = ["a", None, "b", " b", "a", "a", "a"]
    samples = listed(tmp_path, ID=list("tuvwxyz"), Label=labels, embedding=features)
    assert [skipped.path for skipped in samples.skipped] == ["u"]
    assert labels_by_id(samples)["w"] == ["b"]
    rows = [
        row
        for part in by_row_group(samples, samples.table.take([5, 0, 3, 1, 4, 2]))
        for table in with_features(part, samples.root, VectorCodec(2))
        for row in table.to_pylist()
    ]
    good = {row["id"]: row["features"][0] for row in rows if not row["reason"]}
    assert good == {"t": 0, "w": 3, "z": 6}
    assert [row["id"] for row in rows if row["reason"]] == ["v", "x", "y"]


def test_lists_of_labels_are_multi_label(tmp_path):
    samples = listed(tmp_path, labels=[["b", "a"], []], features=[[1.0], [2.0]])
    assert samples.task == "multi-label"
    assert labels_by_id(samples) == {"f.parquet#0": ["b", "a"], "f.parquet#1": []}


def test_two_columns_that_could_be_the_features_are_refused(tmp_path):
    with pytest.raises(InputError, match="Name that column `features`"):
        listed(tmp_path, label=["a"], box=[[1.0]], embedding=[[2.0]])


def test_a_flag_for_each_class_is_not_taken_for_two_classes(tmp_path):
    with pytest.raises(InputError, match="0 or 1 for each class"):
        listed(tmp_path, labels=[[0, 1, 0], [1, 0, 1]], features=[[1.0], [2.0]])
