"""Recognising classes that have no training images, or very few, from what is known about them."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from univ_ray.config import variant
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.leaks import leaked
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples, single_labels, with_column
from univ_ray.errors import InputError, count_of, some
from univ_ray.evaluation.class_vectors import ClassVectors
from univ_ray.jobs.comparison import Comparison, Method, Model, stage_store, vectors
from univ_ray.jobs.models import import_model, model_names
from univ_ray.models.names import is_saved_model, resolve
from univ_ray.models.text_space import TextFeatures, find_text_features
from univ_ray.models.text_tower import DEFAULT_MODEL, has_text_tower
from univ_ray.report.findings import Picture, Section
from univ_ray.report.plots import line_panels, plot
from univ_ray.zeroshot.attributes import beside, read_class_list
from univ_ray.zeroshot.methods import METHODS
from univ_ray.zeroshot.names import describe_classes
from univ_ray.zeroshot.settings import EmbeddingSettings, ZeroshotSettings
from univ_ray.zeroshot.side_information import read_side_information
from univ_ray.zeroshot.stage import Approach, Recognition, Scenario

# Validation holds some classes out, and calibration holds out some of the rest.
_LEAST_SEEN = 6


def plan(settings: ZeroshotSettings, catalogue: Catalogue) -> Comparison:
    text_features = _find_text_features(settings)
    presets = {
        name: variant(name, METHODS, settings.embedding)
        for name in settings.methods or _list_possible_methods(settings, bool(text_features))
    }
    uses_names = any(preset.uses_names for preset, _ in presets.values())
    if uses_names and not text_features:
        raise InputError(
            f"{some(settings.models) or 'A file of features'} has no text tower, which the method "
            f"`names` needs. Give a CLIP- or SigLIP-style --model, such as {DEFAULT_MODEL}."
        )
    trains = any(preset.kinds for preset, _ in presets.values())
    (path,), (data,) = settings.targets, short_names(settings.targets)
    samples = catalogue.once(_read, catalogue, path, bool(settings.models), settings.split_seed)
    unseen, note = _choose_unseen(samples, settings, trains)
    samples = _drop_leaks(replace(samples, notes=(*samples.notes, note)), unseen)
    _check_shots(samples, unseen, settings)
    kinds = dict.fromkeys(kind for preset, _ in presets.values() for kind in preset.kinds)
    information = {kind: read_side_information(kind, settings, samples.classes) for kind in kinds}

    model = Model()
    for name in model_names(settings.models, settings):
        seen = samples.table.filter(~unseen[single_labels(samples.table)])
        model = import_model(name, settings, images=replace(samples, table=seen))
    rows = vectors(model, data, samples, settings)

    plain = Scenario(unseen.tolist(), settings.split_seed)
    scenarios = {data: plain}
    if settings.generalised and not unseen.all():
        scenarios[f"{data} generalised"] = replace(plain, generalised=True)
    for shots in sorted(settings.shots):
        scenarios[f"{data} {shots}-shot"] = replace(plain, shots=shots, draws=settings.draws)

    name_vectors = None
    if uses_names and text_features:
        described = describe_classes(samples.classes, settings.descriptions)
        name_vectors = ClassVectors(stage_store(settings), text_features, described)

    methods = []
    for name, (preset, options) in presets.items():
        known = [information[kind] for kind in preset.kinds]
        approaches = [Approach(known, preset.early, options, seed) for seed in settings.every_seed]
        by_names = name_vectors if preset.uses_names else None
        scorers = [
            {
                target: Recognition(f"{name} on {target}", rows, scenario, approach, by_names)
                for target, scenario in scenarios.items()
            }
            for approach in approaches
        ]
        methods.append(Method(name, preset.about, [model], scorers))

    def sections() -> list[Section]:
        options = [chosen for _, chosen in presets.values()]
        names = [name for name, hidden in zip(samples.classes, unseen, strict=True) if hidden]
        text = f"{len(names):,} of {len(unseen):,} classes are unseen: {some(names, 50)}."
        return [Section("Unseen classes", text, pictures=_plot_curves(methods, options, scenarios))]

    protocol = "label embedding" if trains else "class names"
    remarks = []
    if (~unseen).sum() < 2:
        remarks.append("No classes are seen, so the probabilities are not calibrated.")
    return Comparison(
        settings,
        f"{protocol} on frozen features",
        methods,
        methods[0].name,
        remarks=remarks,
        sections=sections,
    )


def _find_text_features(settings: ZeroshotSettings) -> TextFeatures | None:
    """Look for the model's text tower, unless the chosen methods need none."""
    if not settings.models or not any("names" in name for name in settings.methods or ["names"]):
        return None
    networks, _ = resolve(settings.models[0])
    if not any(is_saved_model(n.name) or has_text_tower(n.name) for n in networks):
        return None  # Describing a pretrained model would slow a cached rerun by seconds.
    return find_text_features([network.spec() for network in networks])


