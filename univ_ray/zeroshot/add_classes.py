"""Giving a saved model new classes, from names, descriptions, attributes or a few images."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np

from univ_ray.data.class_names import NamedClass, name_classes, read_classes
from univ_ray.data.layouts import read_samples
from univ_ray.errors import InputError, some
from univ_ray.evaluation.classifier import Classifier
from univ_ray.evaluation.image_classifier import (
    LABELS_FILE,
    NAMES_WEIGHT,
    choose_target,
    write_labels,
)
from univ_ray.jobs.local_features import image_features, read_each
from univ_ray.jobs.outputs import Inputs, Output
from univ_ray.models.recommended import resolve_model
from univ_ray.models.saving import MODEL_FILE
from univ_ray.models.spec import ModelSpec, probe_file
from univ_ray.models.text_space import find_text_features
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.zeroshot.attributes import Attributes, match_names, read_attributes
from univ_ray.zeroshot.coding import Coding
from univ_ray.zeroshot.new_class import ClassAdder


@dataclass(frozen=True)
class _NewClasses:
    """What the user has given. Beside the names, there may be attributes or images."""

    named: list[NamedClass]
    attributes: Attributes | None = None
    images: dict[str, list[str]] | None = None  # paths, by class

    @property
    def labels(self) -> list[str]:
        return [named.label for named in self.named]


def add_classes(
    model: str,
    out: str,
    classes: str | None = None,
    describe: Sequence[Sequence[str]] | None = None,
    attributes: str | None = None,
    images: Sequence[Sequence[str]] | None = None,
    target: str | None = None,
) -> None:
    """Write a copy of a model with new classes. `describe` and `images` are pairs with a name."""
    folder = Location.of(resolve_model(model)).required()
    spec = ModelSpec.read(folder)
    inputs = Inputs([path for _, path in images or ()], [model, attributes])
    output = Output(Location.of(out), inputs)
    inputs.check_outside_data(output.folder, "--out")
    files = [file.name for file in folder.children() if MODEL_FILE.fullmatch(file.name)]
    earlier = [name for name in output.record.files if MODEL_FILE.fullmatch(name)]
    earlier.append(LABELS_FILE)
    output.check([*files, *earlier])
    new = _read_new_classes(classes, describe or [], attributes, images or [])

    heads = {name: Classifier.load(probe_file(folder, i)) for i, name in enumerate(spec.probes)}
    # The targets of a zero-shot model are scenarios of one data set, and all get the classes.
    is_zero_shot = bool(heads) and all(map(_embeds_classes, heads.values()))
    targets = (
        spec.probes if is_zero_shot and not target else [choose_target(folder, spec.probes, target)]
    )
    known = {label for name in targets for label in heads[name].classes}
    if twice := [label for label in new.labels if label in known or new.labels.count(label) > 1]:
        raise InputError(f"{folder}: it would have {some(twice)} twice. Give only new classes.")
    for name in targets:
        if _embeds_classes(heads[name]):
            heads[name] = _extend_zero_shot(heads[name], new, folder, spec)
        else:
            heads[name] = _extend_trained(heads[name], new, folder, spec, name)

    with output.writing(supersedes=earlier) as scratch:
        for name in files:
            (folder / name).copy_to(scratch / name)
        for index, head in enumerate(heads.values()):
            head.save(probe_file(scratch, index))
        spec.write(scratch)
        _copy_labels(folder, scratch, new.labels)
    say(f"{output.folder}: added {some(new.labels)}")
    say("The new classes have not been scored, and their probabilities are not calibrated.")


def _copy_labels(model: Location, out: Location, new_names: list[str]) -> None:
    """Keep a Python caller's numeric labels. A new name that is a whole number becomes one too."""
    added = {name: int(name) if re.fullmatch(r"-?\d+", name) else name for name in new_names}
    for target, labels in ((model / LABELS_FILE).read_json() or {}).get("targets", {}).items():
        write_labels(out / LABELS_FILE, target, added | labels)


def _read_new_classes(
    classes: str | None,
    describe: Sequence[Sequence[str]],
    attributes: str | None,
    images: Sequence[Sequence[str]],
) -> _NewClasses:
    if attributes:
        table = read_attributes(Location.of(attributes).required())
        return _NewClasses(name_classes(table.classes), attributes=table)
    if classes is not None:
        return _NewClasses(read_classes(classes, at_least=1))
    by_class: dict[str, list[str]] = {}
    for name, value in describe or images:
        by_class.setdefault(name.strip(), []).append(value)
    if describe:
        return _NewClasses(read_classes(by_class, at_least=1))
    return _NewClasses(read_classes(list(by_class), at_least=1), images=by_class)


def _embeds_classes(head: Classifier) -> bool:
    """Say whether the head's rows were made from class vectors, in a way that it records."""
    return "weights" in head.embedding or NAMES_WEIGHT in head.embedding


