"""Assembling a saved model from one-network models and the classifiers fitted on their features."""

import re
from collections.abc import Mapping, Sequence

from univ_ray.data.pixel_scale import PixelScale
from univ_ray.errors import InputError
from univ_ray.models.spec import ModelSpec, Reading, probe_file, weights_file
from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location

MODEL_FILE = re.compile(
    r"model\.json|int8\.onnx|(space|training-images|(network|probe)-\d+)\.safetensors"
)
Probes = Mapping[str, tuple[Location, Reading]]  # by target: a classifier's file


def save_model(
    folder: Location,
    networks: Sequence[Location],
    normalize: bool,
    probes: Probes,
    attachments: Sequence[Location] = (),
    pixel_scale: PixelScale | None = None,
) -> None:
    """Write the fusion of `networks`, with its classifiers, into a new folder."""
    folder.mkdir()
    for index, network in enumerate(networks):
        weights_file(network).share_with(weights_file(folder, index))
    for index, (file, _) in enumerate(probes.values()):
        file.share_with(probe_file(folder, index))
    for file in attachments:
        file.share_with(folder / file.name)
    ModelSpec(
        networks=[ModelSpec.read(network).networks[0] for network in networks],
        normalize=normalize,
        pixel_scale=pixel_scale,
        probes=list(probes),
        readings={target: reading for target, (_, reading) in probes.items()},
    ).write(folder)


def saved_probes(folder: Location) -> Probes:
    """List the classifiers of the model in a folder. Without a model, there are none."""
    if not (spec := _spec_in(folder)):
        return {}
    files = {target: probe_file(folder, index) for index, target in enumerate(spec.probes)}
    present = ((target, file) for target, file in files.items() if file.exists())
    return {target: (file, spec.readings.get(target, Reading())) for target, file in present}


def has_networks(folder: Location, networks: Sequence[Location], normalize: bool) -> bool:
    """Say whether the model in a folder computes the same features as the fusion of `networks`."""
    spec = _spec_in(folder)
    wanted = [ModelSpec.read(network).networks[0] for network in networks]
    if not spec or (spec.networks, spec.normalize) != (wanted, normalize):
        return False
    pairs = ((weights_file(folder, i), weights_file(network)) for i, network in enumerate(networks))
    return all(saved.exists() and checksum(saved) == checksum(new) for saved, new in pairs)


def _spec_in(folder: Location) -> ModelSpec | None:
    try:
        return ModelSpec.read(folder)
    except InputError:
        return None
