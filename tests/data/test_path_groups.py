"""Groups that only the folders and the files' names tell."""

import hashlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from tests.data.test_leaks import scene, sides, splits, target
from tests.helpers import write
from univ_ray.data.group_names import could_be_groups
from univ_ray.data.path_groups import infer_groups
from univ_ray.errors import InputError

PATIENT, FRAME = np.divmod(np.arange(24 * 12), 12)


def listed(ids):
    return pa.table({"id": ids, "sketch": pa.nulls(len(ids), pa.binary())})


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
    inferred = infer_groups(listed(ids), labels, np.full(len(ids), "unsplit"))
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


def count_few_groups(template, patients=6):
    """Count the groups, if they are the patients. Each has 12 frames, and one of two classes."""
    patient, frame = PATIENT[: 12 * patients], FRAME[: 12 * patients]
    ids = [
        template.format(p=p, f=f, n=12 * p + f, k=p // 2, c="ab"[p % 2], s=f // 3, w="uvwxyz"[p])
        for p, f in zip(patient, frame, strict=True)
    ]
    if not (inferred := infer_groups(listed(ids), patient % 2, np.full(len(ids), "unsplit"))):
        return 0
    assert len(set(zip(inferred.names, patient, strict=True))) == patients
    return len(set(inferred.names))


@pytest.mark.parametrize(
    "template",
    [
        "{c}/patient{p}/{f}.jpg",
        "{c}/{p}/{f}.jpg",
        "{c}/P{p}/study{s}/{f}.jpg",
        "{c}/subject_{w}_{f}.jpg",
        "{c}/P{p:02}_slice{s}_tile{f}.png",
        "{c}/S{p}-{f}.png",
        "{c}/cow{p} ({f}).png",
        "{c}/frame{f}_P{p}.png",
    ],
)
def test_a_few_patients_are_found(template):
    assert count_few_groups(template) == 6


@pytest.mark.parametrize(
    "template",
    [
        "{c}/batch{k}/{n}.jpg",
        "{c}/batch{p}_{f}.jpg",
        "{c}/{c}_type{k}_{f}.jpg",
        "{c}/2021-03-0{p}/{f}.jpg",
        "{c}/IMG_2021030{p}_{n}.jpg",
        "{c}/n0209960{p}_{f}.jpg",
        "{c}/{p}00px-{n}.jpg",
        "{c}/{w}{w}{w}_{f}.jpg",
    ],
)
def test_a_few_batches_or_kinds_are_no_groups(template):
    assert count_few_groups(template) == 0


def test_a_few_words_are_groups_only_if_their_pictures_look_alike(tmp_path):
    for number, name in enumerate(["ann", "bob", "cyd", "dee", "eve", "fay"]):
        for frame in range(6):
            other, file = scene(10 + 6 * number + frame), f"{'ab'[number % 2]}/{name}_{frame}.png"
            write(tmp_path / "kinds" / file, other)
            write(tmp_path / "people" / file, Image.blend(scene(number), other, 0.4))
    assert sides(target(tmp_path / "people"), lambda name: name[2:5]) == 1
    assert sides(target(tmp_path / "kinds"), lambda name: name[2:5]) > 1


def test_the_classes_own_numbers_are_no_groups_beside_held_out_images_without_them():
    labels, is_val = np.arange(600) % 20, np.arange(600) >= 400
    ids = [f"val/val_{n}.JPEG" if is_val[n] else f"train/n{n % 20}_{n}.JPEG" for n in range(600)]
    assert not infer_groups(listed(ids), labels, np.where(is_val, "val", "train"))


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


def test_three_patients_a_class_stay_whole_and_two_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"'P00'.*too few.*:group=none"):
        target(patients_in(tmp_path, "P{p:02}/{f}.png", range(4)))
    assert sides(target(f"{tmp_path}:group=none"), patient_of) > 1
    assert sides(target(patients_in(tmp_path, "P{p:02}/{f}.png", range(6))), patient_of) == 1


def test_a_patient_in_both_given_splits_is_left_out_of_the_scores(tmp_path):
    def split(patient, frame):
        return "test" if patient > 17 or (patient, frame) == (0, 0) else "train"

    samples = target(patients_in(tmp_path, "P{p:02}/{f}.png", split=split))
    assert "1 of its 25 test images shares a group with training images" in samples.warnings[0]


def test_given_splits_that_every_group_crosses_are_refused_with_both_remedies(tmp_path):
    patients_in(tmp_path, "P{p:02}_{f}.png", split=lambda _, frame: "train" if frame else "test")
    with pytest.raises(InputError, match=r":split=none.*group_column=none"):
        target(tmp_path)
    assert sides(target(f"{tmp_path}:split=none"), patient_of) == 1


def test_a_blank_frame_in_every_folder_does_not_make_the_set_one_group(tmp_path):
    for folder in list(patients_in(tmp_path, "P{p:02}/{f}.png").glob("*/*")):
        write(folder / "blank.png", scene(999))
    assert sides(target(tmp_path), lambda name: "blank" in name or patient_of(name) + "!") == 1
