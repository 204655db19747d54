"""Where a fit stands: its data, its budget, its journal and its leaderboard. It runs nothing."""

from collections.abc import Iterable, Sequence

from univ_ray.data.catalogue import Catalogue
from univ_ray.errors import InputError
from univ_ray.evaluation.latency import Cost
from univ_ray.jobs.comparison import Method
from univ_ray.jobs.models import model_names
from univ_ray.keys import key_values
from univ_ray.models.features import Features
from univ_ray.models.spec import split_size
from univ_ray.portfolio import ladder
from univ_ray.portfolio.budget import Budget
from univ_ray.portfolio.builder import Builder
from univ_ray.portfolio.candidates import (
    Candidate,
    Member,
    Step,
    find_teacher,
    is_fine_tuned,
    is_plain,
    is_student,
    list_models,
    list_streamed,
)
from univ_ray.portfolio.data import LARGE_IMAGES, FitData
from univ_ray.portfolio.hardware import Hardware
from univ_ray.portfolio.journal import UNFINISHED, Journal
from univ_ray.portfolio.leaderboard import Leaderboard
from univ_ray.portfolio.settings import FitSettings
from univ_ray.runtime import clock
from univ_ray.runtime.session import on_a_cluster
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location, digest
from univ_ray.training.fine_tuning import default_batch_size
from univ_ray.training.stage import Train

WINNERS = ("single", "fitted")
TEACHER, UNTAUGHT = "teacher", "labels-alone"  # what a student is shown beside
# With the data and the seeds, these settings decide which journal a run continues.
_JOURNAL_SETTINGS = {"models", "finetune", "top", "hierarchy", "trunk_gb", "precision"}
_JOURNAL_SETTINGS |= {"split_seed", "score_on", "max_ms", "max_mb", "students", "image_size"}
_MIN_IMAGES_TO_STREAM = 1000  # on CPUs
_MAX_IMAGES_WITH_LAYERS = 100_000  # Every layer of a ViT-B takes 7 GB for so many.
_MIN_IMAGES_TO_RACE = 500  # of each target. Of fewer, a sample would be much of the work.
_MIN_TEACHER_SHARE, _MAX_TEACHER_SHARE = 0.4, 0.6
_FIXED_SECONDS = 20  # of any fit, for imports, loading a model and the report
_NEW_MODEL_SECONDS = 20  # to load and time one, and to cross-validate it alone and with the others


