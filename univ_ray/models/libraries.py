"""Which library a pretrained model's name belongs to, and which commit of the Hub it stands for."""

import contextlib
from importlib.metadata import version

from univ_ray.errors import InputError
from univ_ray.models.checkpoints import Checkpoint, explain_failure, is_model_folder
from univ_ray.models.hub import NotOnTheHubError, find_snapshot
from univ_ray.storage import Location, digest, user_cache


def find_checkpoint(name: str) -> Checkpoint | None:
    """Open a folder or a Hub repository. Return None for a name in timm's or torchvision's list."""
    if is_model_folder(name):
        if "/" not in name and (listed := _look_up(name)["backbone"]):
            raise InputError(
                f"{name}: both a folder here and a pretrained model. Write ./{name} or {listed}."
            )
        return Checkpoint.find(name)
    if name.rpartition("/")[0] in ("", "timm", "torchvision"):
        return None
    return Checkpoint.find(name.removeprefix("transformers/").removeprefix("hf-hub:"))


def find_commit(name: str) -> str | None:
    """Give a Hub model's commit.

    A model from elsewhere has none. Nor has a timm model that is out of reach: a job with it can
    still be planned, and loading it gives the cause.
    """
    if checkpoint := find_checkpoint(name):
        return checkpoint.commit
    if not name.startswith("torchvision/") and (repo := _look_up(name)["repo"]):
        with contextlib.suppress(NotOnTheHubError):
            return find_snapshot(repo).commit
    return None


def _look_up(name: str) -> dict[str, str | None]:
    """Find a name's `backbone` in timm or torchvision and, if timm has it there, its Hub `repo`.

    The answer is kept in the user's cache, since importing timm would slow a cached rerun by
    seconds.
    """
    key = digest([name, version("timm"), version("torchvision")])
    file = Location.of(user_cache()) / "model-names" / f"{key}.json"
    with contextlib.suppress(OSError):
        if entry := file.read_json():
            return entry
    from univ_ray.models.backbones import qualified_name
    from univ_ray.models.timm_models import hub_repo

    entry = {"backbone": None, "repo": None}
    with contextlib.suppress(InputError), explain_failure(name):  # `describe` gives the cause.
        entry["backbone"] = backbone = qualified_name(name)
        if backbone.startswith("timm/"):
            entry["repo"] = hub_repo(backbone.removeprefix("timm/"))
    with contextlib.suppress(OSError):  # a read-only home
        file.parent.mkdir()
        file.write_json(entry)
    return entry
