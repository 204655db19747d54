"""What a run of `fit` has tried, kept in its output folder so that the next run goes on."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from univ_ray.errors import InputError, check_format
from univ_ray.portfolio.candidates import Candidate, Member
from univ_ray.portfolio.hardware import Hardware
from univ_ray.storage import Location

JOURNAL_FORMAT = 2
UNFINISHED = (0.0, 0)


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    minutes: float  # that had been spent when it was cross-validated


class Save(NamedTuple):
    """What a winner scored when it was saved: a row of progress.csv."""

    minutes: float
    method: str
    cross_validated: float
    score: float


@dataclass
class Journal:
    models: list[str]  # to start with: the given ones, or the defaults that the first run chose
    contenders: list[str] = field(default_factory=list)  # of a race that has yet to be run
    # Whether the first model's frozen features come with the activations that fine-tuning needs.
    caches_activations: bool = True
    stores_layers: bool = True  # whether frozen models' inner layers are extracted too
    tries_int8: bool = False  # for long extractions, as the first run's hardware suggested
    seconds: float = 0  # spent, over all runs
    # The minutes and trials with which a run found nothing more to do. None if that is not known.
    finished_with: tuple[float, int] | None = None
    wants_more_time: bool = True  # whether that run would have gone on with more minutes
    entries: list[Entry] = field(default_factory=list)
    begun: list[Candidate] = field(default_factory=list)  # unfinished; they have checkpoints
    searched: dict[str, Any] | None = None  # the values that the search chose, once it has run
    saves: list[Save] = field(default_factory=list)
    hardware: Hardware | None = None  # of the last run that computed
    timings: dict[str, tuple[float, float]] = field(default_factory=dict)  # see `Budget`
    students: list[Member] = field(default_factory=list)  # the networks that meet the limit

    @staticmethod
    def read(file: Location) -> "Journal | None":
        if not (stored := file.read_json()):
            return None
        check_format(stored.pop("format", None), JOURNAL_FORMAT, file)
        try:
            return _ADAPTER.validate_python(stored)
        except ValidationError:
            raise InputError(f"{file}: damaged. Remove it; finished stages are kept.") from None

    def write(self, file: Location) -> None:
        file.parent.mkdir()
        content = {"format": JOURNAL_FORMAT, **_ADAPTER.dump_python(self, mode="json")}
        file.replace_with(json.dumps(content, indent=1).encode())

    def truncate(self, count: int) -> None:
        """Keep the first `count` entries. Forget the others, and the time that they took."""
        if count < len(self.entries):
            self.entries = self.entries[:count]
            self.seconds = 60 * self.entries[-1].minutes if count else 0
            self.saves = [save for save in self.saves if 60 * save.minutes <= self.seconds]
            self.begun = []
            self.finished_with = UNFINISHED


_ADAPTER = TypeAdapter(Journal)
