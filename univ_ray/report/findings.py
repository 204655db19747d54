"""What a comparison found, as plain values for the report, the terminal and MLflow."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from univ_ray.data.samples import Skipped
from univ_ray.evaluation.intervals import Evidence
from univ_ray.evaluation.latency import Cost
from univ_ray.evaluation.metrics import PER_CLASS
from univ_ray.evaluation.mistakes import ClassScore
from univ_ray.evaluation.outcome import ON_GIVEN_LABELS, Diagnostics, Scored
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
_LEADERS = 5  # that the table of gains shows
_MAY_BE_NOISE = ", which may be noise"


@dataclass(frozen=True)
class DataSummary:
    name: str
    role: str
    classes: int
    splits: dict[str, int]
    skipped: list[Skipped]
    notes: list[str]
    warnings: list[str]
    how: str = ""  # completes "It is read"


@dataclass(frozen=True)
class NetworkSummary:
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
class MethodSummary:
    name: str
    about: str
    control_of: str | None
    networks: int
    width: int
    parameters: int
    multiply_adds: int  # for one image
    training_seconds: float  # the mean over the seeds
    results: list[dict[str, Scored]]  # by seed and target
    classes: Mapping[str, Sequence[ClassScore]] = field(default_factory=dict)  # by target
    model_key: str = ""  # equal for methods that are one model under several names

    def means(self, target: str, part: str) -> dict[str, float]:
        """Average a target's `scores` or `details` over the seeds."""
        by_seed = [getattr(row[target], part) for row in self.results]
        return {name: fmean(row[name] for row in by_seed) for name in by_seed[0]}


@dataclass(frozen=True)
class Diagnosis:
    """Where one method's classifier is wrong on one target."""

    target: str
    method: str
    multi_label: bool
    diagnostics: Diagnostics
    thumbnails: Mapping[str, bytes]  # of its errors, by id


@dataclass(frozen=True)
class Picture:
    caption: str
    content: bytes
    kind: Literal["svg", "png"] = "svg"
    is_wide: bool = False  # too wide to be read on a phone without scrolling
    narrow: bytes = b""  # the same plot, laid out for a phone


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
class Recommendation:
    """The method that a job tells the user to take."""

    method: str
    costs: Mapping[str, Cost]  # by method, of its exported graph
    timed_on: str  # completes "The milliseconds are for"
    tuned_on: Mapping[str, int]  # by target: how many of its images a fine-tuning saw


@dataclass(frozen=True)
class ChosenModel:
    """The saved classifier that the report opens with."""

    method: str
    folder: str
    megabytes: float
    model_argument: str  # what `--model` takes for it
    target_argument: str | None  # what `--target` takes, where that is needed

    def predict_command(self) -> str:
        return self._command("predict", "NEW_IMAGES")

    def export_command(self) -> str:
        return self._command("export", "--out", "model.onnx")

    def _command(self, name: str, *rest: str) -> str:
        target = ["--target", self.target_argument] if self.target_argument else []
        return shlex.join(["univ-ray", name, "--model", self.model_argument, *target, *rest])


@dataclass(frozen=True)
class Changes:
    """How a run differs from the one before it, which had other images or labels."""

    verdicts: Sequence[str]  # one for each target that has changed
    details: Sequence[str]
    tables: Sequence[Table]


