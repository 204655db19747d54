"""Getting a fit its models: choosing the first ones, downloading them, and racing them."""

import contextlib
from statistics import fmean

from univ_ray.errors import InputError
from univ_ray.jobs.execution import Executor
from univ_ray.models.checkpoints import explain_failure
from univ_ray.models.libraries import find_checkpoint
from univ_ray.models.names import is_saved_model
from univ_ray.models.spec import split_size
from univ_ray.portfolio.candidates import Member, Step, list_models
from univ_ray.portfolio.ladder import find_rung
from univ_ray.portfolio.leaderboard import Lead
from univ_ray.portfolio.state import FitState
from univ_ray.terminal import say

_KEPT_SHARE = 0.6  # of the budget, that bringing an earlier model up to date may take
_RACE_SHARE = 0.12  # of the images. The winner's features of them are used again.
_MIN_RACE_IMAGES, _MAX_RACE_IMAGES = 100, 1000  # of each target


class Opener:
    """Without an executor, as in a dry run, it downloads no weights and runs nothing."""

    def __init__(self, state: FitState, executor: Executor | None) -> None:
        self.state = state
        self.executor = executor
        self.note = executor.note if executor else say
        self._downloaded: set[str] = set()
        self._imported: set[str] = set()

    def choose_models(self) -> None:
        """Start with the default models that the folder already has, or else choose by the time."""
        state, journal = self.state, self.state.journal
        earlier, journal.caches_activations = state.find_earlier_models()
        first: Step = [(Member(model),) for model in earlier[:1]]
        if first and self.obtain(first):
            state.start_with(earlier)
            if state.estimate_step(first) <= _KEPT_SHARE * state.budget.total:
                return
        journal.caches_activations = state.data.has_sources and state.prefers_cache
        state.builder.forget_candidates()
        while state.rungs:
            opening = state.choose_opening()
            if all(map(self._download, [*opening.models, *opening.contenders])):
                state.start_with(opening.models)
                journal.contenders = opening.contenders
                return
        raise InputError(
            "None of the default models could be downloaded. Check the network, or give a model "
            "that is on this machine with --model."
        )

    def obtain(self, step: Step) -> bool:
        """Download and import a step's models. Return False if a default one is out of reach."""
        models = list_models(step)
        if not all(map(self._download, models)):
            return False
        for model in models:
            if self.executor and model not in self._imported:
                self._imported.add(model)
                # timm and torchvision download their listed models as they load them.
                is_listed = not (is_saved_model(model) or find_checkpoint(split_size(model)[0]))
                with self.state.budget.pause() if is_listed else contextlib.nullcontext():
                    stage = self.state.builder.pretrained(model)
                    self.executor.run([stage])
                    if model == self.state.builder.shares_extraction:
                        self.executor.run([stage, self.state.builder.split_point_search(model)])
        return True

    def race(self, deadline: float) -> None:
        """Cross-validate the contenders on a sample, and put the better one next in line."""
        state, journal = self.state, self.state.journal
        assert self.executor
        contenders = [model for model in journal.contenders if self.obtain([(Member(model),)])]
        if len(contenders) == 2:
            images = int(_RACE_SHARE * state.data.target_images / len(state.data.targets))
            samples = state.data.sample_targets(
                min(max(images, _MIN_RACE_IMAGES), _MAX_RACE_IMAGES)
            )
            results = []
            for model in contenders:
                stages = state.builder.race(model, samples)
                state.budget.run(self.executor, list(stages.values()), deadline)
                results.append({name: [stage.result] for name, stage in stages.items()})
            scores = (fmean(seeds[0].score for seeds in row.values()) for row in results)
            outcome = ", ".join(map("{} {:.1f}%".format, contenders, scores))
            if Lead.measure(*reversed(results)).gain > 0:
                contenders.reverse()
            self.note(f"a race on a sample: {outcome}; {contenders[0]} has the lower loss")
        journal.models += contenders[:1]
        journal.contenders = []
        state.save_journal()

    def _download(self, model: str) -> bool:
        """Fetch a model's files, outside the budget. Pass over a default one that is not there."""
        state, name = self.state, split_size(model)[0]
        if name in state.unavailable or name in self._downloaded or is_saved_model(model):
            return name not in state.unavailable
        try:
            with state.budget.pause(), explain_failure(name):
                checkpoint = find_checkpoint(name)
                if checkpoint and checkpoint.snapshot and not checkpoint.is_adapter:
                    checkpoint.weight_files()
                    if self.executor:
                        checkpoint.fetch_settings(tokenizer=True)
                        checkpoint.fetch_weights()
        except InputError as error:
            if state.settings.models or not find_rung(model):
                raise
            self.note(f"{name} cannot be downloaded, and is passed over. {error}")
            state.unavailable.add(name)
            return False
        self._downloaded.add(name)
        return True
