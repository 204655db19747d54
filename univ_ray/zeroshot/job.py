"""Recognising classes that have no training images, or very few, from what is known about them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.config import variant
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples, single_labels, with_column
from univ_ray.errors import InputError, some
from univ_ray.jobs.comparison import Comparison, Method, Model, vectors
from univ_ray.jobs.models import imported, model_names
from univ_ray.report.findings import Picture, Section
from univ_ray.report.plots import line_panels, plot
from univ_ray.zeroshot.attributes import beside, read_class_list
from univ_ray.zeroshot.methods import METHODS
from univ_ray.zeroshot.settings import EmbeddingSettings, ZeroshotSettings
from univ_ray.zeroshot.side_information import read_side_information
from univ_ray.zeroshot.stage import Approach, Recognition, Scenario

# Validation holds some classes out, and calibration holds out some of the rest.
_LEAST_SEEN = 6


def plan(settings: ZeroshotSettings, catalogue: Catalogue) -> Comparison:
    presets = {
        name: variant(name, METHODS, settings.embedding)
        for name in settings.methods or _possible(settings)
    }
    (path,), (data,) = settings.targets, short_names(settings.targets)
    samples = catalogue.once(_read, catalogue, path, bool(settings.models), settings.split_seed)
    unseen, note = _unseen_classes(samples, settings)
    samples = replace(samples, notes=(*samples.notes, note))
    kinds = dict.fromkeys(kind for preset, _ in presets.values() for kind in preset.kinds)
    information = {kind: read_side_information(kind, settings, samples.classes) for kind in kinds}

    model = Model()
    for name in model_names(settings.models, settings):
        seen = samples.table.filter(~unseen[single_labels(samples.table)])
        model = imported(name, settings, images=replace(samples, table=seen))
    rows = vectors(model, data, samples, settings)

    plain = Scenario(unseen.tolist(), settings.split_seed)
    scenarios = {data: plain}
    if settings.generalised:
        scenarios[f"{data} generalised"] = replace(plain, generalised=True)
    for shots in sorted(settings.shots):
        scenarios[f"{data} {shots}-shot"] = replace(plain, shots=shots, draws=settings.draws)

    methods = []
    for name, (preset, options) in presets.items():
        known = [information[kind] for kind in preset.kinds]
        approaches = [Approach(known, preset.early, options, seed) for seed in settings.every_seed]
        scorers = [
            {t: Recognition(f"{name} on {t}", rows, s, approach) for t, s in scenarios.items()}
            for approach in approaches
        ]
        methods.append(Method(name, preset.about, [model], scorers))

    def sections() -> list[Section]:
        options = [own for _, own in presets.values()]
        names = [name for name, hidden in zip(samples.classes, unseen, strict=True) if hidden]
        text = f"{len(names):,} of {len(unseen):,} classes are unseen: {some(names, 50)}."
        return [Section("Unseen classes", text, pictures=_curves(methods, options, scenarios))]

    protocol = "label embedding on frozen features"
    return Comparison(settings, protocol, methods, methods[0].name, sections=sections)


def _possible(settings: ZeroshotSettings) -> list[str]:
    given = {
        "attributes": settings.attributes,
        "hierarchy": settings.hierarchy.is_a,
        "text": settings.descriptions or not (settings.attributes or settings.hierarchy.is_a),
        "identity": settings.shots,
        "gaussian": settings.shots,
    }
    return [name for name, preset in METHODS.items() if all(map(given.get, preset.kinds))]


def _read(catalogue: Catalogue, path: str, images: bool, seed: int) -> Samples:
    """Read the data with only a train and a test split, the latter if it was given."""

    def splitter(samples: Samples, _: object) -> Samples:
        given = samples.splits()
        test = given == ("test" if "test" in given else "val")
        splits = pa.array(np.where(test & ~test.all(), "test", "train"))
        return replace(samples, table=with_column(samples.table, "split", splits))

    return catalogue.split(catalogue.listing(path, images), images, "zeroshot", splitter, seed)


def _unseen_classes(samples: Samples, settings: ZeroshotSettings) -> tuple[np.ndarray, str]:
    """Choose a mask of the unseen classes, and say which they are."""
    if samples.task != "single-label":
        raise InputError(
            f"{samples.root}: it is multi-label, and this job needs one class an image."
        )
    classes = np.arange(len(samples.classes))
    test = samples.splits() == "test"
    trained = np.isin(classes, single_labels(samples.table)[~test])
    listed = locate(settings.unseen) if settings.unseen else None
    if not listed and settings.attributes and trained.all():
        listed = beside(locate(settings.attributes), "testclasses.txt")
    if listed:
        unseen = np.isin(classes, read_class_list(listed, samples.classes))
        note = f"those in {listed}"
    elif not trained.all():
        unseen = ~trained
        note = "those without training images"
    else:
        order = np.random.default_rng(settings.split_seed).permutation(classes)
        unseen = order < max(2, len(classes) // 4)
        note = "a seeded quarter; set `unseen` to choose"
    if bare := [name for name, bad in zip(samples.classes, ~trained & ~unseen, strict=True) if bad]:
        raise InputError(f"{listed}: {some(bare)} have no training images. List them as unseen.")
    if unseen.sum() < 2 or (~unseen).sum() < _LEAST_SEEN:
        raise InputError(
            f"{samples.root}: {(~unseen).sum()} seen and {unseen.sum()} unseen classes. At least "
            f"{_LEAST_SEEN} and 2 are needed."
        )
    fewest = np.bincount(single_labels(samples.table))[unseen].min()
    if 2 * max(settings.shots, default=0) > fewest:
        raise InputError(
            f"shots={max(settings.shots)}: an unseen class has only {fewest} images, and half of "
            f"them are for testing. Choose at most {fewest // 2}."
        )
    return unseen, f"Its unseen classes are {note}."


def _curves(
    methods: list[Method], options: list[EmbeddingSettings], scenarios: dict[str, Scenario]
) -> list[Picture]:
    def score(method: Method, target: str) -> float:
        return float(np.mean([row[target].result.score for row in method.scorers]))

    shots = {target: s.shots for target, s in scenarios.items() if not s.generalised}
    by_shots = {m.name: (list(shots.values()), [score(m, t) for t in shots]) for m in methods}
    points: dict[str, list[tuple[int, float]]] = {}
    for method, own in zip(methods, options, strict=True):
        if own.dimensions:
            line = points.setdefault(f"{method.name.partition(':')[0]} by {own.shorten}", [])
            line.append((own.dimensions, score(method, next(iter(scenarios)))))
    by_length = {name: tuple(zip(*sorted(line), strict=True)) for name, line in points.items()}
    measure = "mean per class (%)"
    return [
        plot(f"Accuracy on the unseen classes, by {x}", line_panels, x, {measure: lines})
        for x, lines in (("shots", by_shots), ("dimensions", by_length))
        if any(len(line[0]) > 1 for line in lines.values())
    ]
