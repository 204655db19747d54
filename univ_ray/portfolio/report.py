"""What `fit` says about its candidates, in the terminal and in the report."""

import textwrap
from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from univ_ray.errors import some
from univ_ray.jobs.comparison import Comparison, Method
from univ_ray.models.features import Features
from univ_ray.models.licences import describe_licence
from univ_ray.portfolio.candidates import (
    Candidate,
    describe,
    find_teacher,
    is_control,
    is_student,
    list_models,
)
from univ_ray.portfolio.journal import Save
from univ_ray.portfolio.leaderboard import Leaderboard, mean_score
from univ_ray.portfolio.state import UNTAUGHT, FitState
from univ_ray.report.findings import Recommendation, Section, Table
from univ_ray.report.plots import plot
from univ_ray.runtime.stages import in_dependency_order
from univ_ray.terminal import duration

RECOMMENDED = "fitted"


def opening(state: FitState) -> str:
    """Say what the run starts from, and how much time it has."""
    journal = state.journal
    models = ", then ".join(journal.models)
    if journal.contenders:
        models += f", then a race of {' and '.join(journal.contenders)}"
    chosen = "" if state.settings.models else ", the default for this budget"
    spent = f", of which {duration(journal.seconds)} are spent" if journal.entries else ""
    return (
        f"Starting from {models}{chosen}. "
        f"{state.settings.minutes:g} minutes on {state.hardware}{spent}."
    )


def outcome(leaderboard: Leaderboard, candidate: Candidate) -> str:
    """Say how a candidate did. Its score is left out: before the last choice, it may flatter."""
    if candidate == (first := next(iter(leaderboard.results))):
        return "the first candidate"
    lead = leaderboard.lead(candidate, first)
    clauses = [f"log loss {-lead.gain:+.0f}% against the first"]
    if not is_student(candidate) and (regressions := leaderboard.lead(candidate).regressions):
        clauses.append(f"worse than the baseline on {some(regressions)}")
    if titles := _titles(leaderboard, candidate):
        clauses.append(f"now {' and '.join(titles)}")
    return "; ".join(clauses)


def comparison(state: FitState, methods: Sequence[Method]) -> Comparison:
    """Compare the finished methods with the pretrained baseline, and recommend one."""
    stages = in_dependency_order(
        network for method in methods for network in method.models[0].networks
    )
    sources = [stage.data for stage in stages if isinstance(stage, Features)]
    baseline = state.name_of(state.leaderboard.baseline)
    used = {m.name: _list_used(state, state.reported[m.name]) for m in methods}
    costs = {name: state.builder.cost(members) for name, members in used.items()}
    recommendation = Recommendation(
        RECOMMENDED, costs, state.describe_timing(costs[RECOMMENDED]), state.count_tuned_on()
    )
    return Comparison(
        state.settings,
        state.settings.probe.about,
        methods,
        reference=baseline,
        sources=sources if state.data.has_sources else (),
        pretrained_baseline=baseline,
        remarks=list(_remarks(state, used[RECOMMENDED])),
        sections=lambda: [_section(state)],
        recommendation=recommendation,
    )


def _list_used(state: FitState, candidate: Candidate) -> Candidate:
    """List the members that some target gives any weight. The saved model has only those."""
    results = [seeds[0] for seeds in state.leaderboard.results[candidate].values()]
    stages = next(iter(state.builder.cross_validations(candidate).values()))[0].vectors.features
    if len(results[0].factors) < len(stages):  # Two members are the same network.
        return candidate
    by_member = zip(*(result.factors.values() for result in results), strict=True)
    return tuple(m for m, rows in zip(candidate, by_member, strict=True) if any(map(any, rows)))


def _titles(leaderboard: Leaderboard, candidate: Candidate) -> list[str]:
    """List the methods, of `single` and `fitted`, that the candidate has won."""
    return [name for name, winner in leaderboard.winners.items() if winner == candidate]


