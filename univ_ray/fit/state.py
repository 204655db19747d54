"""Where a fit stands: its data, its journal and its best candidates. It runs nothing."""

from collections.abc import Sequence

from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.fit.builder import Builder
from univ_ray.fit.candidates import Candidate, Member
from univ_ray.fit.data import FitData
from univ_ray.fit.estimates import Estimator
from univ_ray.fit.hardware import Hardware
from univ_ray.fit.journal import Journal
from univ_ray.fit.settings import FitSettings
from univ_ray.fit.standing import Choices, Rating, Standing
from univ_ray.fit.strategy import Step, Strategy
from univ_ray.jobs.comparison import Method, stage_store
from univ_ray.jobs.models import model_names
from univ_ray.jobs.run import output_folder
from univ_ray.keys import keyed
from univ_ray.runtime.stages import Stage, with_needs
from univ_ray.storage import digest

OWN_METHODS = ("single", "fitted")
_IDENTITY = {"models", "top", "trunk_gb", "precision", "split_seed", "score_on"}


class FitState:
    def __init__(self, settings: FitSettings) -> None:
        out = output_folder(settings)
        self.settings = settings
        self.catalogue = Catalogue(stage_store(settings), settings)
        self.data = data = FitData(settings, self.catalogue)
        self.hardware = Hardware.measure(settings.resources, settings.precision)

        sets = [
            [(n, s.fingerprint) for n, s in own.items()] for own in (data.sources, data.targets)
        ]
        self.identity = digest([sets, keyed(settings, _IDENTITY), settings.every_seed])
        self.file = out / "journal" / f"{self.identity}.json"
        self.journal = Journal.read(self.file) or Journal(settings.models or [self._default()])
        models = self.journal.models
        self.names = model_names(models, settings)
        if taken := set(OWN_METHODS).intersection(self.names.values()):
            raise InputError(
                f"fit calls its own result {taken.pop()!r}. Rename that model's folder."
            )

        self.builder = Builder(settings, data, models[0])
        self.downloads = [self.builder.download(model) for model in models]
        self.reference: Candidate = (Member(models[0]),)
        self.standing = Standing(self.reference, self.reference)
        self.estimator = Estimator(self.hardware, self.journal.timings)
        self.assumed: set[str] = set()  # the stages that a dry run counts as done
        self.strategy = Strategy(self.builder, models, self.standing, self.step_seconds)

    def recall(self) -> None:
        """Rate the journal's candidates again, as far as their stages are still there."""
        for entry in self.journal.entries:
            if not all(stage.done for stage in with_needs(self.builder.stages([entry.candidate]))):
                break
            self.standing.add(entry.candidate, self.rate(entry.candidate))
        self.journal.keep_first(len(self.standing.ratings))

    def rate(self, candidate: Candidate) -> Rating:
        return rating_of(self.builder, candidate)

    def methods(self, single: Candidate, fitted: Candidate, weighed: bool = True) -> list[Method]:
        rows = {name: (Member(model),) for model, name in self.names.items()}
        every = {**rows, "single": single, "fitted": fitted}
        return [self.builder.method(name, one, weighed) for name, one in every.items()]

    def step_seconds(self, step: Step) -> float:
        """Estimate the time to make a step's candidates and, if one wins, to score it."""
        best = self.builder.method("", step[0], weighed=False)
        stages = [*self.builder.stages(step), *scoring_of([best])]
        return self.estimator.seconds(stages, self.assumed)

    def _default(self) -> str:
        images = self.data.target_images
        if self.data.has_sources:  # Of a larger one, only a sample is sure to be used.
            images += min(self.data.source_images, 4 * images)
        return self.hardware.default_model(images, 60 * self.settings.minutes)


def rating_of(builder: Builder, candidate: Candidate) -> Rating:
    def results(one: Candidate) -> Choices:
        return {name: [c.result for c in row] for name, row in builder.choices(one).items()}

    return Rating.of(results(candidate), results((Member(builder.reference),)))


def scoring_of(methods: Sequence[Method]) -> list[Stage]:
    return [stage for method in methods for stage in method.stages()]
