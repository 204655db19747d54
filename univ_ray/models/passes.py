"""Feature extraction that runs a network's trunk once, for all its read-outs and tuned tops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from univ_ray.data.ingest import Ingest
from univ_ray.data.shards import ArrayCodec, Piece, ScaledShards, Shards, VectorCodec
from univ_ray.errors import InputError
from univ_ray.models.derived import Scaled, Tapped
from univ_ray.models.features import Computation, Features, FeatureStage
from univ_ray.models.spec import EVERY_LAYER, Cut, NetworkSpec
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.stages import Stage

if TYPE_CHECKING:
    from univ_ray.models.extractor import Extractor


class Cutting(Stage[Cut | None]):
    """Finds where a network's top, with about `share` of its work, can be cut from its trunk."""

    kind = "cut"
    on_driver = True

    def __init__(self, network: Import, share: float) -> None:
        super().__init__(network.store, network.label, {"share": share}, [network])
        self.network = network
        self.share = share

    @property
    def cut(self) -> Cut:
        if not self.result:
            raise InputError(f"{self.label}: its top cannot run alone. Tune all of it instead.")
        return self.result

    def found(self) -> Cut | None:
        """Give the cut. Before the stage has run, as in a dry run, find it without the weights."""
        if self.done:
            return self.result
        return _cut_without_weights(self.network.spec.model_dump_json(), self.share)

    def run(self, plan: Plan) -> Cut | None:
        from univ_ray.models.network import Network
        from univ_ray.models.trunk import find_cut

        return find_cut(Network.load(self.network.folder), self.share)


@cache
def _cut_without_weights(spec: str, share: float) -> Cut | None:
    from univ_ray.models.network import Network
    from univ_ray.models.trunk import find_cut

    return find_cut(Network(NetworkSpec.model_validate_json(spec)), share)


class WholePass(Features):
    """A network's features, with its layers' means and, given a cut, its trunk's output."""

    kind = "pass"

    def __init__(
        self,
        network: NetworkStage,
        data: Ingest,
        precision: str,
        cutting: Cutting | None = None,
        mirror: bool = False,
    ) -> None:
        super().__init__(network, data, precision, [cutting] if cutting else [], mirror=mirror)
        self.label += ", mirrored" * mirror
        self.cutting = cutting
        self.mirror = mirror

    @property
    def cut(self) -> Cut:
        assert self.cutting
        return self.cutting.cut

    @property
    def maps(self) -> Shards:
        """The trunk's output."""
        return replace(self.shards, codec=ArrayCodec("maps", self.cut.shape, "float16"))

    def work(self) -> tuple[Shards, Computation]:
        return self.data.shards, _LayerByLayer(self.cut if self.cutting else None, self.mirror)


class TopPass(Features):
    """The features of a network whose trunk is that of an earlier pass. Only its top runs."""

    kind = "toppass"

    def __init__(self, network: NetworkStage, trunk: WholePass) -> None:
        super().__init__(network, trunk.data, trunk.precision, [trunk])
        assert trunk.cutting
        self.cost *= trunk.cutting.share
        self.trunk = trunk

    def work(self) -> tuple[Shards, Computation]:
        return self.trunk.maps, _FromMaps(self.trunk.cut)


class EveryLayer(FeatureStage):
    """The features of a network that is read out from every layer, from its passes."""

    kind = "layers"
    is_view = True

    def __init__(self, passes: Sequence[WholePass]) -> None:
        """`passes` is the plain one and, to average with it, the mirrored one."""
        readout = EVERY_LAYER.model_copy(update={"flip": len(passes) > 1})
        self.network = Tapped(passes[0].network, readout)
        self.passes = passes
        self.data = passes[0].data
        super().__init__(self.data.store, passes[0].label, {}, [self.network, *passes])

    @property
    def computed_in(self) -> str:
        return self.passes[0].computed_in

    @property
    def codec(self) -> VectorCodec:
        return VectorCodec(self.network.result.width)

    @property
    def parts(self) -> Sequence[int]:
        return self.network.parts

    @property
    def shards(self) -> Shards:
        codec = ArrayCodec("layers", (self.codec.width,), "float32")
        raw = tuple(replace(one.shards, codec=codec) for one in self.passes)
        return _ReadOutShards(raw[0].folder, self.codec, raw[0].pieces, raw, tuple(self.parts))

    def run(self, plan: Plan) -> None:
        return None


class ScaledFeatures(FeatureStage):
    """The features of a network whose parts are scaled, from those of the unscaled one."""

    kind = "scaled"
    is_view = True
    on_driver = True
    network: Scaled

    def __init__(self, whole: FeatureStage, scales: Sequence[float]) -> None:
        self.network = Scaled(whole.network, scales)
        self.whole = whole
        self.data = whole.data
        super().__init__(whole.store, whole.label, {}, [self.network, whole])

    @property
    def computed_in(self) -> str:
        return self.whole.computed_in

    @property
    def codec(self) -> VectorCodec:
        return VectorCodec(self.network.result.width)

    @property
    def parts(self) -> Sequence[int]:
        return self.network.parts

    @property
    def shards(self) -> Shards:
        factors = np.repeat(self.network.scales, self.whole.parts).astype(np.float32)
        return ScaledShards.of_whole(self.whole.shards, factors)

    def among(self, factors: Mapping[str, Sequence[float]]) -> Sequence[float]:
        pairs = zip(self.whole.among(factors), self.network.scales, strict=True)
        return [factor / scale for factor, scale in pairs if scale]

    def run(self, plan: Plan) -> None:
        return None


@dataclass(frozen=True)
class _ReadOutShards(Shards):
    views: tuple[Shards, ...]
    parts: tuple[int, ...]

    def read(self, piece: Piece) -> tuple[pa.Table, np.ndarray]:
        rows, views = zip(*(view.read(piece) for view in self.views), strict=True)
        features = np.sum(views, axis=0)
        for part in np.split(features, np.cumsum(self.parts[:-1]), axis=1):
            part /= np.linalg.norm(part, axis=1, keepdims=True).clip(min=1e-12)
        return rows[0], features


class _LayerByLayer(Computation):
    readout = EVERY_LAYER

    def __init__(self, cut: Cut | None, mirror: bool) -> None:
        self.cut = cut
        self.mirror = mirror
        self.columns = ("features", "layers", "maps") if cut else ("features", "layers")

    def __call__(self, extractor: Extractor, contents: np.ndarray) -> list[pa.Array]:
        features, *others = extractor.layer_by_layer(contents, self.cut, self.mirror)
        return [VectorCodec.encode(features), *map(ArrayCodec.encode, others)]


class _FromMaps(Computation):
    def __init__(self, cut: Cut) -> None:
        self.cut = cut

    def __call__(self, extractor: Extractor, contents: np.ndarray) -> list[pa.Array]:
        return [VectorCodec.encode(extractor.of_maps(contents, self.cut))]
