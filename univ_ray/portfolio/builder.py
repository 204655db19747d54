"""From a candidate to the stages that make it, cross-validate it and score it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from univ_ray.data import leaks
from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.data.unlabelled import draw_sample
from univ_ray.errors import InputError
from univ_ray.evaluation.head import MOST_ROWS
from univ_ray.evaluation.head_stages import (
    CrossValidation,
    TeacherAnswers,
    evaluate_candidate,
    weigh_parts,
)
from univ_ray.evaluation.latency import Cost, Timing
from univ_ray.evaluation.vectors import Vectors
from univ_ray.jobs.comparison import Method, Model, stage_store
from univ_ray.jobs.models import import_model
from univ_ray.models.derived import Interpolated, MultiLayer, SplitPointSearch
from univ_ray.models.features import Features
from univ_ray.models.quantization import Quantization
from univ_ray.models.spec import EVERY_LAYER, default_view
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.portfolio.candidates import Candidate, FineTuning, Member, describe, list_streamed
from univ_ray.portfolio.data import FitData, can_cluster
from univ_ray.portfolio.leaderboard import Results
from univ_ray.portfolio.settings import FitSettings
from univ_ray.runtime.plan import POOL_COST
from univ_ray.runtime.stages import Stage
from univ_ray.storage import digest
from univ_ray.training.clustering import ClusteredProblem
from univ_ray.training.data import TrainingSet
from univ_ray.training.fine_tuning import fine_tune
from univ_ray.training.imitation import TeacherComponents
from univ_ray.training.problems import GivenProblem, ProblemStage
from univ_ray.training.stage import Train, count_probe_rows

_BRIEF_SECONDS = 600
_MIN_WORK_FOR_INT8 = 2e13  # multiply-adds. For fewer, its export and its check cost too much.

CrossValidations = dict[str, list[CrossValidation]]  # by target, one for each seed
Images = str | int  # a target's name, or the size of a sample of the unlabelled images


@dataclass
class Builder:
    """Describes the candidates' stages, and runs none."""

    settings: FitSettings
    data: FitData
    # The model whose frozen features come with its cached activations. To fine-tune another,
    # it runs over the images a second time.
    shares_extraction: str | None = None
    tries_int8: bool = False
    stores_layers: bool = True  # whether frozen models' inner layers come with their features
    is_on_local_cpus: bool = False  # There, Ray Train adds nothing to a training of a few minutes.
    runs_trials: bool = False
    _imports: dict[str, Import] = field(default_factory=dict)
    _ingests: dict[object, Ingest] = field(default_factory=dict)
    _extractions: dict[str, Features] = field(default_factory=dict)
    _trainings: dict[tuple[str, FineTuning, int], Train] = field(default_factory=dict)
    _cross_validations: dict[Candidate, CrossValidations] = field(default_factory=dict)

    def for_trials(self, data: FitData) -> "Builder":
        """Return a builder of short trainings on other data."""
        return Builder(
            self.settings, data, stores_layers=False, runs_trials=True, _imports=self._imports
        )

    def pretrained(self, model: str) -> Import:
        if model not in self._imports:
            images = next(iter(self.data.targets.values()))
            first, *others = import_model(model, self.settings, images).networks
            assert isinstance(first, Import)
            spec = first.spec
            if others or spec.members or spec.readout or spec.backbone == "descriptor":
                raise InputError(
                    f"{model}: fit starts from plain networks, not from a fusion, multi-layer "
                    "features or a descriptor. Give each network its own --model, or use "
                    "`univ-ray transfer`."
                )
            self._imports[model] = first
        return self._imports[model]

    def count_multiply_adds(self, candidate: Candidate) -> int:
        """Count a candidate's work for one image."""
        return sum(self.pretrained(m.model).size.multiply_adds * (1 + m.mirror) for m in candidate)

    def count_labels(self, target: str) -> int:
        """Count the images from which a target's classifier learns."""
        samples = self.data.targets[target]
        is_whole = leaks.is_cross_validated(samples.table)
        return len(samples) if is_whole else int(np.sum(samples.splits() != "test"))

    def timing(self, member: Member) -> Timing:
        """Describe the timing of a member's network, with all the layers that it may use."""
        network: NetworkStage = self.pretrained(member.model)
        if self.stores_layers:
            network = MultiLayer(network, EVERY_LAYER)
        return Timing(network, self.data.workload, self._quantization(member, network))

    def cost(self, candidate: Candidate) -> Cost:
        """Add up a candidate's timings, which must have run. A mirrored network runs twice."""
        costs = [self.timing(member).result for member in candidate]
        ms = sum(cost.ms * (1 + m.mirror) for cost, m in zip(costs, candidate, strict=True))
        return Cost(ms, sum(cost.mb for cost in costs), costs[0].cpu)

    def split_point_search(self, model: str, share: float | None = None) -> SplitPointSearch:
        return SplitPointSearch(self.pretrained(model), share or self.settings.top.share)

    def training(self, model: str, tuning: FineTuning, seed: int | None = None) -> Train:
        """Describe a fine-tuning: by default, that of the job's first seed."""
        seed = self.settings.every_seed[0] if seed is None else seed
        if (key := (model, tuning, seed)) not in self._trainings:
            network_seed = int(digest([seed, tuning.replica]), 16) % 2**31
            describe_stage = self._train_on_pixels if tuning.depth else self._train_on_activations
            if tuning.teacher:
                describe_stage = self._train_student
            self._trainings[key] = stage = describe_stage(model, tuning, network_seed)
            is_short = self.is_on_local_cpus and (tuning.seconds or math.inf) <= _BRIEF_SECONDS
            stage.is_brief = stage.cost <= POOL_COST or is_short or self.runs_trials
        return self._trainings[key]

    def max_training_images(self, model: str) -> int:
        """Count the most source images that one fine-tuning of the model can use."""
        room = self._cache_capacity(model)
        if self._caches_targets(model) and self.data.has_sources:
            room -= self.data.target_images
        return int(min(self.data.source_images, room))

    def cross_validations(self, candidate: Candidate) -> CrossValidations:
        """Describe the stages that cross-validate a candidate."""

        def cross_validate(target: str, index: int, seed: int) -> CrossValidation:
            features = [self._features(member, target, seed) for member in candidate]
            vectors = Vectors(features[0].data, features, score_on=self.settings.score_on)
            student, taught = candidate[0].student, None
            if student and student.teacher and self.count_labels(target) <= MOST_ROWS:
                teacher, images = student.teacher, student.unlabelled
                answers = TeacherAnswers(
                    self.cross_validations(teacher)[target][index],
                    [self._features(member, images, seed) for member in teacher],
                )
                taught = answers, self._features(candidate[0], images, seed)
            return CrossValidation("a candidate", vectors, self.settings.probe, taught=taught)

        if candidate not in self._cross_validations:
            seeds = list(enumerate(self.settings.every_seed))
            self._cross_validations[candidate] = {
                target: [cross_validate(target, index, seed) for index, seed in seeds]
                for target in self.data.targets
            }
        return self._cross_validations[candidate]

    def forget_candidates(self) -> None:
        """Describe each candidate anew from now on, as is needed if `shares_extraction` changes."""
        self._cross_validations.clear()
        self._trainings.clear()

    def stages(self, candidates: Iterable[Candidate]) -> list[Stage]:
        """List the stages that cross-validate the candidates. They need all that makes them."""
        return [s for c in candidates for row in self.cross_validations(c).values() for s in row]

    def results(self, candidate: Candidate) -> Results:
        """Return a candidate's cross-validation, which must have run."""
        by_target = self.cross_validations(candidate).items()
        return {target: [stage.result for stage in row] for target, row in by_target}

    def race(self, model: str, samples: Mapping[str, Samples]) -> dict[str, CrossValidation]:
        """Describe a model's cross-validation on samples. Their features serve again later."""
        stages = {}
        for name, sample in samples.items():
            data = self._ingest(model, name, sample)
            vectors = Vectors(data, [self._extract(model, data, False)])
            # On a small sample the class names would count for more than they will.
            stages[name] = CrossValidation(model, vectors, self.settings.probe, use_names=False)
        return stages

    def method(
        self,
        name: str,
        candidate: Candidate,
        rivals: Sequence[Candidate] = (),
        shown: Sequence[Candidate] = (),
        weighted: bool = True,
    ) -> Method:
        """Describe a candidate's model and classifiers.

        Its scores allow for the choice among the `rivals`, and are of the same rows as those of
        the candidates `shown` beside it. With `weighted`, its layers get the weights that its
        cross-validation, which must have run, chose for them.
        """
        has_parts = len(candidate) > 1 or candidate[0].layers
        models, scorers = [], []
        for index, seed in enumerate(self.settings.every_seed):
            stages = {t: row[index] for t, row in self.cross_validations(candidate).items()}
            vectors = [stage.vectors for stage in stages.values()]
            if has_parts and weighted:
                vectors = weigh_parts(list(stages.values()))
            models.append(Model(vectors[0].networks))
            evaluations = {}
            for (target, stage), features in zip(stages.items(), vectors, strict=True):
                others = (
                    [self.cross_validations(c)[target][index] for c in candidates]
                    for candidates in (rivals, shown)
                )
                evaluations[target] = evaluate_candidate(name, stage, features, seed, *others)
            scorers.append(evaluations)
        method = Method(name, f"{describe(candidate)}.", models, scorers)
        if weighted and (int8 := self._quantization(candidate[0], models[0].networks[0])):
            return replace(method, attachments=[int8.file], more_stages=[int8])
        return method

    def outline(self, name: str, model: str | None) -> Method:
        """Build a placeholder method, to check its output folder before models are chosen."""
        networks = [self.pretrained(model)] if model else []
        store, evaluations = stage_store(self.settings), {}
        for target, samples in self.data.targets.items():
            vectors = Vectors(Ingest(store, target, samples, Codec(default_view(32)), 0))
            stage = CrossValidation(name, vectors, self.settings.probe)
            evaluations[target] = evaluate_candidate(name, stage, vectors, 0)
        return Method(name, "", [Model(networks)], [evaluations])

    def _quantization(self, member: Member, network: NetworkStage) -> Quantization | None:
        if not (member.student and member.student.int8):
            return None
        return Quantization(network, self._images(member.model, next(iter(self.data.targets))))

    def _cache_capacity(self, model: str) -> float:
        """Count the images whose activations fit into `trunk_gb`."""
        point = self.split_point_search(model).preview()
        return self.settings.trunk_gb * 2**30 / (2 * math.prod(point.shape)) if point else 0

    def _caches_targets(self, model: str) -> bool:
        """Say whether the targets' activations are cached. Sources keep half of the room."""
        share = 0.5 if self.data.has_sources else 1
        return self.data.target_images <= share * self._cache_capacity(model)

    def _train_on_pixels(self, model: str, tuning: FineTuning, seed: int) -> Train:
        settings, sets = self.settings, []
        for name, count in self.data.counts(tuning.images).items():
            if self.data.has_sources:  # The head starts from the features of a sample.
                data = self._ingest(model, name, self.data.sample(name, count), count)
                few = min(count, count_probe_rows(len(data.samples.classes)))
                sample = self._ingest(model, name, self.data.sample(name, few), few)
                frozen = Features(self.pretrained(model), sample, settings.precision)
            else:
                frozen = self._features(Member(model), name, seed)
                data = frozen.data
            spares = settings.score_on == "val" and not self.data.has_sources
            sets.append(
                TrainingSet(data, self._problems(name, frozen, tuning), count, spares, frozen)
            )
        return self._fine_tune(model, tuning, seed, sets)

    def _train_student(self, model: str, tuning: FineTuning, seed: int) -> Train:
        targets = list(self.data.targets) if tuning.images else []
        learnt: list[Images] = [*targets, tuning.unlabelled] if tuning.unlabelled else [*targets]
        sets, features = [], []
        plain = [replace(member, layers=False, mirror=False) for member in tuning.teacher]
        for images in learnt:
            frozen = self._extract(model, self._images(model, images), False)
            is_target = images in targets
            count = int(np.sum(frozen.data.samples.splits() == "train"))
            spares = is_target and self.settings.score_on == "val"
            sets.append(TrainingSet(frozen.data, (), count, spares, frozen))
            features.append([self._features(m, images, self.settings.every_seed[0]) for m in plain])
        return self._fine_tune(model, tuning, seed, sets, TeacherComponents(features))

    def _fine_tune(
        self,
        model: str,
        tuning: FineTuning,
        seed: int,
        sets: Sequence[TrainingSet],
        components: TeacherComponents | None = None,
    ) -> Train:
        settings, chosen = self.settings, {"depth", "epochs", "batch_size", "learning_rate", "flip"}
        changed = settings.finetune.model_copy(update={n: getattr(tuning, n) for n in chosen})
        return fine_tune(
            "the student" if components else f"the network {tuning.problem}",
            sets,
            self.pretrained(model),
            changed,
            seed,
            settings.resources,
            settings.precision,
            tuning.seconds,
            components,
            tuning.asks_teacher,
        )

    def _train_on_activations(self, model: str, tuning: FineTuning, seed: int) -> Train:
        sets = []
        is_target = self._caches_targets(model) and not self.data.has_sources
        for name, count in self.data.counts(tuning.images).items():
            samples = self.data.targets[name] if is_target else self.data.sample(name, count)
            data = self._ingest(model, name, samples, 0 if is_target else count)
            cached = self._extract(model, data, with_activations=True)
            spares = is_target and self.settings.score_on == "val"
            sets.append(TrainingSet(cached, self._problems(name, cached, tuning), count, spares))
        changes = {"epochs": tuning.epochs, "learning_rate": tuning.learning_rate}
        settings = self.settings.top.model_copy(update=changes)
        return Train.from_activations(tuning.problem, sets, settings, seed, self.settings.resources)

    def _problems(self, source: str, frozen: Features, tuning: FineTuning) -> list[ProblemStage]:
        """List what a fine-tuning learns of a source in place of its own labels, if anything."""
        samples = frozen.data.samples
        if tuning.clusters and can_cluster(samples):
            clusters = min(tuning.clusters, len(samples.classes) // 2)
            return [ClusteredProblem(frozen, clusters, seed=0)]
        if tuning.grouping and source == next(iter(self.data.sources)):
            table = self.data.groupings[tuning.grouping]
            return [GivenProblem(frozen.store, tuning.grouping, table)]
        return []

    def _features(self, member: Member, images: Images, seed: int) -> Features:
        model = member.model
        network = self.pretrained(model)
        data = self._images(model, images)
        if member.student:
            return self._student_features(member, data, seed, is_scored=isinstance(images, str))
        is_streamed = bool(list_streamed([(member,)]))
        wants_activations = not is_streamed and (
            bool(member.tops) or model == self.shares_extraction
        )
        is_cached = wants_activations and isinstance(images, str) and self._caches_targets(model)
        frozen = self._extract(model, data, is_cached)
        if member.tops:
            trainings = [self.training(model, tuning, seed) for tuning in member.tops]
            tuned: NetworkStage = Interpolated(network, trainings, member.mix)
            if is_streamed and member.mix == 1:
                (tuned,) = trainings
            if is_cached:
                return frozen.continue_with(tuned)
            if is_streamed:
                return self._with_layers(member, tuned, data, self.settings.precision)
            return Features(tuned, data, self.settings.precision)
        if not member.layers:
            return frozen
        multi_layer = MultiLayer(network, EVERY_LAYER.model_copy(update={"flip": member.mirror}))
        if not member.mirror:
            return frozen.continue_with(multi_layer)
        return frozen.continue_with(multi_layer, self._extract(model, data, False, mirror=True))

    def _student_features(
        self, member: Member, data: Ingest, seed: int, is_scored: bool
    ) -> Features:
        """Describe a student's features. If it will run in int8, it is scored in int8."""
        assert member.student
        network: NetworkStage = self.pretrained(member.model)
        if member.tops:
            network = self.training(member.model, member.tops[0], seed)
        precision = "int8" if member.student.int8 and is_scored else self.settings.precision
        return self._with_layers(member, network, data, precision)

    def _with_layers(
        self, member: Member, network: NetworkStage, data: Ingest, precision: str
    ) -> Features:
        """Extract every layer, and give those that the member uses."""
        stage = Features(network, data, precision, layers=self.stores_layers)
        stage = self._extractions.setdefault(f"{data.label} {stage.key}", stage)
        return stage.continue_with(MultiLayer(network, EVERY_LAYER)) if member.layers else stage

    def _images(self, model: str, images: Images) -> Ingest:
        if isinstance(images, str):
            return self._ingest(model, images, self.data.targets[images])
        assert self.data.unlabelled
        return self._ingest(model, "unlabelled", draw_sample(self.data.unlabelled, images), images)

    def _extract(
        self, model: str, data: Ingest, with_activations: bool, mirror: bool = False
    ) -> Features:
        """Describe a frozen model's extraction, by default of every layer."""
        search = self.split_point_search(model) if with_activations else None
        network, precision = self.pretrained(model), self.settings.precision
        if self.tries_int8 and not with_activations:
            work = self.data.target_images * network.size.multiply_adds
            precision = "int8" if work >= _MIN_WORK_FOR_INT8 else precision
        stage = Features(
            network,
            data,
            precision,
            layers=self.stores_layers,
            activations_at=search,
            mirror=mirror,
        )
        return self._extractions.setdefault(f"{data.label} {stage.key}", stage)

    def _ingest(self, model: str, name: str, samples: Samples, count: int = 0) -> Ingest:
        codec = Codec.for_features(self.pretrained(model).view, samples)
        if (key := (codec, name, count)) not in self._ingests:  # Hashing a long listing is slow.
            store = stage_store(self.settings)
            self._ingests[key] = Ingest(store, name, samples, codec, self.settings.split_seed)
        return self._ingests[key]
