"""A comparison's tables, as CSV files and in the terminal."""

import itertools
from collections.abc import Iterator, Sequence

from univ_ray.data.tables import to_csv
from univ_ray.evaluation.universality import AGGREGATES, ScoreTable
from univ_ray.report.findings import AGGREGATE_TITLES, Results, aggregate_text, margin_text
from univ_ray.storage import Location
from univ_ray.terminal import print_table, say

Rows = Iterator[Sequence[object]]
_COSTS = ("width", "parameters", "multiply_adds", "training_seconds")
_VERDICTS = 4  # The report has them all.


def universality_rows(table: ScoreTable) -> Rows:
    yield ["method", *AGGREGATES]
    for method, values in table.universality().items():
        yield [method, *values.values()]


def write_tables(findings: Results, out: Location) -> list[Location]:
    skipped = [(data.name, *one) for data in findings.data for one in data.skipped]
    tables = {
        "scores.csv": (row[:4] for row in _intervals(findings)),
        "intervals.csv": _intervals(findings),
        "seeds.csv": _seeds(findings),
        "universality.csv": _universality(findings),
        "classes.csv": _classes(findings),
        "skipped.csv": [("data", "path", "reason"), *skipped],
        **{t.file: [t.header, *t.rows] for s in findings.sections for t in s.tables if t.file},
    }
    for name, rows in tables.items():
        (out / name).replace_with(to_csv(rows).encode())
    return [out / name for name in tables]


def _intervals(findings: Results) -> Rows:
    table = findings.table
    yield "method", "target", "metric", "score", "low", "high"
    for method, target in itertools.product(table.methods, table.targets):
        yield method, target, findings.metrics[target], *findings.interval(method, target)


def _classes(findings: Results) -> Rows:
    yield "method", "target", "class", "images", "score"
    for method in findings.methods:
        for target, classes in method.classes.items():
            yield from ((method.name, target, *one) for one in classes)


def _seeds(findings: Results) -> Rows:
    yield "method", "target", "seed", "metric", "score"
    for method in findings.methods:
        for seed, results in zip(findings.seeds, method.results, strict=True):
            for target, result in results.items():
                yield from ((method.name, target, seed, *pair) for pair in result.scores.items())


def _universality(findings: Results) -> Rows:
    ends = [(name, end, sign) for name in AGGREGATES for end, sign in (("low", -1), ("high", 1))]
    yield ["method", *AGGREGATES, *(f"{name}_{end}" for name, end, _ in ends), *_COSTS]
    aggregates = findings.table.universality()
    for method, values in zip(findings.methods, aggregates.values(), strict=True):
        margins = findings.evidence.aggregate_margins[method.name]
        bounds = (values[name] + sign * margins[name] for name, _, sign in ends)
        yield [method.name, *values.values(), *bounds, *(getattr(method, c) for c in _COSTS)]


def print_findings(findings: Results) -> None:
    table = findings.table
    rows = zip(table.methods, table.values, findings.evidence.score_margins, strict=True)
    print_table(
        ["method", *(f"{target}\n{findings.metrics[target]}" for target in table.targets)],
        ([method, *map("{:.1f} ±{:.1f}".format, *cells)] for method, *cells in rows),
    )
    summary = []
    for method, values in zip(findings.methods, table.universality().values(), strict=True):
        gain, *others = (aggregate_text(name, values[name]) for name in AGGREGATE_TITLES)
        margin = margin_text("mnrg", findings.evidence.aggregate_margins[method.name]["mnrg"])
        summary.append([method.name, method.width or "", f"{gain} {margin}", *others])
    if len(summary) > 1:  # One method has nothing to gain over.
        print_table(["method", "width", *AGGREGATE_TITLES.values()], summary)
    for note in (findings.interval_note, *table.notes(), *findings.verdicts()[:_VERDICTS]):
        say(note)
    if gains := findings.gains():
        print_table(gains.header, gains.rows)
    say(f"{findings.headline}.", "bold")
    for remark in (*findings.worst_recalls(), *findings.remarks):
        say(remark)
    for warning in findings.warnings:
        say(warning, "yellow")
