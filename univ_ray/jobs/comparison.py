"""What every job plans: methods, and for each seed and target the stage that scores them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from univ_ray.data.ingest import Ingest
from univ_ray.data.leaks import read_training_images, training_images_file
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.evaluation.head_stages import CrossValidation, evaluate_candidate
from univ_ray.evaluation.outcome import Scored
from univ_ray.evaluation.stage import Evaluation, Probe
from univ_ray.evaluation.vectors import Vectors
from univ_ray.jobs.settings import JobSettings, TargetSettings
from univ_ray.models.features import Features
from univ_ray.models.stages import Import, NetworkStage, training_tables
from univ_ray.report.findings import Recommendation, Section
from univ_ray.runtime.stages import Stage, in_dependency_order
from univ_ray.storage import Location
from univ_ray.tracking.datasets import DataSet


@dataclass(frozen=True)
class Model:
    """Networks whose features are concatenated. With none, the targets are ready features."""

    networks: Sequence[NetworkStage] = ()
    normalize: bool = False

    def training_images(self) -> bytes | None:
        """Serialise the hashes of all images that its networks have ever learnt from."""
        imports = [
            stage for stage in in_dependency_order(self.networks) if isinstance(stage, Import)
        ]
        recorded = (read_training_images(Location.of(stage.network.name)) for stage in imports)
        inherited = [hashes for hashes in recorded if hashes is not None]
        tables = training_tables(self.networks)
        return training_images_file(tables, inherited) if tables or inherited else None


@dataclass(frozen=True)
class Method:
    name: str
    about: str
    # One of each for every seed. The first seed's model is the one that is saved.
    models: Sequence[Model]
    scorers: Sequence[Mapping[str, Stage[Scored]]]  # by target
    control_of: str | None = None
    attachments: Sequence[Location] = ()  # files that are saved with the model
    saves_probes: bool = True
    more_stages: Sequence[Stage] = ()  # that make attachments

    def evaluations(self) -> dict[str, Evaluation]:
        """Return the first seed's evaluations that predict classes, by target."""
        return {
            target: scorer
            for target, scorer in self.scorers[0].items()
            if isinstance(scorer, Evaluation) and scorer.classifies
        }

    def stages(self) -> list[Stage]:
        scorers = (scorer for row in self.scorers for scorer in row.values())
        return [*scorers, *self.models[0].networks, *self.more_stages]


@dataclass(frozen=True)
class Comparison:
    settings: JobSettings
    protocol: str  # completes "Scored by"
    methods: Sequence[Method]
    reference: str
    sources: Sequence[Ingest] = ()
    pretrained_baseline: str | None = (
        None  # the method that needs no training, if others start from it
    )
    remarks: Sequence[str] = ()  # under the report's headline
    # What else the job runs, and the parts of the report that are made once all is done.
    more_stages: Sequence[Stage] = ()
    sections: Callable[[], list[Section]] = field(default=list)
    bounds: Mapping[str, float] = field(default_factory=dict)  # for the ready search spaces
    recommendation: Recommendation | None = None

    def stages(self) -> list[Stage]:
        stages = (stage for method in self.methods for stage in method.stages())
        return in_dependency_order([*stages, *self.more_stages])

    @property
    def data_sets(self) -> list[DataSet]:
        sources = [DataSet(s.label, "source", s.samples) for s in self.sources]
        source_keys = {source.key for source in self.sources}
        ingests = (s for s in self.stages() if isinstance(s, Ingest) and s.key not in source_keys)
        return [*sources, *(DataSet(s.label, "target", s.samples) for s in ingests)]


def stage_store(settings: JobSettings) -> Location:
    return Location.of(settings.cache) if settings.cache else Location.of(settings.out) / "stages"


def features_of(
    network: NetworkStage, name: str, samples: Samples, settings: JobSettings
) -> Features:
    codec = Codec.for_features(network.view, samples)
    data = Ingest(stage_store(settings), name, samples, codec, settings.split_seed)
    return Features(network, data, settings.precision)


def vectors(model: Model, name: str, samples: Samples, settings: JobSettings) -> Vectors:
    """Plan a data set's feature vectors: the model's, or with no networks the ready ones."""
    if not model.networks:
        data = Ingest(stage_store(settings), name, samples, None, settings.split_seed)
        return Vectors(data, score_on=settings.score_on)
    features = [features_of(network, name, samples, settings) for network in model.networks]
    return Vectors(features[0].data, features, model.normalize, settings.score_on)


def probes(
    method: str, models: Sequence[Model], targets: Mapping[str, Samples], settings: TargetSettings
) -> list[dict[str, Stage]]:
    """Plan a probe on each target, for each seed's model."""

    def probe(model: Model, name: str, seed: int) -> Stage:
        features = vectors(model, name, targets[name], settings)
        if settings.probe.is_stacked or (settings.probe.parts == "chosen" and features.features):
            cv = CrossValidation(method, features, settings.probe)
            return evaluate_candidate(method, cv, replace(features, choice=cv), seed)
        return Probe(method, features, settings.probe, seed)

    return [
        {name: probe(model, name, seed) for name in targets}
        for model, seed in zip(models, settings.every_seed, strict=True)
    ]
