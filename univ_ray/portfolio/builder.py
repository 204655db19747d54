"""From a candidate to the stages that make it, cross-validate it and score it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.errors import InputError
from univ_ray.evaluation.head_stages import CrossValidation, evaluate_candidate, weigh_parts
from univ_ray.evaluation.vectors import Vectors
from univ_ray.jobs.comparison import Method, Model, stage_store
from univ_ray.jobs.models import import_model
from univ_ray.models.derived import Interpolated, MultiLayer, SplitPointSearch
from univ_ray.models.features import Features
from univ_ray.models.spec import EVERY_LAYER, default_view
from univ_ray.models.stages import Import
from univ_ray.portfolio.candidates import Candidate, FineTuning, Member, describe
from univ_ray.portfolio.data import FitData
from univ_ray.portfolio.leaderboard import Results
from univ_ray.portfolio.settings import FitSettings
from univ_ray.runtime.plan import POOL_COST
from univ_ray.runtime.stages import Stage
from univ_ray.storage import digest
from univ_ray.training.clustering import ClusteredProblem
from univ_ray.training.data import TrainingSet
from univ_ray.training.stage import Train

MIN_CLASSES_TO_CLUSTER = 8
_MIN_WORK_FOR_INT8 = 2e13  # multiply-adds. For fewer, its export and its check cost too much.

CrossValidations = dict[str, list[CrossValidation]]  # by target, one for each seed


@dataclass
class Builder:
    """Describes the candidates' stages, and runs none."""

    settings: FitSettings
    data: FitData
    # The model whose frozen features come with its cached activations. To fine-tune another,
    # it runs over the images a second time.
    shares_extraction: str | None = None
    tries_int8: bool = False
    _imports: dict[str, Import] = field(default_factory=dict)
    _ingests: dict[object, Ingest] = field(default_factory=dict)
    _extractions: dict[str, Features] = field(default_factory=dict)
    _cross_validations: dict[Candidate, CrossValidations] = field(default_factory=dict)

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

    def split_point_search(self, model: str) -> SplitPointSearch:
        return SplitPointSearch(self.pretrained(model), self.settings.top.share)

    def max_training_images(self, model: str) -> int:
        """Count the most source images that one fine-tuning of the model can use."""
        room = self._cache_capacity(model)
        if self._caches_targets(model) and self.data.has_sources:
            room -= self.data.target_images
        return int(min(self.data.source_images, room))

    def cross_validations(self, candidate: Candidate) -> CrossValidations:
        """Describe the stages that cross-validate a candidate."""

        def cross_validate(target: str, seed: int) -> CrossValidation:
            features = [self._features(member, target, seed) for member in candidate]
            vectors = Vectors(features[0].data, features, score_on=self.settings.score_on)
            return CrossValidation("a candidate", vectors, self.settings.probe)

        if candidate not in self._cross_validations:
            self._cross_validations[candidate] = {
                target: [cross_validate(target, seed) for seed in self.settings.every_seed]
                for target in self.data.targets
            }
        return self._cross_validations[candidate]

    def forget_candidates(self) -> None:
        """Describe each candidate anew from now on, as is needed if `shares_extraction` changes."""
        self._cross_validations.clear()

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
        return Method(name, f"{describe(candidate)}.", models, scorers)

    def outline(self, name: str, model: str | None) -> Method:
        """Build a placeholder method, to check its output folder before models are chosen."""
        networks = [self.pretrained(model)] if model else []
        store, evaluations = stage_store(self.settings), {}
        for target, samples in self.data.targets.items():
            vectors = Vectors(Ingest(store, target, samples, Codec(default_view(32)), 0))
            stage = CrossValidation(name, vectors, self.settings.probe)
            evaluations[target] = evaluate_candidate(name, stage, vectors, 0)
        return Method(name, "", [Model(networks)], [evaluations])

    def _cache_capacity(self, model: str) -> float:
        """Count the images whose activations fit into `trunk_gb`."""
        point = self.split_point_search(model).preview()
        return self.settings.trunk_gb * 2**30 / (2 * math.prod(point.shape)) if point else 0

    def _caches_targets(self, model: str) -> bool:
        """Say whether the targets' activations are cached. Sources keep half of the room."""
        share = 0.5 if self.data.has_sources else 1
        return self.data.target_images <= share * self._cache_capacity(model)

    def _fine_tune(self, model: str, tuning: FineTuning, seed: int) -> Train:
        counts = self.data.counts(tuning.images)
        sets = [self._training_set(model, name, count, tuning) for name, count in counts.items()]
        changes = {"epochs": tuning.epochs, "learning_rate": tuning.learning_rate}
        settings = self.settings.top.model_copy(update=changes)
        label = f"on {tuning.clusters} clusters" if tuning.clusters else "on the given labels"
        network_seed = int(digest([seed, tuning.replica]), 16) % 2**31
        stage = Train.from_activations(label, sets, settings, network_seed, self.settings.resources)
        stage.is_brief = stage.cost <= POOL_COST
        return stage

    def _training_set(self, model: str, name: str, count: int, tuning: FineTuning) -> TrainingSet:
        is_target = self._caches_targets(model) and not self.data.has_sources
        samples = self.data.targets[name] if is_target else self.data.sample(name, count)
        data = self._ingest(model, name, samples, 0 if is_target else count)
        cached = self._extract(model, data, with_activations=True)
        problems = []
        classes = len(samples.classes)
        if tuning.clusters and samples.task == "single-label" and classes >= MIN_CLASSES_TO_CLUSTER:
            problems.append(ClusteredProblem(cached, min(tuning.clusters, classes // 2), seed=0))
        spares_validation = is_target and self.settings.score_on == "val"
        return TrainingSet(cached, problems, count, spares_validation)

    def _features(self, member: Member, target: str, seed: int) -> Features:
        model = member.model
        network = self.pretrained(model)
        data = self._ingest(model, target, self.data.targets[target])
        wants_activations = bool(member.tops) or model == self.shares_extraction
        is_cached = wants_activations and self._caches_targets(model)
        frozen = self._extract(model, data, is_cached)
        if member.tops:
            trainings = [self._fine_tune(model, tuning, seed) for tuning in member.tops]
            tuned = Interpolated(network, trainings, member.mix)
            if is_cached:
                return frozen.continue_with(tuned)
            return Features(tuned, data, self.settings.precision)
        if not member.layers:
            return frozen
        multi_layer = MultiLayer(network, EVERY_LAYER.model_copy(update={"flip": member.mirror}))
        if not member.mirror:
            return frozen.continue_with(multi_layer)
        return frozen.continue_with(multi_layer, self._extract(model, data, False, mirror=True))

    def _extract(
        self, model: str, data: Ingest, with_activations: bool, mirror: bool = False
    ) -> Features:
        """Describe a frozen model's extraction of every layer."""
        search = self.split_point_search(model) if with_activations else None
        network, precision = self.pretrained(model), self.settings.precision
        if self.tries_int8 and not with_activations:
            work = self.data.target_images * network.size.multiply_adds
            precision = "int8" if work >= _MIN_WORK_FOR_INT8 else precision
        stage = Features(
            network, data, precision, layers=True, activations_at=search, mirror=mirror
        )
        return self._extractions.setdefault(f"{data.label} {stage.key}", stage)

    def _ingest(self, model: str, name: str, samples: Samples, count: int = 0) -> Ingest:
        codec = Codec.for_features(self.pretrained(model).view, samples)
        if (key := (codec, name, count)) not in self._ingests:  # Hashing a long listing is slow.
            store = stage_store(self.settings)
            self._ingests[key] = Ingest(store, name, samples, codec, self.settings.split_seed)
        return self._ingests[key]
