"""The tables that a job leaves as CSV."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from univ_ray.data.tables import to_csv
from univ_ray.evaluation.universality import AGGREGATES, ScoreTable
from univ_ray.storage import Location
from univ_ray.tracking.findings import Findings

Rows = Iterator[Sequence[object]]
_COSTS = ("width", "parameters", "multiply_adds", "training_seconds")


def universality_rows(table: ScoreTable) -> Rows:
    yield ["method", *AGGREGATES]
    for method, values in table.universality().items():
        yield [method, *values.values()]


def write_tables(findings: Findings, out: Location) -> list[Location]:
    skipped = [(data.name, *one) for data in findings.data for one in data.skipped]
    tables = {
        "scores.csv": (row[:4] for row in _intervals(findings)),
        "intervals.csv": _intervals(findings),
        "seeds.csv": _seeds(findings),
        "universality.csv": _universality(findings),
        "skipped.csv": [("data", "path", "reason"), *skipped],
        **{t.file: [t.header, *t.rows] for s in findings.sections for t in s.tables if t.file},
    }
    for name, rows in tables.items():
        (out / name).write_bytes(to_csv(rows).encode())
    return [out / name for name in tables]


def _intervals(findings: Findings) -> Rows:
    table, margins = findings.table, findings.evidence.score_margins
    yield "method", "target", "metric", "score", "low", "high"
    for row, method in enumerate(table.methods):
        for column, target in enumerate(table.targets):
            score, margin = float(table.values[row, column]), float(margins[row, column])
            ends = max(0.0, score - margin), min(100.0, score + margin)
            yield method, target, findings.metrics[target], score, *ends


def _seeds(findings: Findings) -> Rows:
    yield "method", "target", "seed", "metric", "score"
    for method in findings.methods:
        for seed, results in zip(findings.seeds, method.results, strict=True):
            for target, result in results.items():
                yield from ((method.name, target, seed, *pair) for pair in result["scores"].items())


def _universality(findings: Findings) -> Rows:
    ends = [(name, end, sign) for name in AGGREGATES for end, sign in (("low", -1), ("high", 1))]
    yield ["method", *AGGREGATES, *(f"{name}_{end}" for name, end, _ in ends), *_COSTS]
    for method, values in zip(
        findings.methods, findings.table.universality().values(), strict=True
    ):
        margins = findings.evidence.aggregate_margins[method.name]
        bounds = (values[name] + sign * margins[name] for name, _, sign in ends)
        yield [method.name, *values.values(), *bounds, *(getattr(method, c) for c in _COSTS)]
