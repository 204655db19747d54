"""Universality from anyone's table of results."""

import sys

from univ_ray.data.tables import to_csv
from univ_ray.evaluation.score_files import read_scores
from univ_ray.report.tables import universality_rows
from univ_ray.storage import Location


def score(table: str, reference: str, maximum: float | None = None) -> None:
    scores = read_scores(Location.of(table), reference, maximum)
    sys.stdout.write(to_csv(universality_rows(scores)))
    # Says which columns were taken for targets, where a person is there to read it.
    read = [f"Targets: {', '.join(scores.targets)}"] if sys.stderr.isatty() else []
    for note in (*read, *scores.notes()):
        print(note, file=sys.stderr)
