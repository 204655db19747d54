"""The report's view of each grouping: its largest groups, with an image of each class."""

from collections.abc import Sequence

import numpy as np

from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Shards
from univ_ray.errors import some
from univ_ray.muldip.source import Source
from univ_ray.report.findings import Section, Table
from univ_ray.report.plots import mosaic
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.training.problems import ProblemStage
from univ_ray.training.stage import Train

_GROUPS = 40
_CLASSES = 8
_SHARDS = 8


def group_sections(source: Source, networks: Sequence[Stage]) -> list[Section]:
    trainings = [stage for stage in in_dependency_order(networks) if isinstance(stage, Train)]
    trained = [stage for stage in trainings if stage.sets[0].data is source.data]
    problems = {stage.key: stage for network in trained for stage in network.problems}.values()
    classes = len(source.classes)
    merging = [s for s in problems if s.result.group_of and len(s.result.groups) < classes]
    if not merging:
        return []
    examples = _examples(source.data.shards)
    tables = [_table(stage, source.class_names, examples) for stage in merging]
    return [Section("Groups", "The largest groups of each source problem.", tables)]


def _table(stage: ProblemStage, names: list[str], examples: dict[int, np.ndarray]) -> Table:
    problem = stage.result
    group_of = np.array(problem.group_of)
    rows = []
    for group in np.argsort(-np.bincount(group_of), kind="stable")[:_GROUPS]:
        members = np.flatnonzero(group_of == group).tolist()
        images = [examples[member] for member in members if member in examples][:_CLASSES]
        listed = some((names[member] for member in members), _CLASSES)
        rows.append([problem.groups[group], listed, mosaic(listed, [images]) if images else ""])
    title = f"{stage.label}: {len(names):,} classes in {len(problem.groups):,} groups"
    return Table(["group", "classes", "images"], rows, folded_under=title)


def _examples(shards: Shards) -> dict[int, np.ndarray]:
    """Take an image of each class from the first few shards. Shuffled, they have nearly all."""
    examples: dict[int, np.ndarray] = {}
    for rows, images in map(shards.read, shards.of("train").pieces[:_SHARDS]):
        for label, index in zip(*np.unique(single_labels(rows), return_index=True), strict=True):
            examples.setdefault(int(label), images[index].copy())
    return examples