def _extend_zero_shot(
    head: Classifier, new: _NewClasses, folder: Location, spec: ModelSpec
) -> Classifier:
    """Append weights for the new classes, computed from class vectors as the old ones were."""
    embedding = head.embedding
    if new.images:
        raise InputError(
            f"{folder}: its classes were not learnt from images, so images cannot add one. Give "
            f"{'--attributes FILE' if 'attributes' in embedding else '--classes NAMES'}."
        )
    weights = np.zeros((len(new.named), head.weights.shape[1]), np.float32)
    biases = np.zeros(len(new.named), np.float32)
    if "weights" in embedding:
        coding = Coding(*(embedding[field.name] for field in fields(Coding)))
        coded = coding(_build_side_information(head, new, folder))
        weights, biases = coded @ embedding["weights"], coded @ embedding["biases"]
    if NAMES_WEIGHT in embedding:
        weights = weights + embedding[NAMES_WEIGHT] * _embed_names(head, new, folder, spec)
    return _append(head, new.labels, weights, biases)


def _build_side_information(head: Classifier, new: _NewClasses, folder: Location) -> np.ndarray:
    if encoder := head.embedding.get("encoder"):
        if new.attributes:
            raise InputError(f"{folder}: it embeds text. Give --describe NAME TEXT.")
        from univ_ray.models.text import embed_texts

        texts = [" ".join(named.descriptions) or named.words for named in new.named]
        return embed_texts(texts, encoder)
    if not (table := new.attributes):
        raise InputError(f"{folder}: it embeds attributes. Give --attributes FILE.")
    wanted = head.embedding["attributes"]
    if table.names == [str(number + 1) for number in range(len(wanted))]:  # unnamed columns
        return table.values
    return table.values[:, match_names(wanted, table.names, f"{table.file}: it has no column for")]


def _embed_names(
    head: Classifier, new: _NewClasses, folder: Location, spec: ModelSpec
) -> np.ndarray:
    """Return each name's weights for the model's features."""
    columns = find_text_features(spec.networks)
    if not columns:
        raise InputError(
            f"{folder}: no text tower is at hand that reads its features, so it cannot take a "
            "class by name. Give --images NAME PATH, or fit a CLIP- or SigLIP-style model."
        )
    return columns.widen(columns.build_head(new.named), head.weights.shape[1])


def _extend_trained(
    head: Classifier, new: _NewClasses, folder: Location, spec: ModelSpec, target: str
) -> Classifier:
    """Scale new rows against the training rows that the head's detector keeps."""
    if head.multi_label:
        raise InputError(
            f"{folder}: it is multi-label, so its training images may show the new class too, and "
            "cannot set its scale. Label that class, and run its job again."
        )
    if not (head.detector and len(head.detector.sample)):
        raise InputError(
            f"{folder}: it keeps neither training images nor a recipe for a class. Use a model of "
            "`fit` or `transfer`, after running that job again if it is an old one; or one of "
            "`zeroshot` whose method has no hierarchy."
        )
    if new.attributes:
        raise InputError(f"{folder}: it knows no attributes. Give --classes or --images.")
    if not new.images:
        adder = ClassAdder(head)
        vectors = _embed_names(head, new, folder, spec)
        if not vectors[:, adder.used].any():
            raise InputError(
                f"{folder}: its classifier does not use the features that its text tower reads. "
                "Give --images NAME PATH."
            )
        rows = [adder.from_name(vector) for vector in vectors]
        say("`predict --unknown` knows no image of a class that is added by name.", stderr=True)
        return _append(head, new.labels, *map(np.array, zip(*rows, strict=True)))

    ModelSpec.of_networks(folder)  # It refuses a model of ready features.
    listed = [
        [read_samples(path, labelled=False) for path in paths] for paths in new.images.values()
    ]
    read = image_features(folder.uri, spec.readings.get(target))
    adder, detector, rows = ClassAdder(head), head.detector, []
    for samples in listed:
        features = np.concatenate([batch for _, batch in read_each(read, samples)])
        rows.append(adder.from_images(features))
        detector = detector.add_examples(features)
    head = replace(head, detector=detector)
    return _append(head, new.labels, *map(np.array, zip(*rows, strict=True)))


def _append(
    head: Classifier, labels: list[str], weights: np.ndarray, biases: np.ndarray
) -> Classifier:
    calibration = head.calibration
    if calibration and isinstance(calibration.offset, list):  # It is taken to be of a middle size.
        offsets = [float(np.mean(calibration.offset))] * len(labels)
        calibration = replace(calibration, offset=[*calibration.offset, *offsets])
    return replace(
        head,
        weights=np.vstack([head.weights, weights], dtype=np.float32),
        biases=np.concatenate([head.biases, biases], dtype=np.float32),
        classes=[*head.classes, *labels],
        calibration=calibration,
    )
