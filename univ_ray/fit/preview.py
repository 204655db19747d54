"""The dry run of `fit`: the steps that the budget allows, if each of them helps."""

from univ_ray.fit import report
from univ_ray.fit.candidates import is_tuned, named
from univ_ray.fit.standing import Rating
from univ_ray.fit.state import FitState
from univ_ray.runtime.stages import with_needs
from univ_ray.terminal import duration, print_table, say

_FIXED_SECONDS = 45  # imports, Ray's start and end, the report and MLflow


def preview(state: FitState) -> None:
    state.recall()
    standing, journal = state.standing, state.journal
    rows = [("done", named(e.candidate), duration(60 * e.minutes)) for e in journal.entries]
    spent = journal.seconds + _FIXED_SECONDS
    budget = 60 * state.settings.minutes
    step = [one for one in state.strategy.downloads if one not in standing.ratings]
    least = spent + state.step_seconds(step) if step else 0
    while step := step or state.strategy.next_step(budget - spent):
        spent += state.step_seconds(step)
        state.assumed |= {stage.key for stage in with_needs(state.builder.stages(step))}
        for candidate in step:
            is_first = is_tuned(candidate) and not standing.best_tuned
            standing.add(candidate, Rating(score=0, gain=5 * is_first, error=0, harmed=()))
            rows.append(("to try", named(candidate), duration(spent)))
        step = []
    say(report.opening(state))
    print_table(["state", "candidate", "done by about"], rows, text_columns=2)
    say("A run measures its own speed and follows its results, so its steps may differ.")
    if least > budget:
        say(f"Scoring the download alone takes about {duration(least)}, which is over the budget.")
    elif standing.best_tuned and state.settings.trials and spent < budget:
        say(f"Then Ray Tune, if its trials fit into the last {duration(budget - spent)}.")