def _remarks(state: FitState, recommended: Candidate) -> Iterator[str]:
    """Yield the remarks. With one target, the terminal shows only the first."""
    data, journal = state.data, state.journal
    yield (
        f"{RECOMMENDED} is {describe(recommended)}: the best of {len(journal.entries)} "
        f"candidate(s), in {duration(journal.seconds)} on {state.hardware}. {_outlook(state)}"
    )
    if state.settings.limit:
        yield _describe_limit(state, recommended)
    models = list_models([recommended, find_teacher(recommended)])
    yield f"Licence of {'; of '.join(f'{m}: {_find_licence(state, m)}' for m in models)}."
    for member in recommended:
        for tuning in (top for top in member.tops if top.depth and not top.teacher):
            stage = state.builder.training(member.model, tuning)
            yield (
                f"Its fine-tuning {tuning.problem} took {stage.epochs_run:.3g} epochs of "
                f"{tuning.images:,} of the {data.source_images:,} training images, in "
                f"{duration(stage.result.seconds)} on {stage.result.workers} worker(s)."
            )
    if state.unavailable:
        yield f"{some(sorted(state.unavailable))} could not be downloaded, and was passed over."
    if data.has_sources and data.seen:
        yield (
            f"The sources hold training images of {some(data.seen)}, so those scores do not "
            "measure transfer to new classes."
        )
    elif data.has_sources:
        yield f"Only {some(data.sources)} trained a network, so the targets measure transfer."
    elif state.leaderboard.fine_tuned:
        yield (
            "No source was given, so the targets' training splits are the sources: the scores "
            "hold for these classes, and do not measure transfer to new ones."
        )
    if unchanged := _titles(state.leaderboard, state.leaderboard.baseline):
        yield f"{' and '.join(unchanged)}: the pretrained model itself. {_why_unchanged(state)}"


def _describe_limit(state: FitState, recommended: Candidate) -> str:
    text = f"It meets the limit of {state.settings.limit}, with {state.builder.cost(recommended)}."
    if teacher := find_teacher(recommended):
        return f"{text} Its teacher is {describe(teacher)}; {UNTAUGHT} has had none."
    if state.needs_student and not state.data.unlabelled_images:
        return f"{text} With --unlabelled images, it could learn from the best model."
    return text


def _find_licence(state: FitState, model: str) -> str:
    return describe_licence(state.builder.pretrained(model).spec)


def _outlook(state: FitState) -> str:
    if state.journal.finished_with != state.allowance and not state.unavailable:
        return "The fit has not finished."
    if state.journal.wants_more_time:
        return "To try more, run the command again with more --minutes."
    return "More time is unlikely to help."


def _why_unchanged(state: FitState) -> str:
    (baseline,) = state.leaderboard.baseline
    search = state.builder.split_point_search(baseline.model)
    if state.leaderboard.best_fine_tuned:
        return "No candidate of that kind clearly beat it in cross-validation."
    if not state.data.suits_fine_tuning:
        return "There are too few labels to fine-tune it."
    if not state.may_cache:
        return "There was no time to fine-tune it."
    if search.done and not search.result:
        return "Its top blocks cannot run apart from the rest, so it was not fine-tuned."
    if search.done and state.builder.max_training_images(baseline.model) < 2:
        return "trunk_gb leaves no room to fine-tune it."
    return "It was not fine-tuned."


