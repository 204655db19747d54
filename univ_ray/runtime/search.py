"""Ray Tune, with Optuna's suggestions and ASHA's early stopping, over trials that run stages."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from univ_ray.errors import InputError, OutOfTime, StageError
from univ_ray.runtime import idle
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.session import configure_data
from univ_ray.runtime.stages import Stage, in_dependency_order

Runner = Callable[[Sequence[Stage]], None]
# Given a trial's settings and a way to run stages, it yields its gain so far after each round.
Objective = Callable[[dict[str, Any], Runner], Iterator[float]]

_RANDOM_TRIALS = 6  # before Optuna's model takes over
_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends a search as it ends any job.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # Even when silent, the new one points users to Tune's own folder.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Paths in the settings may be relative.
}


@dataclass(frozen=True)
class Range:
    """The values that a search may give a setting."""

    ends: tuple[Any, ...]  # the lowest and the highest value, or every choice
    scale: str  # "linear", "log" or "choice"

    def distribution(self) -> Any:
        from optuna import distributions

        if self.scale == "choice":
            return distributions.CategoricalDistribution(self.ends)
        is_integer = isinstance(self.ends[0], int)
        kind = distributions.IntDistribution if is_integer else distributions.FloatDistribution
        return kind(self.ends[0], self.ends[1], log=self.scale == "log")


@dataclass
class Trial:
    """The settings that a trial had, and its gain after each round or its error."""

    values: dict[str, Any]
    gains: list[float] = field(default_factory=list)
    error: str = ""


@dataclass(frozen=True)
class _Search:
    """The trials that remain to be run, and what their sampler starts from."""

    objective: Objective
    distributions: dict[str, Any]  # Optuna's, by setting
    sampler: Any
    scored: Sequence[Trial]  # the earlier trials that did not fail
    count: int
    ended: Callable[[Trial], None]
    first: dict[str, Any] | None


@dataclass
class _Listener:
    """Holds the caller's function and pickles as nothing, since Tune pickles its callbacks."""

    ended: Callable[[Trial], None]

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


def search(
    objective: Objective,
    space: Mapping[str, Range],
    rounds: int,
    earlier: Sequence[Trial],
    plan: Plan,
    ended: Callable[[Trial], None],
    *,
    trials: int,
    stop_early: bool,
    seed: int,
    first: dict[str, Any] | None = None,
) -> None:
    """Run trials, each in a slot, until there are `trials` with the `earlier` ones.

    The first one gets the values `first`, if they are given. `ended` is called in this thread after
    each. An in-process plan runs the trials one after another, without Ray or early stopping.
    """
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(earlier))
    distributions = {name: values.distribution() for name, values in space.items()}
    scored = [trial for trial in earlier if trial.gains]
    count = trials - len(earlier)
    remaining = _Search(objective, distributions, sampler, scored, count, ended, first)
    if plan.in_process:
        _search_in_process(remaining, plan)
    else:
        _search_on_ray(remaining, plan, asha_rounds=rounds if stop_early else None)


def _search_in_process(search: _Search, plan: Plan) -> None:
    import optuna

    study = optuna.create_study(sampler=search.sampler, direction="maximize")
    for trial in search.scored:
        study.add_trial(
            optuna.create_trial(
                params=trial.values, distributions=search.distributions, value=trial.gains[-1]
            )
        )
    if search.first:
        study.enqueue_trial(search.first)
    for _ in range(search.count):
        suggestion = study.ask(search.distributions)
        trial = Trial(dict(suggestion.params))
        try:
            trial.gains = list(search.objective(trial.values, partial(_run_trial_stages, plan)))
        except OutOfTime:
            raise
        except (InputError, StageError) as error:
            trial.error = str(error)
            study.tell(suggestion, state=optuna.trial.TrialState.FAIL)
        else:
            study.tell(suggestion, trial.gains[-1])
        search.ended(trial)


def _search_on_ray(search: _Search, plan: Plan, asha_rounds: int | None) -> None:
    """Run a `Tuner`, and discard its state: restoring that would unpickle the user's files."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    from ray import tune, util
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    first = [search.first] if search.first else None
    searcher = OptunaSearch(search.distributions, "gain", "max", first, sampler=search.sampler)
    for trial in search.scored:
        searcher.add_evaluated_point(trial.values, trial.gains[-1])
    listener = _Listener(search.ended)

    class Recorder(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            listener.ended(Trial(dict(trial.config), trial.last_result["gains"]))

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            cause = getattr(trial.get_error(), "cause", None) or trial.get_error()
            listener.ended(
                Trial(dict(trial.config), error=str(cause or "").strip()[-500:] or "it was lost")
            )

    idle.release()
    run = tune.with_parameters(
        _trial, objective=search.objective, plan=replace(plan, slots=1, spare=0)
    )
    # A trial only waits for its stages. If it reserved a CPU, they might never get one. It stays
    # on the driver's node, which has Tune's folder and is not preempted.
    resources = tune.PlacementGroupFactory([{f"node:{util.get_node_ip_address()}": 0.001}])
    asha = None
    if asha_rounds:
        asha = ASHAScheduler(metric="gain", mode="max", max_t=asha_rounds, reduction_factor=2)
    with tempfile.TemporaryDirectory() as scratch:
        tune.Tuner(
            tune.with_resources(run, resources),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=asha,
                num_samples=search.count,
                max_concurrent_trials=plan.slots,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig("search", scratch, verbose=0, callbacks=[Recorder()]),
        ).fit()


def _trial(values: dict[str, Any], objective: Objective, plan: Plan) -> None:
    from ray import tune

    configure_data()
    gains = []
    for gain in objective(values, partial(_run_trial_stages, plan)):
        gains.append(gain)
        tune.report({"gain": gain, "gains": list(gains)})


def _run_trial_stages(plan: Plan, stages: Sequence[Stage]) -> None:
    try:
        for _ in run_stages(in_dependency_order(stages), plan):
            pass
    finally:
        idle.release()  # Another trial may need their GPUs.
