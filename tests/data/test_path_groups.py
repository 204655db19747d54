"""Groups that only the folders and the files' names tell."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest

from tests.data.test_leaks import scene, sides, splits, target
from tests.helpers import write
from univ_ray.data.group_names import could_be_groups
from univ_ray.data.path_groups import infer_groups
from univ_ray.errors import InputError

PATIENT, FRAME = np.divmod(np.arange(24 * 12), 12)


def names_for(template, labels=PATIENT % 2):
    ids = [
        template.format(
            p=patient,
            f=frame,
            n=row,
            k=np.sum(labels[:row] == label),
            c=("cat", "dog")[label],
            study=frame // 4,
            word="abcdefghijklmnopqrstuvwx"[patient] * 3,
            start=("IMG_", "a_b-c ", "")[patient % 3],
            hash=hashlib.sha256(str(row).encode()).hexdigest()[:32],
        )
        for row, (patient, frame, label) in enumerate(zip(PATIENT, FRAME, labels, strict=True))
    ]
    inferred = infer_groups(pa.chunked_array([ids]), labels, np.full(len(ids), "unsplit"))
    return inferred and inferred.names


def are_the_patients(names):
    return len(set(names)) == len(set(zip(names, PATIENT, strict=True))) == 24


@pytest.mark.parametrize(
    "template",
    [
        "{c}/patient{p}/{f}.jpg",
        "data/{c}/images/{p}/study{study}/frame_{f}.jpg",
        "{word}/{c}/{hash}.png",
        "{c}/P{p:03}_frame{f}.png",
        "{c}/P{p:03}frame{f}.png",
        "{c}/patient{p}-{f:02}.jpg",
        "{c}/{c}_case_{p}_{study}_{f}.jpg",
        "{c}/{word} ({f}).jpg",
        "{c}/{start}{p}_jpg.rf.{hash}.jpg",
        "{c}/frame{f}_P{p}.png",
        "shard-{study}.tar/P{p}_{f}.png",
    ],
)
def test_patients_are_found(template):
    assert are_the_patients(names_for(template))


@pytest.mark.parametrize("template", ["{c}/P{p}/{f}.jpg", "{c}/P{p}_{f}.jpg"])
def test_a_patient_under_several_classes_is_one_group(template):
    assert are_the_patients(names_for(template, FRAME % 2))


@pytest.mark.parametrize(
    "template",
    [
        "{c}/IMG_{n:04}.jpg",
        "{c}/image_{k:04}.jpg",
        "{c}/images/n0144{c}3_{k}.JPEG",
        "{c}.{k}.jpg",
        "{c}/{k}.png",
        "{c}/{hash}.png",
        "{c}/{start}{n}.png",
        "{c}/batch{study}/{n}.png",
        "train-{p:05}.parquet#{f}",
    ],
)
def test_counters_hashes_and_shards_are_no_groups(template):
    assert names_for(template) is None


def test_the_classes_own_numbers_are_no_groups_beside_held_out_images_without_them():
    labels, is_val = np.arange(600) % 20, np.arange(600) >= 400
    ids = [f"val/val_{n}.JPEG" if is_val[n] else f"train/n{n % 20}_{n}.JPEG" for n in range(600)]
    assert not infer_groups(pa.chunked_array([ids]), labels, np.where(is_val, "val", "train"))


def test_names_could_be_groups_if_they_recur_are_many_and_are_not_the_classes():
    patients, labels = [f"p{number}" for number in PATIENT], (PATIENT % 2).tolist()
    assert could_be_groups(patients, labels)
    assert could_be_groups(["", *patients[1:]], [2] * 12 + [3, 4] * 30 + labels[72:])
    assert not could_be_groups(patients, PATIENT.tolist())
    assert not could_be_groups([f"site{number % 5}" for number in FRAME], labels)
    assert not could_be_groups([str(row) for row in range(len(labels))], labels)


def patients_in(root, template, patients=range(24), split=lambda patient, frame: ""):
    for patient in patients:
        for frame in range(4):
            path = template.format(p=patient, f=frame)
            folder = root / split(patient, frame) / "ab"[patient % 2]
            write(folder / path, scene(4 * patient + frame).resize((16, 16)))
    return root


def patient_of(name):
    return name.partition("P")[2][:2]


@pytest.mark.parametrize("template", ["P{p:02}/{f}.png", "P{p:02}_frame{f}.png"])
def test_patients_stay_on_one_side_and_in_place_unless_that_is_turned_off(
    template, tmp_path, tmp_path_factory
):
    samples = target(patients_in(tmp_path, template))
    assert sides(samples, patient_of) == 1
    (note,) = (note for note in samples.notes if "24 groups" in note)
    assert "'P00'" in note
    assert "group_column=none" in note
    for setting in ("group_column", "group_pattern"):
        assert sides(target(tmp_path, **{setting: "none"}), patient_of) > 1
    before = splits(target(tmp_path, store := tmp_path_factory.mktemp("store")))
    more = target(patients_in(tmp_path, template, range(24, 40)), store)
    assert before.items() < splits(more).items()


def test_a_patient_in_both_given_splits_is_left_out_of_the_scores(tmp_path):
    def split(patient, frame):
        return "test" if patient > 17 or (patient, frame) == (0, 0) else "train"

    samples = target(patients_in(tmp_path, "P{p:02}/{f}.png", split=split))
    assert "1 of its 25 test images share a group with training images" in samples.warnings[0]


def test_given_splits_that_every_group_crosses_are_refused_with_both_remedies(tmp_path):
    patients_in(tmp_path, "P{p:02}_{f}.png", split=lambda _, frame: "train" if frame else "test")
    with pytest.raises(InputError, match=r":split=none.*group_column=none"):
        target(tmp_path)
    assert sides(target(f"{tmp_path}:split=none"), patient_of) == 1


def test_a_blank_frame_in_every_folder_does_not_make_the_set_one_group(tmp_path):
    for folder in list(patients_in(tmp_path, "P{p:02}/{f}.png").glob("*/*")):
        write(folder / "blank.png", scene(999))
    assert sides(target(tmp_path), lambda name: "blank" in name or patient_of(name) + "!") == 1
