"""Writing a job's model over an earlier one, so that no failure and no narrower run loses any."""

import re
from collections.abc import Mapping, Sequence

from univ_ray.errors import InputError
from univ_ray.models.spec import ModelSpec, Reading, probe_file, weights_file
from univ_ray.runtime.checksums import checksum
from univ_ray.storage import Location

_OURS = re.compile(r"(space|(network|probe)-\d+)\.safetensors")
Probes = Mapping[str, tuple[Location, Reading]]  # by target: a classifier's file


def save_model(
    folder: Location,
    networks: Sequence[Location],
    normalize: bool,
    probes: Probes,
    attachments: Sequence[Location] = (),
    pixel_max: float | None = None,
) -> list[str]:
    """Write the fusion of one-network models, with the probes that were fitted on it.

    An earlier model's other probes stay if its networks are the same. If not, they no longer fit:
    their targets are returned.
    """
    specs = [ModelSpec.read(network).networks[0] for network in networks]
    weights = [weights_file(network) for network in networks]
    spec = ModelSpec(networks=specs, normalize=normalize, pixel_max=pixel_max)
    earlier, fits = _earlier_probes(folder, spec, weights)
    probes = {**earlier, **probes} if fits else probes
    readings = {target: reading for target, (_, reading) in probes.items()}

    unfinished = folder / ".partial"
    unfinished.mkdir()
    try:
        for index, file in enumerate(weights):
            file.share_with(weights_file(unfinished, index))
        for index, (file, _) in enumerate(probes.values()):
            file.share_with(probe_file(unfinished, index))
        for file in attachments:
            file.share_with(unfinished / file.name)
        spec.model_copy(update={"probes": list(probes), "readings": readings}).write(unfinished)
        names = [file.name for file in unfinished.children()]
        for name in sorted(names, key=lambda name: name == "model.json"):
            folder.fs.move((unfinished / name).path, (folder / name).path)
    finally:
        unfinished.remove_dir()
    for file in folder.children():  # What the user put here stays.
        if _OURS.fullmatch(file.name) and file.name not in names:
            file.remove()
    return [target for target in earlier if target not in probes]


def _earlier_probes(
    folder: Location, spec: ModelSpec, weights: Sequence[Location]
) -> tuple[Probes, bool]:
    """List the probes in the folder, and tell whether they were fitted on these networks."""
    try:
        old = ModelSpec.read(folder)
    except InputError:
        return {}, False
    files = {target: probe_file(folder, index) for index, target in enumerate(old.probes)}
    present = ((target, file) for target, file in files.items() if file.exists())
    probes = {target: (file, old.readings.get(target, Reading())) for target, file in present}
    pairs = ((weights_file(folder, index), new) for index, new in enumerate(weights))
    fits = (old.networks, old.normalize) == (spec.networks, spec.normalize) and all(
        stored.exists() and checksum(stored) == checksum(new) for stored, new in pairs
    )
    return probes, fits
