"""What the report adds for semantic features: the matches, the storage, and retrieval."""

from collections import Counter
from collections.abc import Mapping, Sequence

from univ_ray.errors import some
from univ_ray.evaluation.stage import Probe
from univ_ray.report.findings import Section, Table
from univ_ray.report.plots import line_panels, plot
from univ_ray.semantic.concepts import Levels
from univ_ray.semantic.stages import Signatures, Stored


def semantic_sections(
    names: Sequence[str],
    levels: Levels,
    classes: Sequence[str],
    retrievals: Mapping[str, Mapping[str, Probe]],
) -> list[Section]:
    """Build the report's sections. `retrievals` are by method and target."""
    return [_concepts(names, levels, classes), _storage(retrievals), _retrieval(retrievals)]


def _concepts(names: Sequence[str], levels: Levels, classes: Sequence[str]) -> Section:
    text = f"The bank has {len(names):,} concepts."
    if not levels.matched:
        return Section("Concepts", text)
    counts = ", ".join(f"{n:,} are {level}" for level, n in Counter(levels.of_concepts).items())
    rows = [
        (name, "; ".join(names[number].partition(",")[0] for number in basic))
        for name, basic in zip(classes, levels.matched, strict=True)
    ]
    text += f" Seen from the targets' classes, {counts}."
    if unmatched := [name for name, concepts in rows if not concepts]:
        text += f" No concept matches {some(unmatched, 50)}."
    table = Table(("class", "concepts"), rows, "The basic-level concepts", "matches.csv")
    return Section("Concepts", text, [table])


def _storage(retrievals: Mapping[str, Mapping[str, Probe]]) -> Section:
    rows = []
    for method, probes in retrievals.items():
        for target, probe in probes.items():
            (stage,) = probe.vectors.features
            dense = Stored(stage.codec.width, stage.codec.row_bytes)
            size = stage.result if isinstance(stage, Signatures) else dense
            rows.append((method, target, round(size.kept, 1), round(size.bytes)))
    table = Table(("method", "target", "values", "bytes"), rows, file="storage.csv")
    return Section("Storage", "The mean for one image, as stored in Parquet.", [table])


def _retrieval(retrievals: Mapping[str, Mapping[str, Probe]]) -> Section:
    rows: list[tuple[str | float, ...]] = []
    panels: dict[str, dict[str, tuple[list[int], list[float]]]] = {}
    for method, probes in retrievals.items():
        for target, probe in probes.items():
            curve = probe.result.details | probe.result.scores
            depths = [int(name.partition("@")[2]) for name in curve]
            panels.setdefault(f"mAP@K on {target} (%)", {})[method] = depths, [*curve.values()]
            rows.append((method, target, *curve.values()))
    pairs = [dict(list(panels.items())[n : n + 2]) for n in range(0, len(panels), 2)]
    pictures = [plot("Retrieval by cosine similarity", line_panels, "K", pair) for pair in pairs]
    table = Table(("method", "target", *curve), rows, "The curves as numbers", "retrieval.csv")
    return Section("Retrieval", "Each scored image queries all the others.", [table], pictures)
