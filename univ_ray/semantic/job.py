"""Semantic features: a bank of concept detectors, and signatures that keep a few scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from univ_ray.config import Preset, variant
from univ_ray.data.boxes import read_boxes
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.hierarchy import Hierarchy
from univ_ray.data.ingest import Ingest
from univ_ray.data.named import locate, short_names
from univ_ray.data.samples import Samples
from univ_ray.data.taxonomy import find_class_nodes, read_taxonomy
from univ_ray.errors import InputError, some
from univ_ray.evaluation.settings import ProbeSettings
from univ_ray.evaluation.stage import Probe
from univ_ray.evaluation.vectors import Vectors
from univ_ray.jobs.comparison import Comparison, Method, Model, features_of, stage_store
from univ_ray.jobs.models import as_one_network, import_model, model_names
from univ_ray.models.features import FeatureStage
from univ_ray.models.heads import REGIONS
from univ_ray.models.names import NamedNetwork, is_saved_model
from univ_ray.models.spec import TEXT_SPACE, ModelSpec, SignatureSpec, largest_alpha
from univ_ray.models.stages import Composed, Import, NetworkStage
from univ_ray.models.text_tower import DEFAULT_MODEL, has_text_tower
from univ_ray.runtime.stages import Stage
from univ_ray.semantic.box_features import BoxFeatures
from univ_ray.semantic.concepts import Levels, concepts_of, levels_of
from univ_ray.semantic.names import NamedBank, TextSpaceNetwork, Vocabulary
from univ_ray.semantic.report import semantic_sections
from univ_ray.semantic.settings import SemanticSettings, SignatureSettings
from univ_ray.semantic.stages import Concepts, Detectors, ReadyBank, SignatureNetwork, Signatures
from univ_ray.storage import Location

_BLOCK = 64  # concepts that are trained together
_USUAL_ALPHA = 0.01  # of the largest
POWER_FOR_NAMES = 0.25  # Against 1, it gave a probe 5 to 10 points on three data sets.
_RETRIEVAL = ProbeSettings(protocol="retrieval", retrieved=100)


@dataclass(frozen=True, kw_only=True)
class SignatureMethod(Preset):
    rule: str = ""  # With none, there is no signature.
    by_regions: bool = False


METHODS = {
    "backbone": SignatureMethod("The features that the detectors read."),
    "dense": SignatureMethod("Every concept's score (Classemes).", rule="dense"),
    "topk": SignatureMethod("The best concepts, as many for each image (Semfeat).", rule="topk"),
    "cbs": SignatureMethod(
        "Concepts above a threshold that follows the image's entropy.", rule="cbs"
    ),
    "lsf": SignatureMethod(
        "The best concepts of each region, pooled.", rule="topk", by_regions=True
    ),
    "clsf": SignatureMethod("CBS on each region, pooled.", rule="cbs", by_regions=True),
    "dcl": SignatureMethod(
        "Basic-level, superordinate and the best subordinate concepts.", rule="dcl"
    ),
}


@dataclass(frozen=True)
class Bank(Concepts):
    base: NetworkStage
    parts: Sequence[Sequence[Stage]]  # for each seed
    sources: Sequence[Ingest]


def plan(settings: SemanticSettings, catalogue: Catalogue) -> Comparison:
    left_out = {"lsf"} if settings.hierarchy.is_a else {"lsf", "dcl"}
    chosen = settings.methods or [name for name in METHODS if name not in left_out]
    presets = {name: variant(name, METHODS, settings.signature) for name in chosen}
    source = None
    if settings.source:  # First, since reading it may mark some target images as trained on.
        source = catalogue.examples(settings.source, settings.split_seed, settings.targets)
    targets = catalogue.targets(settings.targets, settings.split_seed)
    classes = tuple(dict.fromkeys(name for samples in targets.values() for name in samples.classes))
    hierarchy = None
    if settings.hierarchy.is_a or any(preset.rule == "dcl" for preset, _ in presets.values()):
        known = source.classes if source else classes
        hierarchy = catalogue.once(read_taxonomy, settings.hierarchy, known)
    bank = _plan_bank(settings, source, hierarchy)
    levels = Levels(["concept"] * len(bank.nodes), {}, [])
    if hierarchy:
        places = find_class_nodes(hierarchy, settings.hierarchy, classes, whole=False)
        levels = levels_of(bank.nodes, hierarchy, places)

    usual_power = POWER_FOR_NAMES if _is_from_names(bank.base) else 1
    methods, retrievals = [], {}
    for name, (preset, given) in presets.items():
        options = given.model_copy(update={"power": given.power or usual_power})
        spec = describe_signature(preset, options, bank, levels, classes) if preset.rule else None
        inputs = {
            target: _plan_features(preset, options, bank.base, target, samples, settings)
            for target, samples in targets.items()
        }
        by_seed = [
            {
                target: Signatures(name, rows, parts, spec) if spec else rows
                for target, rows in inputs.items()
            }
            for parts in bank.parts
        ]
        scorers = [
            _plan_probes(name, features, settings.probe, settings, seed)
            for features, seed in zip(by_seed, settings.every_seed, strict=True)
        ]
        retrievals[name] = _plan_probes(name, by_seed[0], _RETRIEVAL, settings, 0)
        network = SignatureNetwork(bank.base, bank.parts[0], spec) if spec else bank.base
        # The saved model knows no boxes, so probes that were fitted with them would mislead.
        boxed = bool(preset.by_regions and options.boxes)
        models = [Model([network])]
        methods.append(Method(name, preset.about, models, scorers, saves_probes=not boxed))

    most = largest_alpha(len(bank.names))
    return Comparison(
        settings,
        settings.probe.about,
        methods,
        methods[0].name,
        bank.sources,
        more_stages=[stage for probes in retrievals.values() for stage in probes.values()],
        sections=lambda: semantic_sections(bank.names, levels, classes, retrievals),
        bounds={"least_alpha": most / 10_000, "most_alpha": most, "concepts": len(bank.names)},
    )


def _plan_bank(
    settings: SemanticSettings, source: Samples | None, hierarchy: Hierarchy | None
) -> Bank:
    """Gather the concepts that need no training, and then those of the source that they lack."""
    starts_anew = settings.models or settings.concepts
    if bool(settings.bank) == bool(starts_anew):
        raise InputError(
            "Give --model and --source to train a bank; concepts=wordnet or concepts=FILE for one "
            "from names; or bank=NAME_OR_DIR for a ready one. --source adds concepts to either."
        )
    ready: list[ReadyBank | NamedBank] = []
    base: NetworkStage
    if settings.bank:
        model_names([settings.bank], settings)
        saved = is_saved_model(settings.bank)
        first = ModelSpec.of_networks(Location.of(settings.bank)).networks[0] if saved else None
        if first and first.backbone != "signature":
            raise InputError(f"{settings.bank}: it has no bank. Give one such as OUT/models/dense.")
        base = Import(stage_store(settings), NamedNetwork(settings.bank, headless=saved))
        ready = [ReadyBank(base)]
    elif settings.concepts or not source:
        (name,) = model_names(settings.models or [DEFAULT_MODEL], settings)
        if not has_text_tower(name):
            raise InputError(
                f"{name}: it has no text tower, so its bank cannot come from names. Give --source "
                f"to train one, without `concepts`; or choose a model such as {DEFAULT_MODEL}."
            )
        store = stage_store(settings)
        base = TextSpaceNetwork(Import(store, NamedNetwork(name)))
        ready = [NamedBank(store, name, Vocabulary.read(settings.concepts), hierarchy)]
    else:
        (name,) = model_names(settings.models, settings)
        base = as_one_network(import_model(name, settings, source))
    old = ready[0].concepts() if ready else Concepts([], [], 0)
    if not (source and settings.source):
        unchanged = [ready] * len(settings.every_seed)
        return Bank(old.names, old.nodes, old.exclusive, base, unchanged, [])

    if len(source.classes) < 2:
        raise InputError(f"{source.root}: detectors need negatives, so give it a second class.")
    known = set(old.nodes)
    new = [c for c in concepts_of(source.classes, hierarchy) if c.node not in known]
    if not new:
        raise InputError(f"{source.root}: the bank has all of its classes. Leave --source out.")
    features = features_of(base, short_names([settings.source])[0], source, settings)
    blocks = [new[start : start + _BLOCK] for start in range(0, len(new), _BLOCK)]
    parts = [
        [*ready, *(Detectors(features, block, settings.detectors, seed) for block in blocks)]
        for seed in settings.every_seed
    ]
    names = [*old.names, *(concept.name for concept in new)]
    nodes = [*old.nodes, *(concept.node for concept in new)]
    return Bank(names, nodes, old.exclusive, base, parts, [features.data])


def _is_from_names(base: NetworkStage) -> bool:
    is_saved = isinstance(base, Import) and base.spec.backbone == TEXT_SPACE
    return is_saved or isinstance(base, TextSpaceNetwork)


def describe_signature(
    preset: SignatureMethod,
    options: SignatureSettings,
    bank: Concepts,
    levels: Levels,
    classes: Sequence[str],
) -> SignatureSpec:
    """Describe a signature by the options that its rule reads, so no other changes its key."""
    most = largest_alpha(len(bank.names))
    if preset.rule == "cbs" and (options.alpha or 0) > most:
        raise InputError(
            f"signature.alpha={options.alpha}: with {len(bank.names):,} concepts, it leaves one "
            f"concept for any image. Choose below {most:.3g}."
        )
    if preset.rule == "dcl" and not any(levels.matched):
        raise InputError(
            f"dcl: the bank has no concept for any of {some(classes)}. Place the classes in the "
            "hierarchy with hierarchy.class_nodes."
        )
    rules: dict[str, dict[str, Any]] = {
        "dense": {},
        "topk": {"count": options.top_k},
        "cbs": {"alpha": options.alpha or _USUAL_ALPHA * most},
        "dcl": {
            "count": options.subordinates,
            "kept_levels": options.levels,
            "descendants": levels.descendants,
        },
    }
    rule = {"rule": preset.rule, "pooling": options.pooling if preset.by_regions else None}
    concepts = {"names": bank.names, "nodes": bank.nodes, "exclusive": bank.exclusive}
    values = {
        **concepts,
        "power": options.power or 1,
        "levels": levels.of_concepts,
        **rule,
        **rules[preset.rule],
    }
    return SignatureSpec.model_validate(values)


def _plan_features(
    preset: SignatureMethod,
    options: SignatureSettings,
    base: NetworkStage,
    name: str,
    samples: Samples,
    settings: SemanticSettings,
) -> FeatureStage:
    """Plan the features that the detectors read: of the whole image, or of its regions."""
    whole = features_of(base, name, samples, settings)
    if not preset.by_regions:
        return whole
    if options.boxes:
        boxes = read_boxes(locate(options.boxes), samples.table["id"].to_pylist())
        return BoxFeatures(base, whole.data, boxes, settings.precision)
    return features_of(Composed([base], "regions", passes=REGIONS), name, samples, settings)


def _plan_probes(
    name: str,
    features: Mapping[str, FeatureStage],
    probe: ProbeSettings,
    settings: SemanticSettings,
    seed: int,
) -> dict[str, Probe]:
    return {
        target: Probe(name, Vectors(rows.data, [rows], score_on=settings.score_on), probe, seed)
        for target, rows in features.items()
    }
