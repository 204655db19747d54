"""What a run of `fit` has tried, kept in its output folder so that the next run goes on."""

import json
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from univ_ray.errors import InputError, check_format
from univ_ray.fit.candidates import Candidate
from univ_ray.storage import Location

JOURNAL_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    candidate: Candidate
    minutes: float  # that had been spent when it was rated
    trial: dict[str, float] | None = None  # what the search drew, if it comes from there


@dataclass
class Journal:
    models: list[str]  # as given, or the default that the first run chose
    seconds: float = 0  # spent, over all runs
    entries: list[Entry] = field(default_factory=list)
    begun: list[Candidate] = field(default_factory=list)  # and not finished; they have checkpoints
    published: list[int] = field(default_factory=list)  # how many entries there were, each time
    timings: dict[str, tuple[float, float]] = field(default_factory=dict)  # see `Estimator`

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

    def keep_first(self, count: int) -> None:
        """Forget the later entries, and the time that they took."""
        if count < len(self.entries):
            self.entries = self.entries[:count]
            self.published = [own for own in self.published if own <= count]
            self.seconds = 60 * self.entries[-1].minutes if count else 0
            self.begun = []


_ADAPTER = TypeAdapter(Journal)
