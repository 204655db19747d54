"""Finding the images that a table of captions or boxes speaks of."""

from collections.abc import Callable, Iterable

from univ_ray.data.images import is_image_name
from univ_ray.data.samples import stem
from univ_ray.errors import InputError, some
from univ_ray.storage import Location

IMAGE_TITLES = {"image", "imagename", "imageid", "id", "file", "filename", "filepath", "path"}


def finder(ids: Iterable[str], table: Location) -> Callable[[str], str | None]:
    """Build a look-up from a path or a file name, with or without its suffix, to the image's id."""
    by_stem: dict[str, list[str]] = {}
    for one in ids:
        for key in {stem(one).casefold(), one.rpartition("/")[2].casefold()}:
            by_stem.setdefault(key, []).append(one)

    def find(name: str) -> str | None:
        name = name.replace("\\", "/").removeprefix("./")
        last = name.rpartition("/")[2].casefold()
        # An id may lack the suffix too; another suffix is another image.
        found = by_stem.get(last) or [
            one for one in by_stem.get(stem(last), ()) if not is_image_name(one)
        ]
        if name in found:
            return name
        if "/" in name:
            folder = f"/{name.rpartition('/')[0]}".casefold()
            own = ((one, f"/{one}".rpartition("/")[0].casefold()) for one in found)
            found = [one for one, at in own if at.endswith(folder) or folder.endswith(at)]
        if len(found) > 1:
            raise InputError(f"{table}: {name!r} could be any of {some(found)}. Add its folder.")
        return next(iter(found), None)

    return find
