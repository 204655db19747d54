"""Feature extraction: as a stage that stores the features, or streamed to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import Part, in_storage_order
from univ_ray.data.reuse import Earlier
from univ_ray.data.samples import Samples
from univ_ray.data.shards import (
    FusedShards,
    ScaledShards,
    Shards,
    VectorCodec,
    vector_codec,
)
from univ_ray.models.derived import Graph, MultiLayer, Scaled, SplitPointSearch
from univ_ray.models.feature_shards import (
    ACTIVATIONS_COLUMN,
    ActivationCodec,
    Computation,
    ExtractorSetup,
    MultiLayerShards,
    extract_shards,
    load_extractor,
)
from univ_ray.models.quantization import quantize
from univ_ray.models.spec import INT8_FILE, SplitPoint
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.runtime.checksums import MARKER
from univ_ray.runtime.datasets import Shared, map_in_actors
from univ_ray.runtime.plan import POOL_COST, Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage, find_damaged_files, in_dependency_order
from univ_ray.storage import Location

if TYPE_CHECKING:
    from univ_ray.models.representation import Representation

IMAGES_PER_TASK = 256
_SHARDS_PER_TASK = 32
_LOAD_SECONDS_A_WEIGHT = 2e-8
_SMALL_NETWORK_MULTIPLY_ADDS = 11.6e6  # for one 32-pixel image, the unit of `Stage.cost`


@dataclass(frozen=True)
class Extracted:
    precision: str = "auto"  # what `auto` came to, where that was recorded
    busy_seconds: float = 0  # for which a GPU or a core computed, summed over them
    has_scales: bool = False  # whether some image's activations were too large for fp16


class FeatureStage(Stage):
    """A stage that gives a vector for each row of `data`, in shards of the same names."""

    data: Ingest
    network: NetworkStage
    bulky = True

    @property
    def computed_in(self) -> str:
        """The precision in which the network ran."""
        return "auto"

    @property
    def codec(self) -> VectorCodec:
        raise NotImplementedError

    @property
    def parts(self) -> Sequence[int]:
        """The widths of the blocks of features, usually layers, that a probe may weigh."""
        return [self.codec.width]

    def among(self, factors: Mapping[str, Sequence[float]]) -> Sequence[float]:
        """Return this stage's layer weights, given those of several stages by their keys."""
        return factors[self.key]

    @property
    def shards(self) -> Shards:
        return Shards(self.folder, self.codec, self.data.shards.pieces)


