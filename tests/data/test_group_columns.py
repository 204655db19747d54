"""Groups come from whichever column of a table is built like an id."""

import io
import json
import tarfile

import openpyxl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from tests.helpers import write
from univ_ray.data.feature_files import read_feature_files
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError

ROWS = range(120)
PATIENTS = [n // 6 for n in ROWS]
LESIONS = [n // 2 for n in ROWS]
LABELS = [("benign", "malignant")[patient % 2] for patient in PATIENTS]
FILES = [f"{n:03}.jpg" for n in ROWS]


def as_csv(root, columns):
    for name in FILES:
        write(root / name, b"")
    pyarrow.csv.write_csv(pa.table({"file": FILES, "label": LABELS, **columns}), root / "t.csv")
    return root


def beside_class_folders(root, columns):
    for name, label in zip(FILES, LABELS, strict=True):
        write(root / str(len(label)) / name, b"")
    pyarrow.csv.write_csv(pa.table({"file": FILES, **columns}), root / "t.csv")
    return root


def as_workbook(root, columns):
    (as_csv(root, {}) / "t.csv").unlink()
    workbook = openpyxl.Workbook()
    for row in [("file", "label", *columns), *zip(FILES, LABELS, *columns.values(), strict=True)]:
        workbook.active.append(row)
    workbook.save(root / "t.xlsx")
    return root


def as_parquet(root, columns):
    table = {"image": [b"x"] * len(ROWS), "features": [[0.5]] * len(ROWS), "label": LABELS}
    pq.write_table(pa.table(table | columns), root / "t.parquet")
    return root / "t.parquet"


def as_webdataset(root, columns):
    with tarfile.open(root / "t.tar", "w") as tar:
        for n in ROWS:
            record = {"label": LABELS[n], **{name: cells[n] for name, cells in columns.items()}}
            for suffix, content in (("jpg", b"x"), ("json", json.dumps(record).encode())):
                info = tarfile.TarInfo(f"{n:03}.{suffix}")
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
    return root


def partition(samples):
    """Return the sets of row numbers that share a group."""
    groups = {}
    for row in samples.table.select(["id", "group_name"]).to_pylist():
        number = int(row["id"].replace("#", "/").rpartition("/")[2].removesuffix(".jpg"))
        if row["group_name"]:
            groups.setdefault(row["group_name"], set()).add(number)
    return sorted(map(sorted, groups.values()))


def sets_of(ids):
    return [[n for n in ROWS if ids[n] == value] for value in sorted(set(ids))]


@pytest.mark.parametrize(
    "save", [as_csv, beside_class_folders, as_workbook, as_parquet, as_webdataset]
)
def test_every_format_has_groups_and_they_can_be_turned_off(save, tmp_path):
    path = save(tmp_path, {"slide_id": PATIENTS})
    samples = read_samples(str(path))
    assert (partition(samples), samples.warnings) == (sets_of(PATIENTS), ())
    assert "'slide_id' is taken for groups" in samples.notes[-1]
    assert partition(read_samples(f"{path}:group=Slide ID")) == sets_of(PATIENTS)
    assert partition(read_samples(str(path), group_column="none")) == []
    assert partition(without := read_samples(f"{path}:group=none")) == []
    assert samples.infer_groups and not without.infer_groups
    with pytest.raises(InputError, match="Did you mean 'slide_id'"):
        read_samples(f"{path}:group=side_id")


def test_ready_features_have_the_same_groups(tmp_path):
    file = as_parquet(tmp_path, {"lesion_id": LESIONS, "owner": [f"p{p}" for p in PATIENTS]})
    assert partition(read_feature_files(str(file))) == sets_of(PATIENTS)


CHOICES = {
    "a patient above lesions": {"lesion_id": LESIONS, "case_id": PATIENTS},
    "a usual name above lesions": {"lesion_id": LESIONS, "patient": PATIENTS},
    "a patient above videos": {"video": LESIONS, "subject": PATIENTS},
    "numbers under any name": {"mouse": PATIENTS, "age": [p // 2 for p in PATIENTS]},
    "codes under any name": {
        "bmi": [p % 11 for p in PATIENTS],
        "clip": [f"v{p}" for p in PATIENTS],
    },
    "words": {"owner": [chr(97 + p) * 4 for p in PATIENTS], "width": LESIONS},
    "an id that cuts across": {"scanner_id": [n % 11 for n in ROWS], "case_id": PATIENTS},
    "a nearly unique id": {"exam_id": [n % 112 for n in ROWS], "animal": PATIENTS},
    "kinds of class": {"group": [label[0] for label in LABELS], "case_id": PATIENTS},
}


@pytest.mark.parametrize("columns", CHOICES.values(), ids=CHOICES)
def test_the_safe_column_is_chosen(columns, tmp_path):
    assert partition(read_samples(str(as_csv(tmp_path, columns)))) == sets_of(PATIENTS)


@pytest.mark.parametrize(("header", "prefix"), [("lesion_id", ""), ("source", "patient_")])
def test_a_few_subjects_are_groups(header, prefix, tmp_path):
    few = [f"{prefix}{patient % 6}" for patient in PATIENTS]
    assert partition(read_samples(str(as_csv(tmp_path, {header: few})))) == sets_of(few)


NO_GROUPS = {
    "a few scanners": {"scanner_id": [n % 3 for n in ROWS]},
    "attributes": {"age": PATIENTS, "Image Width": LESIONS, "sex": ["m", "f"] * 60},
    "measurements": {"dose": [p + 0.5 for p in PATIENTS]},
    "finer classes": {"species": PATIENTS},
    "unique ids": {"scan_id": list(ROWS)},
    "numbers on both sides of given splits": {"bmi": PATIENTS, "split": ["train", "test"] * 60},
}


@pytest.mark.parametrize("columns", NO_GROUPS.values(), ids=NO_GROUPS)
def test_other_columns_are_no_groups(columns, tmp_path):
    assert partition(read_samples(str(as_csv(tmp_path, columns)))) == []


def test_lesions_of_an_unknown_patient_stay_whole(tmp_path):
    cases = [f"c{p}" if p else "n/a" for p in PATIENTS]
    samples = read_samples(str(as_csv(tmp_path, {"lesion_id": LESIONS, "case_id": cases})))
    assert partition(samples) == [[0, 1], [2, 3], [4, 5], *sets_of(PATIENTS)[1:]]


@pytest.mark.parametrize("save", [as_csv, as_parquet])
def test_an_unknown_patient_is_no_group(save, tmp_path):
    unknown = ["n/a", "NaN", "#N/A", "NA", "null", "None", "Unknown", "?", "-", "-1", "N.A.", ""]
    names = [unknown[p] if p < len(unknown) else f"p{p}" for p in PATIENTS]
    samples = read_samples(str(save(tmp_path, {"patient": names})))
    assert partition(samples) == sets_of(PATIENTS)[len(unknown) :]