def _section(state: FitState) -> Section:
    leaderboard = state.leaderboard
    winners = leaderboard.winners
    rows: list[list[str | float]] = []
    points = []
    for entry in state.journal.entries:
        candidate, lead = entry.candidate, leaderboard.lead(entry.candidate)
        notes = [name for name, winner in winners.items() if winner == candidate]
        if not leaderboard.meets_limit(candidate):
            notes.append("over the limit")
        elif not is_student(candidate):
            notes += [f"worse on {target}" for target in lead.regressions]
        if is_control(candidate):
            notes.append("the control of the other source problems, at equal cost")
        numbers = entry.minutes, mean_score(leaderboard.results[candidate]), lead.gain, lead.error
        cost = state.builder.cost(candidate)
        licences = dict.fromkeys(_find_licence(state, m) for m in list_models([candidate]))
        rounded = (round(number, 2) for number in (*numbers, cost.ms, cost.mb))
        rows.append([describe(candidate), *rounded, ", ".join(licences), ", ".join(notes)])
        points.append((cost.ms, numbers[1], cost.mb))
    header = ["candidate", "minutes", "score", "loss removed (%)", "standard error"]
    header += ["ms", "MB", "licence", "note"]
    text = (
        "Each candidate is cross-validated, and no test image guides a choice. The one that "
        "removes most of the baseline's log loss wins, and the cheaper where they tie. The scores "
        "here make no allowance for that choice, as those above do. Images that a candidate's "
        "network trained on are not scored."
    )
    saves = [save._replace(minutes=round(save.minutes, 2)) for save in state.journal.saves]
    tables = [
        Table(header, rows, file="candidates.csv"),
        Table(list(Save._fields), saves, "The scores at each save", "progress.csv"),
        *_network_weights(state),
    ]
    candidates = [entry.candidate for entry in state.journal.entries]
    caption = "Each candidate's score against its latency. A larger disc is a larger file"
    limit = state.settings.max_ms
    pictures = [plot(caption, _plot_costs, candidates, points, leaderboard.fitted, limit)]
    if len(saves) > len(winners):
        caption = "The mean score of the best so far, against the minutes spent"
        pictures.append(plot(caption, _plot_progress, saves))
    return Section("Search", text, tables, pictures)


def _plot_costs(
    figure: Figure,
    candidates: Sequence[Candidate],
    points: Sequence[tuple[float, float, float]],
    recommended: Candidate,
    max_ms: float | None,
) -> None:
    """Draw (ms, score, MB), in one colour for each set of networks."""
    axes = figure.subplots()
    names = [" + ".join(m.rpartition("/")[2] for m in list_models([c])) for c in candidates]
    handles: dict[str, Artist] = {}
    for name in dict.fromkeys(names):
        ms, scores, mb = np.transpose([p for p, n in zip(points, names, strict=True) if n == name])
        label = textwrap.fill(f"{name}, {mb[0]:,.0f} MB", 40)
        handles[label] = axes.scatter(ms, scores, 15 + 8 * np.sqrt(mb), alpha=0.7)
    ms, score, _ = points[candidates.index(recommended)]
    handles["recommended"] = axes.scatter(ms, score, 70, "black", marker="+")
    if max_ms:
        handles["the limit"] = axes.axvline(max_ms, color="grey", linestyle="--")
    axes.set(xlabel="milliseconds an image", ylabel="score (%)", xscale="log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid()
    figure.legend(handles.values(), list(handles), loc="outside right upper")


def _network_weights(state: FitState) -> Iterator[Table]:
    fitted = state.leaderboard.fitted
    if len(fitted) > 1:
        rows: list[list[str | float]] = [
            [target, *(round(100 * sum(layers)) for layers in seeds[0].shares.values())]
            for target, seeds in state.leaderboard.results[fitted].items()
        ]
        yield Table(["target", *map(str, fitted)], rows, "The weight of each network in fitted (%)")


def _plot_progress(figure: Figure, saves: Sequence[Save]) -> None:
    axes = figure.subplots()
    for method in dict.fromkeys(save.method for save in saves):
        minutes, *_, scores = zip(*(save for save in saves if save.method == method), strict=True)
        axes.step(minutes, scores, "o-", where="post", label=method)
    axes.set(xlabel="minutes", ylabel="score (%)", xlim=(0, None))
    axes.grid()
    axes.legend()
