"""Finding the images that a table of captions or boxes speaks of."""

import re
from collections.abc import Callable, Iterable
from urllib.parse import unquote

from univ_ray.data.images import is_image_name
from univ_ray.data.samples import stem
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

IMAGE_TITLES = {"image", "imagename", "imageid", "id", "file", "filename", "filepath", "path"}


def path_in(cell: str) -> str:
    """Return the path that a cell gives, with forward slashes. It may be a `file://` address."""
    if address := re.fullmatch(r"file:(?://[^/]*)?(/.*)", cell, re.IGNORECASE):
        cell = unquote(address[1])
    return cell.replace("\\", "/")


def make_image_lookup(ids: Iterable[str], table: Location) -> Callable[[str], str | None]:
    """Build a look-up from a path or a file name, with or without its suffix, to the image's id."""
    by_name: dict[str, list[str]] = {}
    for image in ids:
        for key in {stem(image).casefold(), image.rpartition("/")[2].casefold()}:
            by_name.setdefault(key, []).append(image)

    def find(cell: str) -> str | None:
        name = path_in(cell).removeprefix("./")
        last = name.rpartition("/")[2].casefold()
        # An id may lack the suffix too; another suffix is another image.
        matches = by_name.get(last) or [
            image for image in by_name.get(stem(last), ()) if not is_image_name(image)
        ]
        if name in matches:
            return name
        if "/" in name:
            folder = f"/{name.rpartition('/')[0]}".casefold()
            folders = ((image, f"/{image}".rpartition("/")[0].casefold()) for image in matches)
            matches = [image for image, at in folders if at.endswith(folder) or folder.endswith(at)]
        if len(matches) > 1:
            raise InputError(f"{table}: {name!r} could be any of {some(matches)}. Add its folder.")
        return next(iter(matches), None)

    return find
