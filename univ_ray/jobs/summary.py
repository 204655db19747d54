"""The one answer of a job that recommends a model: in summary.json, and in the terminal."""

import shlex
from typing import Any

from univ_ray.jobs.saved_models import model_folder
from univ_ray.models.recommended import SUMMARY_FILE
from univ_ray.report.findings import Results
from univ_ray.storage import Location
from univ_ray.terminal import print_table, say


def write_summary(findings: Results, out: Location) -> Location:
    """Write summary.json."""
    assert findings.recommendation
    table, name = findings.table, findings.recommendation.method
    row = table.methods.index(name)
    targets: dict[str, Any] = {}
    for column, target in enumerate(table.targets):
        score = float(table.values[row, column])
        margin = float(findings.evidence.score_margins[row, column])
        targets[target] = {
            "metric": findings.metrics[target],
            "score": score,
            "low": max(0.0, score - margin),
            "high": min(100.0, score + margin),
            "baseline": float(table.base[column]),
            "labels": findings.methods[row].results[0][target].labels,
            "tuned_on": findings.recommendation.tuned_on[target],
        }
    summary = {
        "model": model_folder(name),
        "ms": round(findings.recommendation.costs[name].ms, 2),
        "mb": round(findings.recommendation.costs[name].mb, 3),
        "targets": targets,
    }
    (out / SUMMARY_FILE).write_json(summary)
    return out / SUMMARY_FILE


def print_one_target(findings: Results) -> None:
    """Print each method's score and costs on the only target, and the verdict."""
    assert findings.recommendation
    table, recommendation = findings.table, findings.recommendation
    (target,) = table.targets
    about = {method.name: method.about for method in findings.methods}
    rows, shown = [], set()
    for row, name in enumerate(table.methods):
        is_recommended = name == recommendation.method
        if is_recommended or about[name] not in shown:
            shown.add(about[name])
            score = f"{table.values[row, 0]:.1f} ±{findings.evidence.score_margins[row, 0]:.1f}"
            cost = recommendation.costs[name]
            title = f"{name} (recommended)" if is_recommended else name
            rows.append([title, score, f"{cost.ms:,.1f}", f"{cost.mb:,.1f}"])
    print_table([target, findings.metrics[target].replace("_", " "), "ms an image", "MB"], rows)
    say(f"{findings.headline}.", "bold")
    for line in (findings.interval_note, *findings.worst_recalls(), *findings.remarks[:1]):
        say(line)
    for warning in findings.warnings:
        say(warning, "yellow")


def suggest_command(findings: Results, out: str) -> str:
    """Return the command that labels new images with the recommended model."""
    targets = findings.table.targets
    choice = ["--target", targets[0]] if len(targets) > 1 else []
    return shlex.join(["univ-ray", "predict", "--model", out, *choice, "NEW_IMAGES"])
