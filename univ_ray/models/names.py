"""How users name a representation: a folder, a model, a descriptor, or several joined by `+`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from univ_ray.data.contents import scan_files
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError, some
from univ_ray.keys import key_values
from univ_ray.models.checkpoints import (
    hash_file,
    is_model_folder,
    looks_like_path,
    refuse_other_weights,
)
from univ_ray.models.descriptors.options import parse_descriptor, vocabulary_images
from univ_ray.models.libraries import find_checkpoint, find_commit
from univ_ray.models.recommended import resolve_model
from univ_ray.models.spec import ModelSpec, NetworkSpec, split_size, weights_file, which_model
from univ_ray.storage import Location, digest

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
        if options := parse_descriptor(self.name):
            images = vocabulary_images(self.name, options, self.images)
            known = images if "content" in images.table.column_names else scan_files(images)
            seen = [known.table["content"].to_pylist(), key_values(images.pixel_scale)]
            return key_values(options.model_copy(update={"on": None})) | {"images": digest(seen)}
        if not is_saved_model(self.name):
            return identify(self.name)
        where = Location.of(self.name)
        weights = hash_file(weights_file(where, self.index).required())
        spec = key_values(ModelSpec.read(where).networks[self.index])
        return {"weights": weights, **spec} | ({"headless": True} if self.headless else {})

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


def identify(name: str) -> dict[str, Any]:
    """Give what a pretrained model's weights depend on: a folder's content, or a Hub commit.

    It takes image models and text encoders, but neither our saved models nor descriptors.
    """
    bare, size = split_size(name)
    if checkpoint := find_checkpoint(bare):
        return checkpoint.identity() | {"size": size}
    if commit := find_commit(bare):
        return {"name": name, "commit": commit}
    return {"name": name, "files": []}  # The name fixes the file, as for torchvision's models.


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
    """Split a fusion's name. The output folder of `fit` stands for its recommended model."""
    whole = "+" not in name or Location.of(name).exists()
    parts = [name] if whole else [part.strip() for part in name.split("+")]
    return [resolve_model(part) for part in parts]


def is_saved_model(name: str) -> bool:
    """Say whether it is a folder of ours, and not something for a model library to resolve."""
    if parse_descriptor(name):
        return False
    where = Location.of(name)
    if (where / "model.json").exists():
        return True
    bare, size = split_size(name)
    if is_model_folder(bare):
        return False
    if size and (Location.of(bare) / "model.json").exists():
        raise InputError(f"{name}: a saved model keeps its input size. Leave out @{size}.")
    refuse_other_weights(bare)
    if looks_like_path(name) or (where.exists() and "/" in name) or (where / "models").exists():
        raise InputError(f"{where}: no model.json there. {which_model(where)}")
    return False
