"""Small JPEG copies of a data set's images, for a page."""

import io
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.images import decode
from univ_ray.data.reading import read_images
from univ_ray.data.samples import Samples


def thumbnails(samples: Samples, ids: Collection[str], side: int = 112) -> dict[str, bytes]:
    """Shrink the readable ones among these images, uncropped, to at most `side` pixels."""

    def shrink(content: bytes) -> bytes:
        image = decode(content, side, samples.pixel_scale)
        image.thumbnail((side, side))
        image.save(buffer := io.BytesIO(), "JPEG", quality=70, optimize=True)
        return buffer.getvalue()

    wanted = samples.table.filter(pc.field("id").isin(pa.array(list(ids), pa.string())))
    rows, pictures, _ = read_images(samples.root, wanted, shrink)
    return dict(zip(rows["id"].to_pylist(), pictures, strict=True))
