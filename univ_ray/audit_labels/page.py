"""The review's page, on which the user decides on each finding and downloads the corrections."""

from collections import Counter
from collections.abc import Sequence

from univ_ray.audit_labels.stage import Finding
from univ_ray.data.samples import Samples
from univ_ray.data.thumbnails import thumbnails
from univ_ray.report.page import write_page
from univ_ray.storage import Location, digest

COLUMNS = (*Finding._fields, "data", "accept")  # of findings.csv, and of the download
TITLES = {"label": "doubtful labels", "duplicate": "near duplicates", "outlier": "outliers"}
_MOST_SHOWN = {"label": 500, "duplicate": 200, "outlier": 200}
_THUMBNAIL_SIDE = 320


def describe_findings(name: str, findings: Sequence[Finding], images: int) -> str:
    counts = Counter(finding.kind for finding in findings)
    summary = ", ".join(
        f"{counts[kind]:,} {title.removesuffix('s') if counts[kind] == 1 else title}"
        for kind, title in TITLES.items()
    )
    return f"{name}: {summary}, in {images:,} images"


def count_expected_errors(findings: Sequence[Finding]) -> float:
    """Add up the doubtful labels' probabilities of being wrong."""
    return sum(finding.score for finding in findings if finding.kind == "label")


def describe_expectation(findings: Sequence[Finding]) -> str:
    """Say how many of the doubtful labels are likely to be wrong, if there are any."""
    if not any(finding.kind == "label" for finding in findings):
        return ""
    if expected := round(count_expected_errors(findings)):
        return f"Expect about {expected:,} of the doubtful labels to be wrong."
    return "The doubtful labels are probably all right."


def write_review_page(
    file: Location,
    name: str,
    samples: Samples,
    findings: Sequence[Finding],
    *,
    headline: str,
    model: str | None,
    corrections_file: Location,
    command: str,
) -> None:
    """Write the page. `model` is None for ready features, which have no images to show.

    `command` applies the download, once that is saved as `corrections_file`.
    """
    shown = [
        finding
        for kind in TITLES
        for finding in [f for f in findings if f.kind == kind][: _MOST_SHOWN[kind]]
    ]
    ids = {finding.id for finding in shown}
    ids |= {finding.suggested for finding in shown if finding.kind == "duplicate"}
    write_page(
        "audit_labels/report.html",
        file,
        job="review",
        headline=headline,
        expectation=describe_expectation(findings),
        model=model or "a probe on the given features",
        corrections_file=str(corrections_file),
        command=command,
        titles=TITLES,
        findings=shown,
        counts=Counter(finding.kind for finding in findings),
        chance_text=_format_chance,
        thumbnails=thumbnails(samples, ids, _THUMBNAIL_SIDE) if model else {},
        for_script={
            "key": digest(str(samples.root)),
            "fileName": corrections_file.name,
            "columns": COLUMNS,
            "classes": samples.classes,
            "multiLabel": samples.task != "single-label",
            "findings": [{**f._asdict(), "score": round(f.score, 4), "data": name} for f in shown],
        },
    )


def _format_chance(probability: float) -> str:
    return "over 99%" if probability > 0.99 else f"{probability:.0%}"
