"""Weights that several logged models use, and that only one of them holds on the server.

The others have a file that gives their URIs, and download them as they are loaded.
"""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from univ_ray.errors import InputError, cause_of, check_format
from univ_ray.storage import Location

_LISTING = "shared-files.json"
_FORMAT = 1


def list_shared_files(folder: Location, uris: Mapping[str, str]) -> None:
    """Record, by name, where the files are that a saved model's folder lacks."""
    (folder / _LISTING).write_json({"format": _FORMAT, "files": uris})


def gather_files(folder: str) -> str:
    """Return a folder with all of a logged model's files: this one, or a temporary copy."""
    listing = (file := Location.of(folder) / _LISTING).read_json()
    if not listing:
        return folder
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    check_format(listing.get("format"), _FORMAT, file)
    scratch = tempfile.mkdtemp()  # A served model's own folder is often read-only.
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    whole = Path(scratch, "model")
    Location.of(folder).copy_to(Location.of(whole))
    for name, uri in listing["files"].items():
        try:
            downloaded = download_artifacts(uri, dst_path=scratch)
        except (MlflowException, OSError) as error:
            raise InputError(
                f"{folder}: its weights are at {uri}, which cannot be read ({cause_of(error)}). "
                "Set MLFLOW_TRACKING_URI to the server on which it was logged."
            ) from error
        Path(downloaded).replace(whole / Path(name).name)
    return str(whole)
