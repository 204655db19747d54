"""A table of boxes: regions of images, in pixels."""

from collections.abc import Iterable

from univ_ray.data.references import IMAGE_TITLES, make_image_lookup
from univ_ray.data.tables import is_number, named_columns, number_in, read_rows
from univ_ray.errors import InputError
from univ_ray.storage import Location

MAX_BOXES = 100  # for one image
Box = tuple[float, float, float, float]  # left, top, right, bottom

_TITLES = {
    "image": IMAGE_TITLES,
    "left": {"left", "xmin", "x"},
    "top": {"top", "ymin", "y"},
    "right": {"right", "xmax"},
    "bottom": {"bottom", "ymax"},
    "width": {"width", "w"},
    "height": {"height", "h"},
}


def read_boxes(file: Location, ids: Iterable[str]) -> dict[str, list[Box]]:
    """Read the boxes, by image id. Rows for other images are passed over."""
    rows = named_columns(read_rows(file), _TITLES, file)
    find = make_image_lookup(ids, file)
    given = rows[0][1] if rows else {}
    # Beside two corners, a width and a height are usually the whole image's.
    far = ("right", "bottom") if "right" in given else ("width", "height")
    if not {"top", *far} <= given.keys():
        raise InputError(
            f"{file}: boxes need a header of image,left,top,right,bottom or image,x,y,width,height."
        )
    boxes: dict[str, list[Box]] = {}
    for line, cells in rows:
        texts = [cells[name] for name in ("left", "top", *far)]
        left, top, right, bottom = (number_in(t) if is_number(t) else float("nan") for t in texts)
        if "width" in far:
            right, bottom = left + right, top + bottom
        if not (right - left > 1 and bottom - top > 1):
            raise InputError(f"{file}, line {line}: {texts} is not a box. Give it in pixels.")
        if image := find(cells["image"]):
            boxes.setdefault(image, []).append((left, top, right, bottom))
            if len(boxes[image]) > MAX_BOXES:
                raise InputError(f"{file}: {image} has more than the limit of {MAX_BOXES} boxes.")
    if not boxes:
        raise InputError(f"{file}: it names none of the target's images. Check the names.")
    return boxes
