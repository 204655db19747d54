"""Networks that are made from others with no data: read out, scaled, or averaged."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import safetensors.numpy

from univ_ray.keys import keyed
from univ_ray.models.spec import ModelSpec, NetworkSize, ReadOut, weights_file
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location


class Tapped(NetworkStage):
    """A network that is read out from several layers."""

    kind = "readout"

    def __init__(self, network: NetworkStage, readout: ReadOut) -> None:
        label = f"{network.label}, read out"
        super().__init__(network.store, label, keyed(readout), [network])
        self.network = network
        self.readout = readout
        self.view = network.view
        self.passes = network.passes * (1 + readout.flip)

    def run(self, plan: Plan) -> NetworkSize:
        return run_remotely(plan, _tap, self.network.folder, self.readout, self.folder)


class Scaled(NetworkStage):
    """A network whose parts are multiplied by `scales`. A part at zero is left out."""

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


class Mixed(NetworkStage):
    """A network whose weights lie `mix` of the way to the mean of its tuned copies.

    Part of the way keeps what tuning forgets (WiSE-FT: Wortsman et al., 2022).
    """

    kind = "mix"

    def __init__(self, start: NetworkStage, tuned: Sequence[NetworkStage], mix: float) -> None:
        label = f"{start.label}, tuned and mixed at {mix:.2g}"
        super().__init__(start.store, label, {"mix": mix}, [start, *tuned])
        self.start = start
        self.tuned = tuned
        self.mix = mix
        self.view = start.view

    def run(self, plan: Plan) -> NetworkSize:
        tuned = [network.folder for network in self.tuned]
        run_remotely(plan, _mix, self.start.folder, tuned, self.mix, self.folder)
        return self.start.result


def _tap(folder: Location, readout: ReadOut, out: Location) -> NetworkSize:
    from univ_ray.models.network import Network

    network = Network.load(folder)
    loses_weights = network.spec.projection
    network.read_out(readout)
    if loses_weights:
        network.save(out)
    else:
        weights_file(folder).share_with(weights_file(out))
        ModelSpec(networks=[network.spec]).write(out)
    return network.size()


def _mix(start: Location, tuned: list[Location], mix: float, out: Location) -> None:
    def weights(folder: Location) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(weights_file(folder).read_bytes())

    first = weights(start)
    mixed = dict(first)
    for own in map(weights, tuned):
        for name, value in own.items():
            if not np.array_equal(value, first[name]):
                mixed[name] = mixed[name] + mix / len(tuned) * (value - first[name])
    weights_file(out).write_bytes(safetensors.numpy.save(mixed))
    ModelSpec.read(start).write(out)