class FitState:
    def __init__(self, settings: FitSettings, catalogue: Catalogue) -> None:
        started = clock.now()
        self.settings = settings
        self.data = data = FitData(settings, catalogue)
        # The scan of a large set may take longer than all the rest, and is outside the budget.
        self.budget = Budget(settings.minutes, clock.now() if data.is_large else started)
        self.names = model_names(settings.models, settings)
        self.result_names = [*((TEACHER, UNTAUGHT) if settings.limit else ()), *WINNERS]
        if taken := set(self.result_names).intersection(self.names.values()):
            raise InputError(
                f"fit calls its own result {taken.pop()!r}. Rename that model's folder."
            )
        self.unavailable: set[str] = set()  # default models that could not be downloaded

        fingerprints = [
            [(name, samples.fingerprint) for name, samples in sets.items()]
            for sets in (data.sources, data.targets)
        ]
        if data.unlabelled:
            fingerprints.append([("unlabelled", data.unlabelled.fingerprint)])
        self.key = digest(
            [fingerprints, key_values(settings, _JOURNAL_SETTINGS), settings.every_seed]
        )
        self.journal_file = Location.of(settings.out) / "journal" / f"{self.key}.json"
        stores_layers = data.target_images <= _MAX_IMAGES_WITH_LAYERS
        self.journal = journal = (
            Journal.read(self.journal_file)
            or self._inherit_journal()
            or Journal([], stores_layers=stores_layers, finished_with=UNFINISHED)
        )
        if journal.finished_with is None:  # It does not tell its budget, which may be this one.
            journal.finished_with = UNFINISHED if journal.begun else self.allowance
        self.builder = Builder(settings, data, None, journal.tries_int8, journal.stores_layers)
        self.leaderboard = Leaderboard(self.builder.count_multiply_adds)
        if settings.limit:
            self.leaderboard.meets_limit = lambda c: settings.allows(self.builder.cost(c))
        if journal.models or settings.models:
            self.start_with(journal.models or settings.models)

    @property
    def allowance(self) -> tuple[float, int]:
        return self.settings.minutes, self.settings.trials

    @property
    def is_finished(self) -> bool:
        """Whether an earlier run of this command found nothing more to do."""
        return bool(self.journal.entries) and self.journal.finished_with == self.allowance

    @property
    def hardware(self) -> Hardware:
        return self.budget.hardware

    def use_hardware(self, hardware: Hardware) -> None:
        if hardware != self.journal.hardware:
            self.journal.timings = {}
        is_new = not self.journal.hardware and not self.journal.entries
        self.journal.hardware = self.budget.hardware = hardware
        self.budget.timings = self.journal.timings
        self.builder.is_on_local_cpus = not (hardware.gpu or on_a_cluster())
        self.builder.forget_candidates()
        if is_new:
            may_choose = self.settings.precision == "auto"
            self.journal.tries_int8 = may_choose and hardware.gains_from_int8
            self.builder.tries_int8 = self.journal.tries_int8
            if not self.prefers_cache:
                self.journal.caches_activations, self.builder.shares_extraction = False, None

    @property
    def may_cache(self) -> bool:
        """Whether a fine-tuning may take the shortcut of cached activations."""
        is_large = self.data.source_images > LARGE_IMAGES
        return not (self.hardware.gpu or is_large or self.settings.finetune.depth)

    @property
    def prefers_cache(self) -> bool:
        """Whether it takes that shortcut however much time it has."""
        is_tiny = self.data.source_images < _MIN_IMAGES_TO_STREAM
        return self.may_cache and (is_tiny or self.data.has_sources)

    @property
    def needs_student(self) -> bool:
        return not self.leaderboard.meets_limit(self.leaderboard.best)

    @property
    def teacher_share(self) -> float:
        """The share of the budget for the best model: less, the more it must then answer on."""
        if not self.settings.limit:
            return 1
        labelled = self.data.target_images
        share = labelled / (labelled + self.data.unlabelled_images)
        return min(max(share, _MIN_TEACHER_SHARE), _MAX_TEACHER_SHARE)

    def choose_batch_size(self, images: int) -> int:
        """Return the batch of a fine-tuning from pixels, for all of its workers together."""
        hardware, settings = self.hardware, self.settings
        workers = hardware.units if hardware.gpu else settings.resources.workers or 1
        return settings.finetune.batch_size or default_batch_size(images, workers)

    def describe_timing(self, cost: Cost) -> str:
        image = self.data.workload
        return f"one image of {image.width} x {image.height} pixels, on one thread of {cost.cpu}"

    def can_resume(self, step: Step, seconds: float) -> bool:
        """Whether a begun step fits the time. One that streams shortens its schedule to fit."""
        if list_streamed(step):
            return seconds > self.budget.estimate_without_training(self.builder.stages(step))
        return bool(step) and self.estimate_step(step) <= seconds

    def count_tuned_on(self) -> dict[str, int]:
        """Count each target's images that the longest fine-tuning saw, whether it won or not."""
        counts = dict.fromkeys(self.data.targets, 0)
        for member in (member for candidate in self.leaderboard.results for member in candidate):
            for top in (top for top in member.tops if top.images):
                share = min(1, self.builder.training(member.model, top).epochs_run)
                for name, target in self.data.targets.items():
                    if top.teacher:
                        seen = int(share * (target.splits() == "train").sum())
                    else:
                        seen = self.data.count_tuned_on(name, int(share * top.images))
                    counts[name] = max(counts[name], seen)
        return counts

    def start_with(self, models: Sequence[str]) -> None:
        self.journal.models = list(models)
        self.builder.shares_extraction = models[0] if self.journal.caches_activations else None
        if self.settings.models or self.data.has_sources:
            self.leaderboard.fixed_baseline = models[0]

    @property
    def rungs(self) -> list[ladder.Rung]:
        """The default models that may be tried. With given models, there are none."""
        if self.settings.models:
            return []
        return ladder.list_rungs(self.hardware.has_large_gpu, self.unavailable)

    def choose_opening(self) -> ladder.Opening:
        """Choose the first default models. Neither the clock nor the machine's load has a say."""
        images = self.data.target_images
        seconds = self.teacher_share * self.budget.total - _FIXED_SECONDS
        choose = ladder.choose_opening
        if self.data.has_sources:  # Of a large one, only a sample is sure to be used.
            images += min(self.data.source_images, 4 * images)
            seconds, choose = seconds + _FIXED_SECONDS, ladder.choose_for_fine_tuning
        elif self.hardware.gpu and images > LARGE_IMAGES:  # With so many labels, fine-tuning pays.
            choose = ladder.choose_for_fine_tuning
        estimate = self.budget.estimate_extraction
        opening = choose(self.rungs, lambda rung: estimate(rung.multiply_adds, images), seconds)
        if self.settings.limit and not opening.contenders:  # A student is the first classifier.
            return ladder.Opening(opening.models[-1:])
        if opening.contenders and images < _MIN_IMAGES_TO_RACE * len(self.data.targets):
            return ladder.Opening(opening.contenders[:1])
        return opening

    def find_earlier_models(self) -> tuple[list[str], bool]:
        """List the default models that this folder has used for other data or settings.

        Also return whether the first one's features were stored with its activations.
        """
        journals = sorted(self._read_journals(), key=lambda journal: -len(journal.entries))
        tried = (e.candidate for journal in journals for e in journal.entries)
        defaults = {rung.name for rung in self.rungs}
        models = [model for model in list_models(filter(is_plain, tried)) if model in defaults]
        return models, any(j.caches_activations and j.models[:1] == models[:1] for j in journals)

    def forget_lost_work(self) -> None:
        """Cut the journal where a training or an extraction from pixels is no longer stored."""
        self.journal.truncate(_count_stored(self.journal, self.builder))
        self.budget.spent_elsewhere = self.journal.seconds

    def save_journal(self) -> None:
        self.journal.seconds = self.budget.spent
        self.journal.write(self.journal_file)

    def name_of(self, plain: Candidate) -> str:
        return self.names.get(plain[0].model, plain[0].model)

    @property
    def reported(self) -> dict[str, Candidate]:
        """The candidates to report, by name: each model as it is, and the winners so far."""
        leaderboard = self.leaderboard
        reported = {self.name_of(c): c for c in leaderboard.plain}
        if self.needs_student:
            fitted = leaderboard.fitted
            reported[TEACHER] = find_teacher(fitted) or leaderboard.best
            if find_teacher(fitted):
                reported[UNTAUGHT] = next(
                    c
                    for c in leaderboard.results
                    if is_student(c) and c[0].model == fitted[0].model
                )
        return reported | leaderboard.winners

    def methods(self) -> list[Method]:
        """Describe the reported candidates. Those within a limit were chosen among themselves."""
        reported, meets_limit = self.reported, self.leaderboard.meets_limit
        methods = []
        for name, candidate in reported.items():
            is_small = self.needs_student and meets_limit(candidate)
            rivals = [
                c
                for c in self.leaderboard.results
                if (meets_limit(c) if is_small else not is_student(c))
            ]
            methods.append(self.builder.method(name, candidate, rivals, list(reported.values())))
        return methods

    def estimate_step(self, step: Step) -> float:
        """Estimate the seconds to make and cross-validate a step's candidates."""
        known = {*self.journal.models, *list_models(self.leaderboard.results)}
        if new := [model for model in list_models(step) if model not in known]:
            work = sum(map(self._guess_multiply_adds, new))
            seconds = self.budget.estimate_extraction(work, self.data.target_images)
            return seconds + _NEW_MODEL_SECONDS + self.estimate_scoring()
        return self.budget.estimate(self.builder.stages(step))

    def estimate_scoring(self) -> float:
        """Estimate the seconds to score the winners, once a further candidate is among them."""
        best = self.leaderboard.best
        layered = tuple(
            Member(model, layers=self.builder.stores_layers) for model in list_models([best])
        )
        candidates = [*dict.fromkeys(self.reported.values()), layered]
        methods = (self.builder.method("", c, weighted=False) for c in candidates)
        return self.budget.estimate_evaluations(
            [stage for method in methods for row in method.scorers for stage in row.values()]
        )

    def _guess_multiply_adds(self, model: str) -> float:
        """Guess the work of a default model, or of a tried one at another size, unloaded."""
        if rung := next((rung for rung in self.rungs if rung.name == model), None):
            return rung.multiply_adds
        name, size = split_size(model)
        known = [*self.journal.models, *list_models(self.leaderboard.results)]
        other = self.builder.pretrained(next(m for m in known if split_size(m)[0] == name))
        return other.size.multiply_adds * ((size or other.view.size) / other.view.size) ** 2

    def _read_journals(self) -> Iterable[Journal]:
        folder = self.journal_file.parent
        files = folder.children() if folder.is_dir() else []
        return filter(None, (Journal.read(file) for file in files if file.name.endswith(".json")))

    def _inherit_journal(self) -> Journal | None:
        """In a converted store, find the journal whose fine-tunings are those of this job.

        The data's fingerprints, and so the journal's name, may have changed with the conversion.
        """
        settings, top = self.settings, self.settings.top
        if not any(target.earlier for target in self.data.targets.values()):
            return None
        matching = []
        for journal in self._read_journals():
            if not journal.models or (settings.models and settings.models != journal.models):
                continue
            shared = journal.models[0] if journal.caches_activations else None
            builder = Builder(settings, self.data, shared, journal.tries_int8)
            journal.truncate(_count_stored(journal, builder))
            tuned = (e.candidate[0] for e in journal.entries if is_fine_tuned(e.candidate))
            if first := next(tuned, None):
                tuning = first.tops[0]
                same_rates = (tuning.learning_rate, first.mix) == (top.learning_rate, top.mix)
                if same_rates and top.epochs in (None, tuning.epochs):
                    matching.append(journal)
        return max(matching, key=lambda journal: len(journal.entries), default=None)


def stages_of(methods: Sequence[Method]) -> list[Stage]:
    return [stage for method in methods for stage in method.stages()]


def _count_stored(journal: Journal, builder: Builder) -> int:
    """Count the leading entries whose trainings and extractions from pixels are all stored."""
    for count, entry in enumerate(journal.entries):
        stages = in_dependency_order(builder.stages([entry.candidate]))
        if any(_is_costly(stage) and not stage.done for stage in stages):
            return count
    return len(journal.entries)


def _is_costly(stage: Stage) -> bool:
    return isinstance(stage, Train) or (isinstance(stage, Features) and not stage.start_from)
