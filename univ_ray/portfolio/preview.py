"""A dry run of `fit`: the steps that the budget allows, by the estimates alone."""

from univ_ray.evaluation.vectors import CVResult
from univ_ray.portfolio import report
from univ_ray.portfolio.candidates import (
    Candidate,
    Step,
    describe,
    is_fine_tuned,
    is_frozen,
    list_streamed,
)
from univ_ray.portfolio.hardware import Hardware
from univ_ray.portfolio.leaderboard import Results
from univ_ray.portfolio.opening import Opener
from univ_ray.portfolio.search import Search
from univ_ray.portfolio.state import FitState
from univ_ray.portfolio.strategy import Strategy
from univ_ray.terminal import duration, print_table, say

_FIXED_SECONDS = 25  # for imports, loading the first model, and the report


def preview(state: FitState) -> None:
    """Print the steps, supposing that each frozen one helps, and the first fine-tuning too."""
    budget, builder, leaderboard = state.budget, state.builder, state.leaderboard
    strategy, opener = Strategy(state, prepare=lambda stage: None), Opener(state, None)
    state.use_hardware(Hardware.preview(state.settings, state.data.is_large))
    state.forget_lost_work()
    leaderboard.meets_limit = lambda candidate: True  # Only a run can time the models.
    if not state.journal.models:
        opener.choose_models()
    rows = []
    remarks: list[str] = []
    for entry in state.journal.entries:
        leaderboard.results[entry.candidate] = _imagine(state, entry.candidate)
        rows.append(("done", describe(entry.candidate), duration(60 * entry.minutes)))
    budget.assume_run([], _FIXED_SECONDS)
    say(report.opening(state))
    if contenders := state.journal.contenders:
        state.journal.models.append(contenders[0])
    step = strategy.first_step()
    least = budget.spent + state.estimate_step(step) if step else 0
    while not state.is_finished and (step := step or strategy.next_step(budget.left)):
        if search := Search(state).plan(step, budget.left):
            budget.assume_run([], search.seconds)
            state.journal.searched = {}
            rows.append(("to run", str(search), duration(budget.spent)))
        elif opener.obtain(step):
            if list_streamed(step) and not remarks:
                remarks.append(_describe_streaming(state, step))
            budget.assume_run(builder.stages(step), state.estimate_step(step))
            for candidate in step:
                leaderboard.results[candidate] = _imagine(state, candidate)
                rows.append(("to try", describe(candidate), duration(budget.spent)))
        step = []
    print_table(["state", "candidate", "done by about"], rows, text_columns=2)
    if state.settings.limit:
        remarks.append(
            f"If the best of these misses the limit of {state.settings.limit}, it gets about "
            f"{state.teacher_share:.0%} of the time, and then teaches smaller networks."
        )
    for remark in remarks:
        say(remark)
    say(
        f"This assumes {state.hardware.rate / 1e9:,.0f} billion multiply-adds a second on each of "
        f"{state.hardware}. A run measures its own speed and follows its results, so its steps "
        "may differ."
    )
    if least > budget.total:
        say(f"The baseline alone takes about {duration(least)}, which is over the budget.")


def _describe_streaming(state: FitState, step: Step) -> str:
    """Say what the step's fine-tunings use of the images and the hardware."""
    tunings = list_streamed(step)
    stages = [state.builder.training(step[0][0].model, tuning) for tuning in tunings]
    first, units = tunings[0], state.budget.count_units(*stages)
    seconds = state.budget.estimate_training(stages[0], max(1, units // len(stages)))
    epochs = first.epochs * min(1, (first.seconds or seconds) / seconds)
    speed = first.images * first.epochs / seconds
    total = state.data.source_images
    seen = int(first.images * min(1, epochs))
    images = f"all {total:,}" if seen == total else f"{seen:,} of the {total:,}"
    networks = f"{len(stages)} networks side by side" if len(stages) > 1 else "one network"
    return (
        f"Fine-tuning streams {images} training images through {networks}, on {units} of "
        f"{state.hardware}: about {epochs:.1f} epochs, at {speed:,.0f} images a second."
    )


def _imagine(state: FitState, candidate: Candidate) -> Results:
    earlier = state.leaderboard.results
    helps = is_frozen(candidate) or not any(map(is_fine_tuned, earlier))
    loss = 0.95 ** len(earlier) if helps else 2
    result = CVResult(0, ["an image"], [loss], {}, {}, 0, 0, True, False, 0, 0)
    return {target: [result] for target in state.data.targets}
