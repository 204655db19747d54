"""Features of the boxes that a user supplies."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from univ_ray.data.boxes import Box
from univ_ray.data.images import decode
from univ_ray.data.ingest import Ingest
from univ_ray.data.reading import read_images
from univ_ray.data.shards import Codec, Shards, VectorCodec, write_shard
from univ_ray.errors import InputError
from univ_ray.models.features import FeatureStage
from univ_ray.models.stages import NetworkStage
from univ_ray.runtime.plan import Plan
from univ_ray.runtime.remote import run_remotely
from univ_ray.storage import Location, digest


class BoxFeatures(FeatureStage):
    """Features of each image and its boxes, cut from the original file, padded with NaNs."""

    kind = "boxes"
    uses_gpu = True

    def __init__(
        self, network: NetworkStage, data: Ingest, boxes: dict[str, list[Box]], precision: str
    ) -> None:
        self.network = network
        self.data = data
        self.boxes = boxes
        self.precision = precision
        self.regions = 1 + max(map(len, boxes.values()))
        cost = network.forward_cost(data.size + sum(map(len, boxes.values())))
        inputs = {"boxes": digest(boxes), "precision": precision}
        super().__init__(data.store, f"of {data.label}", inputs, [network, data], cost)

    @property
    def codec(self) -> VectorCodec:
        return VectorCodec(self.regions * self.network.result.width)

    @property
    def reads(self) -> Sequence[Location]:
        return [self.data.samples.root]

    def run(self, plan: Plan) -> None:
        images = self.data.shards, self.data.samples.root, self.data.samples.table, self.boxes
        how = self.network.folder, self.regions, self.precision, plan.device
        self.checksums = run_remotely(plan, _write_box_features, *images, *how, self.folder)


def _write_box_features(
    shards: Shards,
    root: Location,
    table: pa.Table,
    boxes: dict[str, list[Box]],
    network: Location,
    regions: int,
    precision: str,
    device: str,
    out: Location,
) -> dict[str, int]:
    from univ_ray.models.extractor import Extractor

    extractor = Extractor(network, device, precision)
    (view,) = extractor.model.views
    view = view.uncropped()  # All of a box, whatever its shape.
    assert isinstance(shards.codec, Codec)
    read = partial(decode, scale=shards.codec.view.pixel_scale)
    checksums = {}
    for piece in shards.pieces:
        rows, _ = shards.read(piece)
        originals = table.take(pc.index_in(rows["id"], table["id"]))
        features = np.full((len(rows), regions, extractor.model.width), np.nan, np.float32)
        for row, name in enumerate(rows["id"].to_pylist()):
            _, (image,), _ = read_images(root, originals.slice(row, 1), read)
            crops = [image]
            for box in boxes.get(name, ()):
                inside = np.clip(box, 0, image.size * 2).round()
                if (inside[2:] <= inside[:2]).any():
                    raise InputError(f"{name}: its box {box} lies outside its {image.size} pixels.")
                crops.append(image.crop(tuple(inside)))
            features[row, : len(crops)] = extractor.of_pixels(np.stack(list(map(view.cut, crops))))
        flat = VectorCodec.encode(features.reshape(len(rows), -1))
        checksums[piece.file] = write_shard(out / piece.file, rows.append_column("features", flat))
    return checksums
