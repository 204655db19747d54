"""What a comparison found, as plain values for the report, the terminal and MLflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal

from univ_ray.data.samples import Skipped
from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.target import Scored
from univ_ray.evaluation.universality import ScoreTable
from univ_ray.terminal import duration

AGGREGATE_TITLES = {
    "mnrg": "mNRG",
    "anrg": "aNRG",
    "avg": "Avg",
    "rg": "RG",
    "borda": "Borda",
    "vdc": "VDC",
}


@dataclass(frozen=True)
class DataFacts:
    name: str
    role: str
    classes: int
    splits: dict[str, int]
    skipped: list[Skipped]
    notes: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class NetworkFacts:
    name: str
    classes: int
    width: int
    epochs: int
    seconds: float
    curve: list[dict[str, float]]

    @property
    def top1(self) -> float:
        return self.curve[-1]["val_top1"]


@dataclass(frozen=True)
class MethodFacts:
    name: str
    about: str
    control_of: str | None
    networks: int
    width: int
    parameters: int
    multiply_adds: int  # for one image
    training_seconds: float  # the mean over the seeds
    results: list[dict[str, Scored]]  # by seed and target

    def means(self, target: str, part: str) -> dict[str, float]:
        """Average a target's `scores` or `details` over the seeds."""
        found = [getattr(row[target], part) for row in self.results]
        return {name: fmean(one[name] for one in found) for name in found[0]}


@dataclass(frozen=True)
class Picture:
    caption: str
    content: bytes
    kind: Literal["svg", "png"] = "svg"


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str | float | Picture]]
    folded_under: str = ""  # the line that opens it, if the report shows it closed
    file: str = ""  # its name as a CSV file, if it is written as one


@dataclass(frozen=True)
class Section:
    """A part of the report that only some jobs have."""

    title: str
    text: str
    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()


@dataclass(frozen=True)
class Findings:
    job: str
    protocol: str
    split: str
    seeds: list[int]
    evidence: Evidence
    metrics: dict[str, str]  # by target
    methods: list[MethodFacts]
    networks: list[NetworkFacts]
    data: list[DataFacts]
    settings: dict[str, Any]
    sections: list[Section]
    download: str | None = None  # the method that needs no training, if others start from it
    remarks: Sequence[str] = ()

    @property
    def table(self) -> ScoreTable:
        return self.evidence.table

    @property
    def ranked(self) -> list[MethodFacts]:
        aggregates = self.table.universality()
        return sorted(self.methods, key=lambda method: -aggregates[method.name]["mnrg"])

    def gains(self) -> Table | None:
        """Tabulate the points that each method gains over the download, and at what cost."""
        if not self.download:
            return None
        (base,) = (method for method in self.methods if method.name == self.download)
        others = [method for method in self.methods if method is not base]
        scores = dict(zip(self.table.targets, self._scores(base.name), strict=True))
        named = [*scores.items(), *[("mean", fmean(scores.values()))] * (len(scores) > 1)]
        leads = [self.evidence.points_over(method.name, base.name) for method in others]
        rows = [
            [name, f"{score:.1f}", *("{:+.1f} ±{:.1f}".format(*own[index]) for own in leads)]
            for index, (name, score) in enumerate(named)
        ]
        every = [base, *others]
        work = (method.multiply_adds / max(1, base.multiply_adds) for method in every)
        rows.append(["inference cost", *(f"{times:.1f}\N{MULTIPLICATION SIGN}" for times in work)])
        rows.append(["width", *(f"{method.width:,}" for method in every)])
        rows.append(["training", *(duration(method.training_seconds) for method in every)])
        return Table(["", *(method.name for method in every)], rows)

    def _scores(self, method: str) -> list[float]:
        return self.table.values[self.table.methods.index(method)].tolist()

    def _against_download(self, download: str) -> str:
        others = [name for name in self.table.methods if name != download]
        best = max(others, key=lambda name: fmean(self._scores(name)))
        lead, margin = self.evidence.points_over(best, download)[-1]
        if lead <= 0:
            return f"Nothing beats the frozen {download}"
        where = " on the mean target" * (len(self.table.targets) > 1)
        doubt = ", which may be noise" * (lead <= margin)
        gain = f"{lead:.1f} ± {margin:.1f} points"
        return f"{best} gains {gain} over the frozen {download}{where}{doubt}"

    @property
    def headline(self) -> str:
        if self.download:
            return self._against_download(self.download)
        best = self.ranked[0].name
        reference = self.table.reference
        found = self.table.universality()[best]
        if len(self.methods) == 1:
            return f"{best} scores {found['avg']:.1f}% on average"
        if found["mnrg"] <= 0:
            return f"No method scores higher than {reference}"
        if self.evidence.tied(best, reference):
            return f"{best} scores highest, but it cannot be told apart from {reference}"
        where = "on the median target " * (len(self.table.targets) > 1)
        share = f"{found['mnrg']:.1f}% of the error of {reference}"
        return f"{best} scores highest: {where}it removes {share}"

    def verdicts(self) -> list[str]:
        """Say how each method stands to its control, and which methods are tied."""
        names = [method.name for method in self.ranked]
        lines = []

        def gap(one: str, other: str) -> str:
            return "{:+.1f} ± {:.1f}".format(*self.evidence.gap(one, other))

        for control in self.methods:
            if (name := control.control_of) in names and not self.evidence.tied(name, control.name):
                verb = "beats" if names.index(name) < names.index(control.name) else "loses to"
                difference = gap(name, control.name)
                lines.append(f"{name} {verb} its control, {control.name} ({difference}).")
        for place, name in enumerate(names, start=1):
            if tied := [other for other in names[place:] if self.evidence.tied(name, other)]:
                others = ", ".join(f"{other} ({gap(name, other)})" for other in tied)
                lines.append(f"{name} cannot be told apart from {others}.")
        return lines

    @property
    def warnings(self) -> list[str]:
        """What is wrong with the data, and the scores without the test images that leaked."""
        lines = [f"{data.name}: {warning}" for data in self.data for warning in data.warnings]
        for target in self.table.targets:
            scores = []
            for method in self.methods:
                found = (row[target].without_leaks for row in method.results)
                if clean := [score for score in found if score is not None]:
                    scores.append(f"{method.name} {fmean(clean):.1f}")
            if scores:
                lines.append(f"{target}: without the images that leak, {', '.join(scores)}.")
        return lines

    @property
    def interval_note(self) -> str:
        images = f"{'test' if self.split == 'test' else 'validation'} images"
        if len(self.seeds) > 1:
            return f"Means of {len(self.seeds)} seeds; ± is a 95% interval over seeds and {images}."
        repeat = " Another seed trains other networks: add seeds=[0,1,2]." * bool(self.networks)
        return f"± is a 95% interval over {images}, for one seed.{repeat}"


def aggregate_text(name: str, value: float) -> str:
    formats = {"mnrg": "+.1f", "anrg": "+.1f", "rg": "+.1f", "vdc": ".0f"}
    return format(value, formats.get(name, ".1f"))


def margin_text(name: str, margin: float) -> str:
    return "±" + aggregate_text(name, margin).removeprefix("+")