class Features(FeatureStage):
    """One network's features of one data set, shared by every method that uses the network.

    It starts from the pixels or, to save work, from what the extractions `start_from` stored:

    | `network` | starts from | runs |
    |---|---|---|
    | any | the pixels | the whole network |
    | a fine-tuned copy of theirs | their activations at the split point | the top blocks |
    | a `MultiLayer` of theirs | their layer outputs, plain and perhaps mirrored | nothing |
    | a `Scaled` of theirs | their features | nothing |

    Where nothing runs it is a view: nothing is stored, and `shards` are derived as they are read.

    From the pixels it can store more than the features: with `layers`, each layer's pooled output,
    and with `activations_at` also the activations at a split point. `mirror` flips the images.
    """

    def __init__(
        self,
        network: NetworkStage,
        data: Ingest,
        precision: str,
        *,
        start_from: Sequence[Features] = (),
        layers: bool = False,
        activations_at: SplitPointSearch | None = None,
        mirror: bool = False,
    ) -> None:
        self.network = network
        self.data = data
        self.precision = precision
        self.start_from = start_from
        self.layers = layers or mirror or activations_at is not None
        self.activations_at = activations_at
        self.mirror = mirror
        self.is_view = bool(start_from) and isinstance(network, MultiLayer | Scaled)
        self.uses_gpu = not self.is_view
        self.on_driver = self.is_view and network.on_driver
        self.graph: Graph | None = None

        label = f"{data.label} by {network.label}{', mirrored' if mirror else ''}"
        cost = network.forward_cost(len(data.samples))
        inputs: dict[str, str | bool] = {"precision": precision}
        needs: list[Stage | None]
        if self.is_view:
            self.kind = "scaled" if isinstance(network, Scaled) else "layers"
            inputs, needs, cost = {}, [network, *start_from], 0
        elif start_from:
            self.kind, needs = "toppass", [network, *start_from, data]
            cost *= start_from[0].split_point_search.share
        elif self.layers:
            if precision == "int8" and not activations_at:
                self.graph = Graph(network, layers=True)
            self.kind, needs = "pass", [network, activations_at, self.graph, data]
            inputs["mirror"] = mirror
        else:
            self.graph = Graph(network) if precision == "int8" else None
            self.kind, needs = "features", [network, self.graph, data]
        super().__init__(network.store, label, inputs, list(filter(None, needs)), cost)

    def continue_with(self, network: NetworkStage, *others: Features) -> Features:
        """Describe a derived network's features, starting from what this and `others` store."""
        return Features(network, self.data, self.precision, start_from=[self, *others])

    @property
    def codec(self) -> VectorCodec:
        return vector_codec(self.network.result.width, self.network.result.sparse)

    @property
    def parts(self) -> Sequence[int]:
        return self.network.parts

    @property
    def computed_in(self) -> str:
        if self.is_view:
            return self.start_from[0].computed_in
        return self.result.precision if self.precision in ("auto", "int8") else self.precision

    @property
    def shards(self) -> Shards:
        if not self.is_view:
            return super().shards
        stored = [stage.shards for stage in self.start_from]
        if isinstance(self.network, Scaled):
            scales = np.repeat(self.network.scales, self.start_from[0].parts)
            return ScaledShards.of_whole(stored[0], scales.astype(np.float32))
        return MultiLayerShards.of_views(stored, self.parts)

    def among(self, factors: Mapping[str, Sequence[float]]) -> Sequence[float]:
        if not (self.is_view and isinstance(self.network, Scaled)):
            return super().among(factors)
        # They were chosen for the unscaled features.
        pairs = zip(self.start_from[0].among(factors), self.network.scales, strict=True)
        return [factor / scale for factor, scale in pairs if scale]

    @property
    def split_point_search(self) -> SplitPointSearch:
        if not self.activations_at:
            raise ValueError(f"{self.kind} {self.label} stores no activations")
        return self.activations_at

    @property
    def split_point(self) -> SplitPoint:
        return self.split_point_search.split_point

    @property
    def activations(self) -> Shards:
        """The cached activations at the split point."""
        dtype = "float32" if self.result.has_scales else "float16"
        codec = ActivationCodec(ACTIVATIONS_COLUMN, self.split_point.shape, dtype)
        return replace(self.shards, codec=codec)

    @property
    def max_workers(self) -> int:
        return 1 if self.is_view else -(-len(self.data.samples) // self.data.codec.rows_per_shard)

    def estimate_seconds(self, units: int, rate: float) -> float:
        if self.is_view:
            return 0
        pretrained = _find_import(self)
        loading = _LOAD_SECONDS_A_WEIGHT * pretrained.size.parameters if pretrained else 0
        computing = self._new_share * count_multiply_adds(self) / rate
        return loading + (computing + super().estimate_seconds(units, rate)) / units

    @cached_property
    def _new_share(self) -> float:
        """The share of the images that no extraction of an earlier version of the data holds."""
        for images, positions in self.data.earlier(self.data.samples.table["content"].to_numpy()):
            if (self._folder_for(images) / MARKER).exists():
                return float(np.mean(positions < 0))
        return 1

    def _folder_for(self, images: Earlier) -> Location:
        return self.folder_with([*(need.key for need in self.needs[:-1]), images.folder.name])

    def run(self, plan: Plan) -> Extracted | None:
        if self.is_view:
            return None
        shards = self.start_from[0].activations if self.start_from else self.data.shards
        compute = Computation(
            start_at=self.start_from[0].split_point if self.start_from else None,
            layers=self.layers,
            activations_at=self.split_point if self.activations_at else None,
            mirror=self.mirror,
        )
        earlier, positions, precision = self._find_reusable()
        if precision == "int8":
            precision = self._prepare_int8(plan, earlier)
        graph = self.folder / INT8_FILE if precision == "int8" else None
        network = self.network
        setup = ExtractorSetup(network.folder, network.digest, plan.device, precision, graph)
        reader = replace(
            shards.without_decoding(), pieces=()
        )  # Each task is sent only its own pieces.
        extract = partial(
            extract_shards, setup, compute, reader, earlier, self.folder, plan.threads
        )
        ends = np.cumsum([piece.stop for piece in shards.pieces])
        parts = list(zip(shards.pieces, np.split(positions, ends[:-1]), strict=True))
        # Within a task, reading and writing overlap with the network. A CPU gains nothing by that.
        step = min(_SHARDS_PER_TASK, -(-len(parts) // plan.workers)) if plan.gpu else 1
        tasks = [parts[start : start + step] for start in range(0, len(parts), step)]
        # The slot's own process is warm, and a pool's actors would import torch anew.
        is_large = plan.workers > 1 or self.cost > POOL_COST
        if is_large and np.sum(positions < 0) > self.data.codec.rows_per_shard:
            outcomes = map_in_actors(tasks, extract, plan)
        else:
            outcomes = (run_remotely(plan, extract, task) for task in tasks)
        busy_seconds, has_scales = 0.0, False
        for number, written in enumerate(outcomes, start=1):
            self.checksums |= written.checksums
            has_scales |= written.has_scales
            busy_seconds += written.seconds * (1 if plan.gpu else plan.threads)
            self.fraction = ends[: number * step][-1] / shards.rows
            precision = written.precision or precision
            if number < len(tasks):
                plan.check_time()
        return Extracted(precision, busy_seconds, has_scales)

    def _prepare_int8(self, plan: Plan, earlier: Earlier | None) -> str:
        """Put an int8 graph into the folder, if it is accurate enough. Return the precision."""
        file = self.folder / INT8_FILE
        if earlier:
            (earlier.folder / INT8_FILE).share_with(file)
            return "int8"
        if plan.gpu or not self.graph:
            self.notes.append("int8 serves only a whole network on a CPU, and not its fine-tuning")
            return "auto"
        check = quantize(plan, self.graph, self.data, file)
        self.notes.append(check.verdict)
        if not check.accepted:
            file.remove()
        return "int8" if check.accepted else "auto"

    def _find_reusable(self) -> tuple[Earlier | None, np.ndarray, str]:
        """Find this extraction of an earlier version of the data.

        Return it, each row's position in it (-1 for a new row), and its precision.
        """
        contents = self.data.contents()
        for images, positions in [] if contents is None else self.data.earlier(contents):
            folder = self._folder_for(images)
            if not find_damaged_files(folder):
                precision = self._parse_result((folder / MARKER).read_json()["result"]).precision
                return replace(images, folder=folder), positions, precision
        return None, np.full(self.data.rows(), -1), self.precision


def count_multiply_adds(stage: Stage) -> float:
    """Convert a stage's cost to multiply-adds, by the pretrained network that it rests on."""
    if pretrained := _find_import(stage):
        return stage.cost * pretrained.size.multiply_adds / pretrained.forward_cost(1)
    return stage.cost * _SMALL_NETWORK_MULTIPLY_ADDS


def _find_import(stage: Stage) -> Import | None:
    return next((need for need in in_dependency_order([stage]) if isinstance(need, Import)), None)


def fuse_shards(features: Sequence[FeatureStage], normalize: bool) -> Shards:
    """Concatenate several networks' features of the same rows, as they are read."""
    width = sum(stage.codec.width for stage in features)
    return FusedShards.of_members([stage.shards for stage in features], width, normalize)


def stream_features(
    model: Representation, samples: Samples, precision: str, plan: Plan, graph: bytes | None = None
) -> Iterator[Part]:
    """Yield the images' ids and features, a batch at a time. `graph` is the model in int8.

    Each readable image is in exactly one part.
    """
    shared_graph = Shared.of(graph, plan) if graph else None
    setup = ExtractorSetup(Shared.of(model, plan), "", plan.device, precision, shared_graph)
    embed = partial(_embed_files, setup, samples.root, plan.threads)
    return map_in_actors(in_storage_order(samples.table, IMAGES_PER_TASK), embed, plan)


def _embed_files(setup: ExtractorSetup, root: Location, threads: int, rows: pa.Table) -> Part:
    return load_extractor(setup).of_files(root, rows, threads)
