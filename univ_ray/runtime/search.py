"""Ray Tune, with Optuna's suggestions and ASHA's early stopping, over trials that run stages."""

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from univ_ray.runtime import idle
from univ_ray.runtime.groups import close_groups
from univ_ray.runtime.leases import Leases
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.scheduler import run_stages
from univ_ray.runtime.session import configure_data
from univ_ray.runtime.stages import Stage, with_needs

Runner = Callable[[Sequence[Stage]], None]
# Given a trial's settings and a way to run stages, it yields its gain so far after each round.
Objective = Callable[[dict[str, Any], Runner], Iterator[float]]

_RANDOM_TRIALS = 6  # before Optuna's model takes over
_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends the job, as in any other.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "1e9",
    "RAY_AIR_NEW_OUTPUT": "0",  # Even when silent, the new one points users to Tune's own folder.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Paths in the settings may be relative.
}


@dataclass(frozen=True)
class Range:
    ends: tuple[Any, ...]  # the lowest and the highest value, or every choice
    scale: str  # "linear", "log" or "choice"

    def distribution(self) -> Any:
        from optuna import distributions

        if self.scale == "choice":
            return distributions.CategoricalDistribution(self.ends)
        whole = isinstance(self.ends[0], int)
        kind = distributions.IntDistribution if whole else distributions.FloatDistribution
        return kind(self.ends[0], self.ends[1], log=self.scale == "log")


@dataclass
class Trial:
    values: dict[str, Any]
    gains: list[float] = field(default_factory=list)
    error: str = ""


@dataclass
class _Listener:
    """Keeps the caller's function out of the copy that Tune pickles of its callbacks."""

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
) -> None:
    """Run the trials that `earlier` leaves, a lane each. `ended` is called in this thread.

    Tune's own state is thrown away: restoring it would unpickle files from the output folder.
    """
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    import optuna
    from ray import tune, util
    from ray.tune.schedulers import ASHAScheduler
    from ray.tune.search.optuna import OptunaSearch

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed + len(earlier))
    distributions = {name: values.distribution() for name, values in space.items()}
    searcher = OptunaSearch(distributions, "gain", "max", sampler=sampler)
    for trial in earlier:
        if trial.gains:
            searcher.add_evaluated_point(trial.values, trial.gains[-1])

    listener = _Listener(ended)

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
        _trial, objective=objective, plan=replace(plan, lanes=1, spare=0), leases=Leases()
    )
    # A trial only waits for its stages. If it booked a CPU, they might never get one. It stays
    # on the driver's node, which has Tune's folder and is not preempted.
    booking = tune.PlacementGroupFactory([{f"node:{util.get_node_ip_address()}": 0.001}])
    asha = ASHAScheduler(metric="gain", mode="max", max_t=rounds, reduction_factor=2)
    with tempfile.TemporaryDirectory() as scratch:
        tune.Tuner(
            tune.with_resources(run, booking),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=asha if stop_early else None,
                num_samples=trials - len(earlier),
                max_concurrent_trials=plan.lanes,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig("search", scratch, verbose=0, callbacks=[Recorder()]),
        ).fit()


def _trial(values: dict[str, Any], objective: Objective, plan: Plan, leases: Leases) -> None:
    from ray import tune

    configure_data()
    leases = leases.for_another()
    gains = []

    def run(stages: Sequence[Stage]) -> None:
        try:
            for _ in run_stages(with_needs(stages), plan, leases):
                pass
        finally:
            leases.hold([], 0)
            close_groups()  # Tune may kill this process at its next report, and leave them booked.

    for gain in objective(values, run):
        gains.append(gain)
        tune.report({"gain": gain, "gains": list(gains)})
