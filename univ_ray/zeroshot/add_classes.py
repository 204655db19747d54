"""Teaching a zero-shot model new classes, from their attributes or descriptions alone."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

import numpy as np

from univ_ray.errors import InputError, some
from univ_ray.evaluation.classifier import Classifier
from univ_ray.models.spec import ModelSpec, probe_file, weights_file
from univ_ray.storage import Location
from univ_ray.terminal import say
from univ_ray.zeroshot.attributes import matched, read_attributes
from univ_ray.zeroshot.coding import Coding


def add_classes(
    model: str, attributes: str | None, describe: Sequence[Sequence[str]] | None, out: str
) -> None:
    """Write a copy of a model with new classes. `describe` pairs names with descriptions."""
    folder, new = Location.of(model).required(), Location.of(out)
    spec = ModelSpec.read(folder)
    if new.exists() and (not new.is_dir() or new.walk()):
        raise InputError(f"{new}: it exists already. Name a new folder.")
    probes = [Classifier.load(probe_file(folder, index)) for index in range(len(spec.probes))]
    if not probes or not probes[0].embedding:
        raise InputError(
            f"{folder}: it cannot take new classes. Use a model of `univ-ray zeroshot` whose "
            "method has attributes or text alone, such as ale."
        )
    names, vectors = _vectors(probes[0].embedding, attributes, describe or [], folder)
    known = {name for probe in probes for name in probe.classes}
    if twice := [name for name in names if name in known or names.count(name) > 1]:
        raise InputError(f"{folder}: it would have {some(twice)} twice. Give only new classes.")

    new.mkdir()
    for index in range(len(spec.networks)):
        weights_file(new, index).write_bytes(weights_file(folder, index).read_bytes())
    for index, probe in enumerate(probes):
        _extended(probe, names, vectors).save(probe_file(new, index))
    spec.write(new)
    say(f"{new}: added {some(names)}")


def _vectors(
    embedding: Mapping[str, Any],
    attributes: str | None,
    describe: Sequence[Sequence[str]],
    model: Location,
) -> tuple[list[str], np.ndarray]:
    if "encoder" in embedding:
        if not describe:
            raise InputError(f"{model}: it embeds text. Give --describe NAME TEXT.")
        from univ_ray.models.text import embed_texts

        texts = [text for _, text in describe]
        return [name for name, _ in describe], embed_texts(texts, embedding["encoder"])
    if not attributes:
        raise InputError(f"{model}: it embeds attributes. Give --attributes FILE.")
    table = read_attributes(Location.of(attributes).required())
    wanted = embedding["attributes"]
    if table.names == [str(number + 1) for number in range(len(wanted))]:  # unnamed columns
        return table.classes, table.values
    columns = matched(wanted, table.names, f"{table.file}: it has no column for")
    return table.classes, table.values[:, columns]


def _extended(probe: Classifier, names: list[str], vectors: np.ndarray) -> Classifier:
    embedding = probe.embedding
    coded = Coding(*(embedding[field.name] for field in fields(Coding)))(vectors)
    return replace(
        probe,
        weights=np.vstack([probe.weights, coded @ embedding["weights"]]),
        biases=np.append(probe.biases, coded @ embedding["biases"]),
        classes=[*probe.classes, *names],
    )
