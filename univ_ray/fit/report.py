"""What `fit` says of its search, in the terminal and in the report."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from matplotlib.figure import Figure

from univ_ray.errors import some
from univ_ray.fit.candidates import Candidate, is_tuned, named
from univ_ray.fit.standing import Standing
from univ_ray.fit.state import OWN_METHODS, FitState
from univ_ray.jobs.comparison import Comparison, Method
from univ_ray.report.findings import Section, Table
from univ_ray.report.plots import plot
from univ_ray.runtime.stages import with_needs
from univ_ray.terminal import duration
from univ_ray.training.top import TuneTop

Point = tuple[float, str, float, float]  # minutes, method, cross-validated score, test score


def opening(state: FitState) -> str:
    chosen = ", the default for this budget" * (not state.settings.models)
    spent = f", of which {duration(state.journal.seconds)} are spent" * bool(state.journal.entries)
    return (
        f"Starting from {state.journal.models[0]}{chosen}. "
        f"{state.settings.minutes:g} minutes on {state.hardware}{spent}."
    )


def outcome(standing: Standing, candidate: Candidate) -> str:
    rating = standing.ratings[candidate]
    if candidate == next(iter(standing.ratings)):
        return f"{rating.score:.1f}% in cross-validation"
    harm = f"; it harms {some(rating.harmed)}" * bool(rating.harmed)
    leads = " and ".join(_roles(standing, candidate))
    return f"{rating.score:.1f}%, loss {-rating.gain:+.1f}%{harm}" + f"; now {leads}" * bool(leads)


def comparison(state: FitState, methods: Sequence[Method]) -> Comparison:
    stages = with_needs(net for method in methods for net in method.models[0].networks)
    tops = [stage for stage in stages if isinstance(stage, TuneTop)]
    sources = [source.trunk.data for top in tops for source in top.sources]
    return Comparison(
        state.settings,
        state.settings.probe.about,
        methods,
        reference=methods[0].name,
        sources=sources if state.data.has_sources else (),
        download=methods[0].name,
        remarks=list(_remarks(state)),
        sections=lambda: [_section(state)],
    )


def _roles(standing: Standing, candidate: Candidate) -> list[str]:
    pairs = zip(OWN_METHODS, (standing.single, standing.fitted), strict=True)
    return [name for name, own in pairs if own == candidate]


def _remarks(state: FitState) -> Iterator[str]:
    standing, data, journal = state.standing, state.data, state.journal
    yield (
        f"{len(journal.entries)} candidate(s) were rated in {duration(journal.seconds)}, of "
        f"{state.settings.minutes:g} minutes on {state.hardware}. No test image guided a choice."
    )
    if not data.has_sources:
        yield (
            "No source was given, so the targets' training splits are the sources: the scores "
            "hold for these classes, and do not measure transfer to new ones."
        )
    elif data.seen:
        yield (
            f"The sources hold training images of {some(data.seen)}, so those scores do not "
            "measure transfer to new classes."
        )
    else:
        yield f"Only {some(data.sources)} trained a network, so the targets measure transfer."
    if handed_back := _roles(standing, state.reference):
        yield f"{' and '.join(handed_back)}: the download itself. {_why_not(state)}"


def _why_not(state: FitState) -> str:
    if state.standing.best_tuned:
        return "No candidate of that kind clearly beat it in cross-validation."
    if not state.builder.cutting.found():
        return "Its top cannot run apart from its trunk, so it was not tuned."
    if state.builder.most_images < 2:
        return "trunk_gb leaves no room to tune it."
    return "The time has not allowed for tuning it: run the command again with more --minutes."


def _section(state: FitState) -> Section:
    standing = state.standing
    rows: list[list[str | float]] = []
    for entry in state.journal.entries:
        rating = standing.ratings[entry.candidate]
        notes = [*_roles(standing, entry.candidate), *(f"harms {one}" for one in rating.harmed)]
        if is_tuned(entry.candidate) and entry.candidate[0].tops[-1].replica:
            notes.append("the clusters' control, at equal cost")
        numbers = [
            round(value, 2) for value in (entry.minutes, rating.score, rating.gain, rating.error)
        ]
        rows.append([named(entry.candidate), *numbers, ", ".join(notes)])
    header = ["candidate", "minutes", "score", "loss removed (%)", "standard error", "note"]
    held = " On targets that a network trains on, only their validation images are rated."
    text = (
        "Each candidate is rated by cross-validation of ridge regression on the targets' training "
        f"and validation images, and the one that removes most of the download's loss wins."
        f"{held * bool(state.data.seen)}"
    )
    points = list(_progress(state))
    tables = [
        Table(header, rows, file="candidates.csv"),
        Table(
            ["minutes", "method", "cross_validated", "score"],
            points,
            "The plot's values",
            "progress.csv",
        ),
        *_parts(state),
    ]
    caption = "The mean score of the best so far, against the minutes spent"
    return Section("Search", text, tables, [plot(caption, _against_minutes, points)])


def _progress(state: FitState) -> Iterator[Point]:
    """Give what `single` and `fitted` scored each time that they were saved."""
    replay = Standing(state.reference, state.reference)
    for count, entry in enumerate(state.journal.entries, start=1):
        replay.add(entry.candidate, state.standing.ratings[entry.candidate])
        if count in state.journal.published:
            for name, best in zip(OWN_METHODS, (replay.single, replay.fitted), strict=True):
                probes = [
                    p for row in state.builder.method(name, best).scorers for p in row.values()
                ]
                if all(probe.done for probe in probes):
                    score = fmean(probe.result.score for probe in probes)
                    yield round(entry.minutes, 2), name, replay.ratings[best].score, score


def _parts(state: FitState) -> Iterator[Table]:
    fitted = state.standing.fitted
    if len(fitted) > 1:
        rows: list[list[str | float]] = [
            [target, *(round(100 * sum(own)) for own in seeds[0].result.shares.values())]
            for target, seeds in state.builder.choices(fitted).items()
        ]
        yield Table(["target", *map(str, fitted)], rows, "The weight of each network in fitted (%)")


def _against_minutes(figure: Figure, points: Sequence[Point]) -> None:
    panels = figure.subplots(1, 2, sharex=True)
    for axes, column, title in zip(panels, (2, 3), ("cross-validated", "held out"), strict=True):
        for name in OWN_METHODS:
            own = [point for point in points if point[1] == name]
            minutes, scores = [point[0] for point in own], [point[column] for point in own]
            axes.step(minutes, scores, "o-", where="post", label=name)
        axes.set(xlabel="minutes", ylabel=f"{title} score (%)", xlim=(0, None))
        axes.grid()
    panels[1].legend()
