"""The stages of image-text retrieval: caption features, NAMECONs, and the shared space."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import safetensors.numpy

from univ_ray.data.captions import Captioned
from univ_ray.errors import InputError
from univ_ray.evaluation.vectors import Vectors
from univ_ray.keys import key_values
from univ_ray.models.checkpoints import pin
from univ_ray.models.names import identify
from univ_ray.models.spec import space_file
from univ_ray.models.stages import Composed, NetworkStage
from univ_ray.multimodal.pairs import Pairs, ScoredSpace
from univ_ray.multimodal.settings import AlignmentSettings, TextSettings
from univ_ray.runtime.checksums import checksum
from univ_ray.runtime.plan import SMALL_COST, Plan, ResourceSettings
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.runtime.training import TrainingStage
from univ_ray.runtime.worker import History, Work
from univ_ray.storage import Location


class Texts(Stage):
    """Every caption's features. The vocabulary comes from the training captions alone."""

    kind = "texts"

    def __init__(
        self, store: Location, data: Captioned, settings: TextSettings, encoder: str
    ) -> None:
        self.data = data
        self.settings = settings
        self.encoder = encoder
        inputs: dict[str, Any] = {"captions": data.fingerprint, "features": settings.features}
        earlier = data.samples.earlier
        if settings.features == "words":
            if not settings.vectors:
                raise InputError("text.features=words needs a file of them. Set text.vectors.")
            file = Location.of(settings.vectors).required()
            trained_with = earlier.word_vectors_identity(file) if earlier else None
            inputs["vectors"] = trained_with or [file.info().size, checksum(file)]
        elif settings.features == "sentence":
            self.encoder = pin(encoder)
            trained_with = earlier.encoder_identity(encoder) if earlier else None
            inputs["encoder"] = trained_with or identify(self.encoder)
        else:
            inputs["vocabulary"] = settings.vocabulary
        super().__init__(store, settings.features, inputs, cost=len(data.texts) / 10)

    def run(self, plan: Plan) -> None:
        from univ_ray.multimodal.worker import write_texts

        captions = self.data.texts, self.data.splits() == "train"
        run_remotely(plan, write_texts, *captions, self.settings, self.encoder, self.folder)

    @property
    def reads(self) -> Sequence[Location]:
        files = {"words": self.settings.vectors, "sentence": self.encoder}
        given = files.get(self.settings.features)
        return [where for where in map(Location.of, filter(None, [given])) if where.exists()]

    def paired_with(self, vectors: Vectors) -> Pairs:
        ids = self.data.samples.table["id"].combine_chunks()
        return Pairs(
            vectors.shards, self.folder, ids, self.data.starts, vectors.score_on, vectors.grouping()
        )


class Namecons(Stage):
    """Clusters the training images or captions, and stores each one's nearest clusters."""

    kind = "namecons"

    def __init__(
        self,
        vectors: Vectors,
        texts: Texts,
        visual: bool,
        count: int | None,
        nearest: int,
        seed: int,
    ) -> None:
        images = int(np.sum(texts.data.samples.splits() == "train"))
        points = images if visual else int(np.sum(texts.data.splits() == "train"))
        self.count = count or max(2, images // 6)  # the thesis's best share
        self.vectors = vectors
        self.texts = texts
        self.options = (visual, self.count, nearest, seed)
        label = "visual" if visual else "textual"
        if not nearest <= self.count <= points:
            raise InputError(
                f"alignment.{label}_clusters={self.count}: choose from alignment.nearest, "
                f"{nearest}, to the {points:,} training points."
            )
        inputs = {"normalize": vectors.normalize, "options": self.options}
        super().__init__(texts.store, label, inputs, [*vectors.needs, texts], points)

    def run(self, plan: Plan) -> None:
        from univ_ray.multimodal.worker import write_namecons

        pairs = self.texts.paired_with(self.vectors)
        run_remotely(plan, write_namecons, pairs, *self.options, self.folder)


class Correlate(Stage[ScoredSpace]):
    """Finds the space by CCA, and scores it."""

    kind = "cca"

    def __init__(
        self, label: str, vectors: Vectors, texts: Texts, settings: AlignmentSettings
    ) -> None:
        self.vectors = vectors
        self.texts = texts
        self.settings = settings
        inputs = vectors.inputs | key_values(settings, settings.in_effect())
        super().__init__(texts.store, label, inputs, [*vectors.needs, texts], vectors.data.size)

    def run(self, plan: Plan) -> ScoredSpace:
        from univ_ray.multimodal.worker import correlate

        pairs = self.texts.paired_with(self.vectors)
        return run_remotely(plan, correlate, pairs, self.settings, self.folder)


@dataclass(frozen=True, kw_only=True)
class Aligned(ScoredSpace, History):
    """A space's scores, and how its training went."""


class Align(TrainingStage[Aligned]):
    """Finds the space by training its two branches, and scores it."""

    kind = "align"

    def __init__(
        self,
        label: str,
        vectors: Vectors,
        texts: Texts,
        settings: AlignmentSettings,
        seed: int,
        resources: ResourceSettings,
    ) -> None:
        self.vectors = vectors
        self.texts = texts
        self.settings = settings
        self.seed = seed
        self.resources = resources
        self.epochs = settings.epochs
        counts = {True: settings.visual_clusters, False: settings.textual_clusters}
        self.namecons = [
            Namecons(vectors, texts, visual, count, settings.nearest, seed)
            for visual, count in counts.items()
            if settings.uses_namecons
        ]
        inputs = {**vectors.inputs, **key_values(settings, settings.in_effect()), "seed": seed}
        inputs["workers"] = resources.workers or 1
        needs = [*vectors.needs, texts, *self.namecons]
        super().__init__(texts.store, label, inputs, needs, 3 * vectors.data.size * self.epochs)
        self.is_brief = self.cost <= SMALL_COST

    @property
    def max_workers(self) -> int:
        """Only as many as were asked for: a worker draws negatives from its share of a batch."""
        return self.resources.workers or 1

    @property
    def memory_remedy(self) -> str:
        return f"Lower alignment.batch_size from {self.settings.batch_size}, or alignment.hidden."

    def parameters(self) -> dict[str, Any]:
        return self.settings.in_effect() | {"network_seed": self.seed}

    def work(self, plan: Plan) -> Work:
        from univ_ray.multimodal.worker import align

        pairs = self.texts.paired_with(self.vectors)
        if min(self.settings.batch_size, pairs.images.of("train").rows) < 2 * plan.workers:
            raise InputError("Each worker needs two images a batch. Lower resources.workers.")
        clusters = [(stage.folder, stage.count) for stage in self.namecons]
        return partial(align, pairs, clusters, self.settings, self.seed, self.resources)

    def run(self, plan: Plan) -> Aligned:
        return self.fit(plan, self.work(plan))


class ImageBranch(Composed):
    """A representation with the space's image branch on it."""

    def __init__(self, base: NetworkStage, space: Stage[ScoredSpace]) -> None:
        super().__init__([base], "branch", head_from=[space])
        self.space = space

    def head(self) -> tuple[Mapping[str, Any] | None, dict[str, np.ndarray]]:
        tensors = safetensors.numpy.load(space_file(self.space.folder).read_bytes())
        branch = {
            name.removeprefix("image."): value
            for name, value in tensors.items()
            if name.startswith("image.")
        }
        return self.space.result.image_branch, branch
