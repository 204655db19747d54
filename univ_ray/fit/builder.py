"""From a candidate to the stages that make, rate and score it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from univ_ray.data.ingest import Ingest
from univ_ray.data.samples import Samples
from univ_ray.data.shards import Codec
from univ_ray.errors import InputError
from univ_ray.evaluation.choice import PartChoice
from univ_ray.evaluation.stage import Probe, Vectors
from univ_ray.fit.candidates import Candidate, Member, Tuning, named
from univ_ray.fit.data import FitData
from univ_ray.fit.settings import FitSettings
from univ_ray.jobs.comparison import Method, Model, stage_store
from univ_ray.jobs.models import imported
from univ_ray.models.derived import Mixed
from univ_ray.models.features import Features
from univ_ray.models.passes import Cutting, EveryLayer, ScaledFeatures, TopPass, WholePass
from univ_ray.models.stages import Import
from univ_ray.runtime.stages import Stage
from univ_ray.storage import digest
from univ_ray.training.clustering import ClusteredProblem
from univ_ray.training.top import TopSource, TuneTop

FEWEST_TO_CLUSTER = 8  # classes


@dataclass
class Builder:
    """Describes stages. It runs none, but `cutting` must have run."""

    settings: FitSettings
    data: FitData
    reference: str
    _imports: dict[str, Import] = field(default_factory=dict)
    _ingests: dict[object, Ingest] = field(default_factory=dict)

    def download(self, model: str) -> Import:
        if model not in self._imports:
            images = next(iter(self.data.targets.values()))
            first, *others = imported(model, self.settings, images).networks
            assert isinstance(first, Import)
            spec = first.spec
            if others or spec.members or spec.readout or spec.backbone == "descriptor":
                raise InputError(
                    f"{model}: fit starts from plain networks, not from a fusion, a read-out or a "
                    "descriptor. Give each network its own --model, or use `univ-ray transfer`."
                )
            self._imports[model] = first
        return self._imports[model]

    @property
    def cutting(self) -> Cutting:
        return Cutting(self.download(self.reference), self.settings.top.share)

    @property
    def trunk_room(self) -> float:
        """The number of images whose trunk output may be stored."""
        cut = self.cutting.found()
        return self.settings.trunk_gb * 2**30 / (2 * math.prod(cut.shape)) if cut else 0

    @property
    def stores_targets(self) -> bool:
        """Whether the targets' trunk output is stored. The sources keep half of the room."""
        return self.data.target_images <= self.trunk_room / (1 + self.data.has_sources)

    @property
    def most_images(self) -> int:
        """The most source images that a top can be tuned on."""
        taken = self.data.target_images * (self.stores_targets and self.data.has_sources)
        return int(min(self.data.source_images, self.trunk_room - taken))

    def choices(self, candidate: Candidate) -> dict[str, list[PartChoice]]:
        """Describe the stages that rate a candidate: by target, one for each seed."""

        def choice(target: str, seed: int) -> PartChoice:
            features = [self._features(member, target, seed) for member in candidate]
            vectors = Vectors(features[0].data, features, score_on=self.settings.score_on)
            seen = [bool(one.tops) for one in candidate] if target in self.data.seen else None
            return PartChoice("a candidate", vectors, seen)

        seeds = self.settings.every_seed
        return {target: [choice(target, seed) for seed in seeds] for target in self.data.targets}

    def stages(self, candidates: Sequence[Candidate]) -> list[Stage]:
        return [one for c in candidates for row in self.choices(c).values() for one in row]

    def method(self, name: str, candidate: Candidate, weighed: bool = True) -> Method:
        """Describe a candidate's model and probes. `weighed` needs its choices to have run."""
        choices = self.choices(candidate)
        has_parts = len(candidate) > 1 or candidate[0].layers
        models, scorers = [], []
        for index, seed in enumerate(self.settings.every_seed):
            own = [row[index] for row in choices.values()]
            vectors = _weighed(own) if has_parts and weighed else [one.vectors for one in own]
            models.append(Model([stage.network for stage in vectors[0].features]))
            probes = (Probe(name, one, self.settings.probe, seed) for one in vectors)
            scorers.append(dict(zip(choices, probes, strict=True)))
        return Method(name, f"{named(candidate)}.", models, scorers)

    def top(self, tuning: Tuning, seed: int) -> TuneTop:
        sources = [self._source(*pair, tuning) for pair in self.data.counts(tuning.images).items()]
        changes = {"epochs": tuning.epochs, "learning_rate": tuning.learning_rate}
        settings = self.settings.top.model_copy(update=changes)
        label = f"on {tuning.clusters} clusters" if tuning.clusters else "on the given labels"
        own_seed = int(digest([seed, tuning.replica]), 16) % 2**31
        return TuneTop(label, sources, settings, own_seed, self.settings.resources)

    def _source(self, name: str, count: int, tuning: Tuning) -> TopSource:
        is_target = self.stores_targets and not self.data.has_sources
        samples = self.data.targets[name] if is_target else self.data.sample(name, count)
        data = self._ingest(self.reference, name, samples, 0 if is_target else count)
        trunk = WholePass(
            self.download(self.reference), data, self.settings.precision, self.cutting
        )
        problem = None
        classes = len(samples.classes)
        if tuning.clusters and samples.task == "single-label" and classes >= FEWEST_TO_CLUSTER:
            problem = ClusteredProblem(trunk, min(tuning.clusters, classes // 2), seed=0)
        spares_some = is_target and self.settings.score_on == "val"
        return TopSource(trunk, problem, count, spares_some)

    def _features(self, member: Member, target: str, seed: int) -> Features | EveryLayer:
        download = self.download(member.model)
        data = self._ingest(member.model, target, self.data.targets[target])
        precision = self.settings.precision
        stores = member.model == self.reference and self.stores_targets
        whole = WholePass(download, data, precision, self.cutting if stores else None)
        if member.tops:
            mixed = Mixed(download, [self.top(one, seed) for one in member.tops], member.mix)
            return TopPass(mixed, whole) if stores else Features(mixed, data, precision)
        mirrored = [WholePass(download, data, precision, mirror=True)] * member.mirror
        return EveryLayer([whole, *mirrored]) if member.layers else whole

    def _ingest(self, model: str, name: str, samples: Samples, count: int = 0) -> Ingest:
        codec = Codec.for_features(self.download(model).view, samples)
        if (key := (codec, name, count)) not in self._ingests:  # Hashing a long listing is slow.
            store = stage_store(self.settings)
            self._ingests[key] = Ingest(store, name, samples, codec, self.settings.split_seed)
        return self._ingests[key]


def _weighed(choices: Sequence[PartChoice]) -> list[Vectors]:
    """Keep the parts that some target uses, each scaled as the targets want it on average.

    So the saved model suits a new target too, while each probe has its own target's weights.
    """
    scales = []
    for member in zip(*(choice.vectors.features for choice in choices), strict=True):
        factors = [c.result.factors[stage.key] for c, stage in zip(choices, member, strict=True)]
        scales.append(np.sqrt(np.mean(np.square(factors), axis=0)).tolist())
    found = []
    for choice in choices:
        pairs = zip(choice.vectors.features, scales, strict=True)
        features = [ScaledFeatures(stage, own) for stage, own in pairs if any(own)]
        found.append(Vectors(features[0].data, features, False, choice.vectors.score_on, choice))
    return found
