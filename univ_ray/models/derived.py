"""Stages that need a network and no data: its variants, its split point and its ONNX graph."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np
import safetensors.numpy

from univ_ray.errors import InputError
from univ_ray.keys import key_values
from univ_ray.models.feature_shards import ExtractorSetup, load_extractor
from univ_ray.models.spec import (
    EVERY_LAYER,
    ModelSpec,
    NetworkSize,
    NetworkSpec,
    ReadOut,
    SplitPoint,
    weights_file,
)
from univ_ray.models.stages import Import, NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.runtime.stages import Stage
from univ_ray.storage import Location

_EXPORT_SECONDS = 10


class MultiLayer(NetworkStage):
    """A network whose features are concatenated from several of its layers."""

    kind = "readout"

    def __init__(self, network: NetworkStage, readout: ReadOut) -> None:
        label = f"{network.label}, multi-layer"
        super().__init__(network.store, label, key_values(readout), [network])
        self.network = network
        self.readout = readout
        self.view = network.view
        self.passes = network.passes * (1 + readout.flip)

    def run(self, plan: Plan) -> NetworkSize:
        start, readout = self.network, self.readout
        (spec,) = ModelSpec.read(start.folder).networks
        if spec.projection:
            return run_remotely(plan, _save_without_projection, start.folder, readout, self.folder)
        setup = ExtractorSetup(start.folder, start.digest, "cpu", "auto", None)
        parts = run_remotely(plan, _measure_parts, setup, readout)
        weights_file(start.folder).share_with(weights_file(self.folder))
        changed = spec.model_copy(update={"readout": readout, "scales": None})
        ModelSpec(networks=[changed]).write(self.folder)
        size = start.result
        a_view = size.multiply_adds // (2 if spec.readout and spec.readout.flip else 1)
        return NetworkSize(
            width=sum(parts),
            parameters=size.parameters,
            multiply_adds=a_view * (1 + readout.flip),
            sparse=size.sparse,
            parts=parts,
        )


class Scaled(NetworkStage):
    """A network whose layers' features are multiplied by `scales`. A zero drops the layer."""

    kind = "scale"
    on_driver = True

    def __init__(self, network: NetworkStage, scales: Sequence[float]) -> None:
        super().__init__(network.store, network.label, {"scales": scales}, [network])
        self.network = network
        self.scales = scales
        self.view = network.view
        self.passes = network.passes

    def run(self, plan: Plan) -> NetworkSize:
        (spec,) = ModelSpec.read(self.network.folder).networks
        weights_file(self.network.folder).share_with(weights_file(self.folder))
        scaled = spec.model_copy(update={"scales": tuple(self.scales)})
        ModelSpec(networks=[scaled]).write(self.folder)
        parts = tuple(itertools.compress(self.network.parts, self.scales))
        return replace(self.network.result, width=sum(parts), parts=parts)


class Interpolated(NetworkStage):
    """A network whose weights lie `mix` of the way from `start` to its fine-tuned copies' mean.

    Stopping part of the way keeps what fine-tuning forgets (WiSE-FT: Wortsman et al., 2022).
    """

    kind = "mix"

    def __init__(self, start: NetworkStage, tuned: Sequence[NetworkStage], mix: float) -> None:
        label = f"{start.label}, fine-tuned and interpolated at {mix:.2g}"
        super().__init__(start.store, label, {"mix": mix}, [start, *tuned])
        self.start = start
        self.tuned = tuned
        self.mix = mix
        self.view = start.view

    def run(self, plan: Plan) -> NetworkSize:
        tuned = [network.folder for network in self.tuned]
        run_remotely(plan, interpolate_weights, self.start.folder, tuned, self.mix, self.folder)
        return self.start.result


class SplitPointSearch(Stage[SplitPoint | None]):
    """Finds where to split a network so that its top blocks have about `share` of its work."""

    kind = "cut"
    on_driver = True

    def __init__(self, network: Import, share: float) -> None:
        super().__init__(network.store, network.label, {"share": share}, [network])
        self.network = network
        self.share = share

    @property
    def split_point(self) -> SplitPoint:
        """The result, for a caller that cannot do without one."""
        if not self.result:
            raise InputError(
                f"{self.label}: its top blocks cannot run alone. Fine-tune all of it instead."
            )
        return self.result

    def preview(self) -> SplitPoint | None:
        """Return the result. Before the stage has run, as in a dry run, use random weights."""
        if self.done:
            return self.result
        return _find_without_weights(self.network.spec.model_dump_json(), self.share)

    def run(self, plan: Plan) -> SplitPoint | None:
        from univ_ray.models.extractor import load_quickly
        from univ_ray.models.split_point import find_split_point

        return find_split_point(load_quickly(self.network.folder), self.share)


class Graph(Stage[None]):
    """A network as ONNX, exported once for all the data sets.

    With `layers`, it gives every layer's pooled output, in the form of `join_layers`.
    """

    kind = "graph"

    def __init__(self, network: NetworkStage, layers: bool = False) -> None:
        inputs = {"layers": True} if layers else {}
        super().__init__(network.store, network.label, inputs, [network])
        self.layers = layers
        self.network = network
        self.file = self.folder / "fp32.onnx"

    def estimate_seconds(self, units: int, rate: float) -> float:
        return _EXPORT_SECONDS

    def run(self, plan: Plan) -> None:
        run_remotely(plan, _export_graph, self.network.folder, self.layers, self.file)


def interpolate_weights(start: Location, tuned: list[Location], mix: float, out: Location) -> None:
    """Save the network that lies `mix` of the way from `start` to the mean of `tuned`."""

    def read_weights(folder: Location) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(weights_file(folder).read_bytes())

    initial = read_weights(start)
    result = dict(initial)
    for weights in map(read_weights, tuned):
        for name, value in weights.items():
            if not np.array_equal(value, initial[name]):
                result[name] = result[name] + mix / len(tuned) * (value - initial[name])
    weights_file(out).write_bytes(safetensors.numpy.save(result))
    ModelSpec.read(start).write(out)


def _save_without_projection(folder: Location, readout: ReadOut, out: Location) -> NetworkSize:
    from univ_ray.models.extractor import load_quickly

    network = load_quickly(folder, readout)
    network.save(out)
    return network.size()


def _measure_parts(setup: ExtractorSetup, readout: ReadOut) -> tuple[int, ...]:
    """Find the widths of a read-out's parts. An extraction has usually left the network loaded."""
    import torch

    from univ_ray.models.devices import autocast

    extractor = load_extractor(setup, readout.model_copy(update={"flip": False}))
    with autocast(torch.device("cpu"), extractor.precision):
        return extractor.model.networks[0].part_widths()


@cache
def _find_without_weights(spec: str, share: float) -> SplitPoint | None:
    from univ_ray.models.network import Network
    from univ_ray.models.split_point import find_split_point

    return find_split_point(Network(NetworkSpec.model_validate_json(spec)), share)


def _export_graph(folder: Location, layers: bool, out: Location) -> None:
    from univ_ray.models.extractor import join_layers
    from univ_ray.models.network import Network
    from univ_ray.models.onnx import as_graph
    from univ_ray.models.representation import Representation

    network = Network.load(folder)
    if layers:
        network.read_out(EVERY_LAYER)
        vars(network)["forward"] = lambda images: join_layers(network.raw_parts(images))
    out.write_bytes(as_graph(Representation([network], normalize=False)))