@dataclass(frozen=True)
class Results:
    job: str
    protocol: str
    split: str
    seeds: list[int]
    evidence: Evidence
    metrics: dict[str, str]  # by target
    methods: list[MethodSummary]
    networks: list[NetworkSummary]
    data: list[DataSummary]
    settings: dict[str, Any]
    sections: list[Section]
    pretrained_baseline: str | None = (
        None  # the method that needs no training, if others start from it
    )
    remarks: Sequence[str] = ()
    diagnoses: Sequence[Diagnosis] = ()
    recommendation: Recommendation | None = None
    chosen: ChosenModel | None = None
    changes: Changes | None = None

    @property
    def table(self) -> ScoreTable:
        return self.evidence.table

    def method(self, name: str) -> MethodSummary:
        return self.methods[self.table.methods.index(name)]

    def aliases(self, name: str) -> list[str]:
        """List the other methods that are the same model, with the same classifiers."""
        key = self.method(name).model_key
        return [m.name for m in self.methods if key and m.model_key == key and m.name != name]

    @property
    def distinct(self) -> list[MethodSummary]:
        """The methods, with each model once: as the recommended one or the baseline, if it is."""
        preferred = [self.recommendation.method] if self.recommendation else []
        order = [*preferred, self.baseline.name, *self.table.methods]
        names = {min([name, *self.aliases(name)], key=order.index) for name in self.table.methods}
        return [method for method in self.methods if method.name in names]

    def margin(self, method: str, target: str) -> float:
        """Return half the width of a score's 95% interval."""
        cell = self.table.methods.index(method), self.table.targets.index(target)
        return float(self.evidence.score_margins[cell])

    def interval(self, method: str, target: str) -> tuple[float, float, float]:
        """Return a score, and the low and high end of its 95% interval."""
        score = self._scores(method)[self.table.targets.index(target)]
        margin = self.margin(method, target)
        return score, max(0.0, score - margin), min(100.0, score + margin)

    def metric_title(self, target: str) -> str:
        metric = self.metrics[target]
        return "mAP" if metric == "map" else metric.replace("_", " ")

    @property
    def ranked(self) -> list[MethodSummary]:
        aggregates = self.table.universality()
        return sorted(self.distinct, key=lambda method: -aggregates[method.name]["mnrg"])

    @property
    def baseline(self) -> MethodSummary:
        return self.method(self.pretrained_baseline or self.table.reference)

    def _leaders(self) -> list[MethodSummary]:
        """List the models other than the baseline, the best mean first."""
        same = [self.baseline.name, *self.aliases(self.baseline.name)]
        others = (method for method in self.distinct if method.name not in same)
        return sorted(others, key=lambda method: -fmean(self._scores(method.name)))

    def _scores(self, method: str) -> list[float]:
        return self.table.values[self.table.methods.index(method)].tolist()

    def gains(self) -> Table | None:
        """Tabulate the points that the best methods gain over the baseline, and at what cost."""
        base, leaders = self.baseline, self._leaders()[:_LEADERS]
        others = [method for method in self.methods if any(method is leader for leader in leaders)]
        if not others:
            return None
        scores = self._scores(base.name)
        leads = [self.evidence.points_over(method.name, base.name) for method in others]
        named = zip([*self.table.targets, "mean"], [*scores, fmean(scores)], strict=True)
        *targets, mean = (
            [name, f"{score:.1f}", *("{:+.1f} ±{:.1f}".format(*lead[index]) for lead in leads)]
            for index, (name, score) in enumerate(named)
        )
        rows = [mean, *targets] if len(targets) > 1 else targets
        every = [base, *others]
        if base.multiply_adds:
            work = (method.multiply_adds / base.multiply_adds for method in every)
            rows.append(["inference cost", *(f"{x:.1f}\N{MULTIPLICATION SIGN}" for x in work)])
            rows.append(["width", *(f"{method.width:,}" for method in every)])
        if any(method.training_seconds for method in every):
            rows.append(["training time", *(duration(method.training_seconds) for method in every)])
        return Table(["", *(method.name for method in every)], rows)

    @property
    def headline(self) -> str:
        base = self.baseline.name
        where = " on the mean target" if len(self.table.targets) > 1 else ""
        if self.recommendation:
            name = self.recommendation.method
            score, margin = self.evidence.mean_score(name)
            text = f"{name} is recommended: it scores {score:.1f} ± {margin:.1f}%{where}"
            lead, margin = self.evidence.points_over(name, base)[-1]
            if base in self.aliases(name):
                return f"{text}, and is the frozen {base} itself"
            if not (lead or margin):
                return f"{text}, as does the frozen {base}"
            doubt = _MAY_BE_NOISE if abs(lead) <= margin else ""
            return f"{text}, {lead:+.1f} ± {margin:.1f} points over the frozen {base}{doubt}"
        if not (leaders := self._leaders()):
            score, margin = self.evidence.mean_score(base)
            return f"{base} scores {score:.1f} ± {margin:.1f}%{where}"
        lead, margin = self.evidence.points_over(leaders[0].name, base)[-1]
        base = f"the frozen {base}" if self.pretrained_baseline else base
        if lead <= 0:
            return f"No method scores higher than {base}{where}"
        doubt = _MAY_BE_NOISE if lead <= margin else ""
        return f"{leaders[0].name} gains {lead:.1f} ± {margin:.1f} points over {base}{where}{doubt}"

    def verdicts(self) -> list[str]:
        """Say how each method stands to its control, and which methods are tied."""
        names = [method.name for method in self.ranked]
        lines = []

        def gap(name: str, other: str) -> str:
            return "{:+.1f} ± {:.1f}".format(*self.evidence.gap(name, other))

        for control in self.distinct:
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
        """What is wrong with the data, and the scores against labels that were not corrected."""
        lines = [f"{data.name}: {warning}" for data in self.data for warning in data.warnings]
        for target in self.table.targets:
            if (result := self._result(target)).cross_validated and result.is_one_shot:
                lines.append(
                    f"{target}: most classes have one image, or one group, so only their names "
                    "could be tested. The score leaves out what the images add, and probabilities "
                    "are not calibrated. Add a second image to each class."
                )
            metric = self.metrics[target] + ON_GIVEN_LABELS
            means = {method.name: method.means(target, "scores") for method in self.methods}
            if scores := [f"{name} {s[metric]:.1f}" for name, s in means.items() if metric in s]:
                lines.append(
                    f"{target}: corrections changed test labels. Against the labels as they were "
                    f"given: {', '.join(scores)}."
                )
        return lines

    def worst_recalls(self) -> list[str]:
        """Say how each target that is scored per class does on its worst class."""
        lines = []
        for diagnosis in self.diagnoses:
            if self.metrics[diagnosis.target] == PER_CLASS:
                worst = diagnosis.diagnostics.mistakes.classes[0]
                unit = "images" if self._result(diagnosis.target).cross_validated else "test images"
                lines.append(
                    f"{diagnosis.target}: the worst recall of {diagnosis.method} is "
                    f"{worst.score:.0f}%, on {worst.name} "
                    f"({worst.right:,} of {worst.images:,} {unit})."
                )
        return lines

    def _result(self, target: str) -> Scored:
        return self.methods[0].results[0][target]

    @property
    def scored_on(self) -> str:
        """Name the images that the scores are of."""
        held_out = "test" if self.split == "test" else "validation"
        kinds = {
            "out-of-fold" if self._result(target).cross_validated else held_out
            for target in self.table.targets
        }
        return f"{' and '.join(sorted(kinds))} images"

    @property
    def interval_note(self) -> str:
        images = self.scored_on
        if len(self.seeds) > 1:
            return f"Means of {len(self.seeds)} seeds; ± is a 95% interval over seeds and {images}."
        repeat = " Another seed trains other networks: add seeds=[0,1,2]." if self.networks else ""
        return f"± is a 95% interval over {images}, for one seed.{repeat}"


def aggregate_text(name: str, value: float) -> str:
    formats = {"mnrg": "+.1f", "anrg": "+.1f", "rg": "+.1f", "vdc": ".0f"}
    return format(value, formats.get(name, ".1f"))


def margin_text(name: str, margin: float) -> str:
    return "±" + aggregate_text(name, margin).removeprefix("+")
