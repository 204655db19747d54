"""The models that a job is given by name, as stages."""

from collections.abc import Sequence
from pathlib import Path

from univ_ray.data.named import short_names
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.jobs.comparison import Model, stage_store
from univ_ray.jobs.settings import JobSettings
from univ_ray.models.names import is_saved_model, members, resolve
from univ_ray.models.stages import Composed, Import, NetworkStage
from univ_ray.storage import Location


def model_names(models: Sequence[str], settings: JobSettings) -> dict[str, str]:
    """Give each model a short name: a folder's last part, or a fusion's members joined by `+`."""
    parts = list(dict.fromkeys(part for model in models for part in members(model)))
    folders = [part for part in parts if is_saved_model(part) or Location.of(part).is_dir()]
    written = Path(str(Location.of(settings.out) / "models"))
    for folder in folders:
        if Path(str(Location.of(folder))).resolve().is_relative_to(written.resolve()):
            raise InputError(f"{folder}: this job would write over it. Choose another --out.")
    short = dict(zip(folders, short_names(folders), strict=True))
    names = [
        short.get(fused[0], fused[0])
        if len(fused) == 1
        else "+".join(short.get(part) or part.rpartition("/")[2] for part in fused)
        for fused in map(members, models)
    ]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two models are both called {twice[0]!r}. Remove or rename one.")
    return dict(zip(models, names, strict=True))


def import_model(name: str, settings: JobSettings, images: Samples) -> Model:
    """Plan a model's import. A descriptor that names no data learns its vocabulary on `images`."""
    networks, normalize = resolve(name, images)
    return Model([Import(stage_store(settings), network) for network in networks], normalize)


def as_one_network(model: Model) -> NetworkStage:
    """Compose the model's networks into one, which a head can be put on."""
    if len(model.networks) == 1 and not model.normalize:
        return model.networks[0]
    return Composed(model.networks, config={"normalize": model.normalize})


def describe_model(model: Model) -> str:
    specs = (network.spec for network in model.networks if isinstance(network, Import))
    return "; ".join(dict.fromkeys(f"{spec.backbone} at {spec.view.size} pixels" for spec in specs))
