"""The tables that a job leaves as CSV."""

from __future__ import annotations

from pathlib import Path

from univ_ray.data.tables import to_csv
from univ_ray.evaluation.universality import AGGREGATES, ScoreTable
from univ_ray.tracking.findings import Findings


def universality_csv(table: ScoreTable) -> str:
    rows = [[method, *values.values()] for method, values in table.universality().items()]
    return to_csv([["method", *AGGREGATES], *rows])


def write_tables(findings: Findings, out: Path) -> list[Path]:
    table = findings.table
    scores = [
        (method, target, findings.metrics[target], score)
        for method, row in zip(table.methods, table.values.tolist(), strict=True)
        for target, score in zip(table.targets, row, strict=True)
    ]
    skipped = [(data.name, *one) for data in findings.data for one in data.skipped]
    contents = {
        out / "scores.csv": to_csv([("method", "target", "metric", "score"), *scores]),
        out / "universality.csv": universality_csv(table),
        out / "skipped.csv": to_csv([("data", "path", "reason"), *skipped]),
    }
    for path, content in contents.items():
        path.write_text(content, "utf-8")
    return list(contents)