def _list_possible_methods(settings: ZeroshotSettings, has_text_tower: bool) -> list[str]:
    """List the methods that the inputs allow. Only the first is also combined with names."""
    has_structure = settings.attributes or settings.hierarchy.is_a
    given = {
        "attributes": settings.attributes,
        "hierarchy": settings.hierarchy.is_a,
        "text": settings.descriptions or not (has_structure or has_text_tower),
        "identity": settings.shots,
        "gaussian": settings.shots,
    }
    trained = [
        name
        for name, preset in METHODS.items()
        if not preset.uses_names and all(map(given.get, preset.kinds))
    ]
    if not has_text_tower:
        return trained
    combined = [f"{name}+names" for name in trained[:1] if f"{name}+names" in METHODS]
    return [*trained, "names", *combined]


def _read(catalogue: Catalogue, path: str, images: bool, seed: int) -> Samples:
    """Read the data with only a train and a test split, the latter if it was given."""

    def splitter(samples: Samples, _: object) -> Samples:
        given = samples.splits()
        test = given == ("test" if "test" in given else "val")
        splits = pa.array(np.where(test & ~test.all(), "test", "train"))
        return replace(samples, table=with_column(samples.table, "split", splits))

    return catalogue.split(catalogue.listing(path, images), images, "zeroshot", splitter, seed)


def _choose_unseen(
    samples: Samples, settings: ZeroshotSettings, trains: bool
) -> tuple[np.ndarray, str]:
    """Choose a mask of the unseen classes, and say which they are.

    Unless some method `trains`, no class has to be seen.
    """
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
    elif not trains:
        unseen = np.ones(len(classes), bool)
        note = "all of them, since names need no training"
    else:
        order = np.random.default_rng(settings.split_seed).permutation(classes)
        unseen = order < max(2, len(classes) // 4)
        note = "a seeded quarter; set `unseen` to choose"
    if bare := [name for name, bad in zip(samples.classes, ~trained & ~unseen, strict=True) if bad]:
        raise InputError(f"{listed}: {some(bare)} have no training images. List them as unseen.")
    least_seen = _LEAST_SEEN if trains else 2 if settings.score_on == "val" else 0
    if unseen.sum() < 2 or (~unseen).sum() < least_seen:
        remedy = f" With --model {DEFAULT_MODEL}, methods=names needs no seen class."
        raise InputError(
            f"{samples.root}: {(~unseen).sum()} seen and {unseen.sum()} unseen classes. At least "
            f"{least_seen} and 2 are needed.{remedy if trains else ' List them in unseen=FILE.'}"
        )
    return unseen, f"Its unseen classes are {note}."


def _drop_leaks(samples: Samples, unseen: np.ndarray) -> Samples:
    """Leave out the test images that share a group with a training image, or that a model saw."""
    labels = single_labels(samples.table)
    splits = np.where(unseen[labels], "test", samples.splits())
    leaks = leaked(with_column(samples.table, "split", pa.array(splits)))
    if not leaks.any():
        return samples
    if lost := sorted(set(labels[unseen[labels]]) - set(labels[~leaks])):
        raise InputError(
            f"{samples.root}: every image of {some(samples.classes[index] for index in lost)} was "
            "seen by the model, or is in a group with a seen class's. Choose other unseen classes "
            "or another model; if the groups are wrong, set group_column=none."
        )
    note = f"It leaves out {count_of(leaks.sum(), 'test image')} that leaked into training."
    return replace(samples, table=samples.table.filter(~leaks), notes=(*samples.notes, note))


def _check_shots(samples: Samples, unseen: np.ndarray, settings: ZeroshotSettings) -> None:
    fewest = np.bincount(single_labels(samples.table))[unseen].min()
    if 2 * max(settings.shots, default=0) > fewest:
        raise InputError(
            f"shots={max(settings.shots)}: an unseen class has only {count_of(fewest, 'image')}, "
            f"and half are for testing. Choose at most {fewest // 2}."
        )


def _plot_curves(
    methods: list[Method], options: list[EmbeddingSettings], scenarios: dict[str, Scenario]
) -> list[Picture]:
    def score(method: Method, target: str) -> float:
        return float(np.mean([row[target].result.score for row in method.scorers]))

    shots = {target: s.shots for target, s in scenarios.items() if not s.generalised}
    by_shots = {m.name: (list(shots.values()), [score(m, t) for t in shots]) for m in methods}
    points: dict[str, list[tuple[int, float]]] = {}
    for method, chosen in zip(methods, options, strict=True):
        if chosen.dimensions:
            line = points.setdefault(f"{method.name.partition(':')[0]} by {chosen.shorten}", [])
            line.append((chosen.dimensions, score(method, next(iter(scenarios)))))
    by_length = {name: tuple(zip(*sorted(line), strict=True)) for name, line in points.items()}
    measure = "mean per class (%)"
    return [
        plot(f"Accuracy on the unseen classes, by {x}", line_panels, x, {measure: lines})
        for x, lines in (("shots", by_shots), ("dimensions", by_length))
        if any(len(line[0]) > 1 for line in lines.values())
    ]
