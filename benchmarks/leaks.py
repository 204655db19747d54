"""python -m benchmarks.leaks SCENES OUT : whether the scores of leaky data sets are honest.

SCENES is a folder of class folders. From it, this builds sets of patients whose labels say nothing
of their pictures, and sets that were augmented before any split. The true score of the first is 50.
That of the others is the classifier's own, on further scenes that are altered in the same way.
"""

import argparse
import csv
import hashlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

import univ_ray
from benchmarks.alterations import ALTERATIONS, relight
from univ_ray.data.images import is_image_name

PATIENTS, FRAMES = 60, 8
SCENES, UNSEEN, VERSIONS = 450, 900, 3
PATHS = {
    "patients-subfolder": "{label}/P{patient:03}/{frame}.jpg",
    "patients-stem": "{label}/P{patient:03}_frame{frame}.jpg",
    "patients-column": "images/{hash}.jpg",
}
AUGMENTED = {
    "scenes-relit": "brighter or darker",
    "scenes-cropped": "cropped",
    "scenes-mirrored": "mirrored",
    "scenes-turned": "turned",
    "scenes-mix": "mix",
}


def save(image: Image.Image, file: Path) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    image.save(file, quality=90)


def hash_of(*values: object) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def frames_of(file: Path, rng: np.random.Generator) -> Iterator[Image.Image]:
    """Yield views of one scene, each with its own perspective, light and noise."""
    image = Image.open(file).convert("RGB").resize((128, 128))
    for _ in range(FRAMES):
        corners = np.array([0, 0, 0, 128, 128, 128, 128, 0]) + rng.uniform(-14, 14, 8)
        view = image.transform((96, 96), Image.Transform.QUAD, corners, Image.Resampling.BILINEAR)
        pixels = np.asarray(relight(view, rng)) + rng.normal(0, 6, (96, 96, 1))
        yield Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def write_patients(files: list[Path], template: str, folder: Path) -> None:
    rng, rows = np.random.default_rng(0), ["path,label,lesion_id"]
    for patient, file in enumerate(files):
        label = ("benign", "malignant")[patient % 2]
        for frame, image in enumerate(frames_of(file, rng)):
            name = hash_of(patient, frame)
            path = template.format(label=label, patient=patient, frame=frame, hash=name)
            save(image, folder / path)
            rows.append(f"{path},{label},L{patient:03}")
    if "{hash}" in template:
        (folder / "labels.csv").write_text("\n".join(rows))


def versions_of(file: Path, how: str, rng: np.random.Generator) -> list[Image.Image]:
    image = Image.open(file).convert("RGB")
    count = 1 if how == "mirrored" else VERSIONS - (how != "mix")
    altered = [ALTERATIONS[how](image, rng) for _ in range(count)]
    return altered if how == "mix" else [image, *altered]


def write_scenes(files: list[Path], how: str, folder: Path) -> None:
    """Only a mix has names that tell its original, as Roboflow's do."""
    rng = np.random.default_rng(0)
    for number, file in enumerate(files):
        for version, image in enumerate(versions_of(file, how, rng)):
            prefix = f"{number}_jpg.rf." if how == "mix" else ""
            save(image, folder / file.parent.name / f"{prefix}{hash_of(number, version)}.jpg")


def true_score(model: Path, target: str, files: list[Path], how: str) -> float:
    rng = np.random.default_rng(1)
    images = [versions_of(file, how, rng) for file in files]
    chosen = [versions[number % len(versions)] for number, versions in enumerate(images)]
    predicted = univ_ray.load_classifier(model, target).predict(chosen)
    return 100 * float(np.mean(np.array(predicted) == [file.parent.name for file in files]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="resnet18@64")
    options = parser.parse_args()
    files = sorted(file for file in options.scenes.rglob("*") if is_image_name(file.name))
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))]
    data, run = options.out / "data", options.out / "run"
    if not data.exists():
        for name, template in PATHS.items():
            write_patients(files[:PATIENTS], template, data / name)
        for name, how in AUGMENTED.items():
            write_scenes(files[:SCENES], how, data / name)
    targets = [str(data / name) for name in (*PATHS, *AUGMENTED)]
    univ_ray.run("transfer", models=[options.model], targets=targets, out=str(run))
    (model,) = (run / "models").iterdir()
    print("| data | reported | interval | true |")
    for row in csv.DictReader((run / "intervals.csv").read_text().splitlines()):
        if (name := row["target"]) in PATHS:
            true = 50.0
        elif name in AUGMENTED:
            true = true_score(model, name, files[SCENES : SCENES + UNSEEN], AUGMENTED[name])
        else:
            continue
        score, low, high = (float(row[column]) for column in ("score", "low", "high"))
        print(f"| {name} | {score:.1f} | {low:.1f} to {high:.1f} | {true:.1f} |", flush=True)


if __name__ == "__main__":
    main()
