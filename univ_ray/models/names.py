"""How users name a representation: a folder, a model, a descriptor, or several joined by `+`."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from univ_ray.data.contents import scanned
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError, some
from univ_ray.keys import keyed
from univ_ray.models.descriptors.options import descriptor_named, vocabulary_images
from univ_ray.models.spec import ModelSpec, NetworkSpec, sized, weights_file, which_model
from univ_ray.storage import Location, digest, stamps

if TYPE_CHECKING:
    from univ_ray.models.network import Network


@dataclass(frozen=True)
class NamedNetwork:
    """One network of a saved model, a library's pretrained model, or a descriptor."""

    name: str
    index: int = 0
    images: Samples | None = None  # for a descriptor that names no data set to learn from
    headless: bool = False  # only what lies under a saved network's head

    def identity(self) -> dict[str, Any]:
        """Give all that its weights depend on."""
        if options := descriptor_named(self.name):
            images = vocabulary_images(self.name, options, self.images)
            known = images if "content" in images.table.column_names else scanned(images)
            seen = [known.table["content"].to_pylist(), images.pixel_max]
            return keyed(options.model_copy(update={"on": None})) | {"images": digest(seen)}
        if not is_saved_model(self.name):
            bare, size = sized(self.name)
            if not (folder := Location.of(bare)).is_dir():
                return {"name": self.name, "files": []}
            files = (folder / info.base_name for info in folder.entries() if info.is_file)
            return {"files": {file.name: _sha256(file) for file in files}, "size": size}
        where = Location.of(self.name)
        weights = _sha256(weights_file(where, self.index).required())
        spec = keyed(ModelSpec.read(where).networks[self.index])
        return {"weights": weights, **spec} | ({"headless": True} if self.headless else {})

    def released_identity(self) -> dict[str, Any] | None:
        """Give what version 0.1.0 keyed it by, where that went by the files' dates."""
        if options := descriptor_named(self.name):
            images = vocabulary_images(self.name, options, self.images)
            seen = images.table.select(["file", "stamp", "part"]).to_pydict()
            return keyed(options.model_copy(update={"on": None})) | {"images": digest(seen)}
        if is_saved_model(self.name) or not Location.of(sized(self.name)[0]).is_dir():
            return None
        return {"name": self.name, "files": stamps(self.name)}

    def spec(self) -> NetworkSpec:
        """Describe it as model.json would, without fetching or learning its weights."""
        if is_saved_model(self.name):
            spec = ModelSpec.read(Location.of(self.name)).networks[self.index]
            return spec.members[0] if self.headless else spec
        from univ_ray.models.pretrained import describe

        return NetworkSpec.model_validate_json(describe(self.name).model_dump_json())

    def load(self) -> Network:
        from univ_ray.models.devices import not_finite
        from univ_ray.models.network import Network
        from univ_ray.models.pretrained import fetch

        if is_saved_model(self.name):
            network = Network.load(Location.of(self.name), self.index)
        else:
            network = fetch(self.name, self.images)
        if faulty := not_finite(network):
            raise InputError(
                f"{self.name}: its weights {some(faulty, 3)} are not finite. It is damaged, or its "
                "training diverged: fetch or train it again."
            )
        return cast(Network, network.backbone.base) if self.headless else network


def resolve(name: str, images: Samples | None = None) -> tuple[list[NamedNetwork], bool]:
    """List the networks that a name stands for, and say whether their features are normalised."""
    networks = []
    normalize = len(members(name)) > 1
    for part in members(name):
        spec = ModelSpec.of_networks(Location.of(part)) if is_saved_model(part) else None
        count = len(spec.networks) if spec else 1
        networks += [NamedNetwork(part, index, images) for index in range(count)]
        normalize |= bool(spec and spec.normalize)
    return networks, normalize


def members(name: str) -> list[str]:
    whole = "+" not in name or Location.of(name).exists()
    return [name] if whole else [part.strip() for part in name.split("+")]


def is_saved_model(name: str) -> bool:
    """Say whether it is a folder of ours, and not something for a model library to resolve."""
    if descriptor_named(name):
        return False
    where = Location.of(name)
    if (where / "model.json").exists():
        return True
    if (Location.of(sized(name)[0]) / "config.json").exists():  # saved by transformers
        return False
    looks_like_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    if looks_like_path or (where.exists() and "/" in name) or (where / "models").exists():
        raise InputError(f"{where}: no model.json there. {which_model(where)}")
    return False


def _sha256(file: Location) -> str:
    with file.open() as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
