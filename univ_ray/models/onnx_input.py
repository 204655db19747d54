"""The preprocessing as ONNX nodes: what `PixelScale` and `View` do to a decoded image."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import onnx

from univ_ray.data.images import View
from univ_ray.data.pixel_scale import NO_DATA, PixelScale
from univ_ray.errors import InputError
from univ_ray.models.onnx_builder import GraphBuilder, declare

# One decoded image; decoded images of one size; or each view, as the networks take it.
InputForm = Literal["image", "batch", "resized"]

_FILTERS: dict[str, dict[str, Any]] = {  # as Pillow has them
    "bilinear": {"mode": "linear"},
    "bicubic": {"mode": "cubic", "cubic_coeff_a": -0.5},
}
# onnxruntime quotes the name of a node that fails, and a graph has no other way to give a message.
_EIGHT_BIT_MESSAGE = (
    "This image's greatest value is 255, so it seems to have been converted to 8 bits. "
    "Decode the file at its full depth."
)


def choose_input_type(scale: PixelScale | None) -> np.dtype:
    """Return the type of a decoded image's values. A runtime refuses an array of any other."""
    if not (scale and scale.white):
        return np.dtype(np.uint8)
    span = min(np.subtract(scale.white, scale.black))
    is_sixteen_bit = min(scale.black) >= 0 and max(scale.white) <= 2**16 and span > 255
    return np.dtype(np.uint16 if is_sixteen_bit else np.float32)


def check_views(views: Sequence[View]) -> None:
    """Refuse a model whose resizing a graph cannot repeat."""
    for view in views:
        if view.interpolation not in _FILTERS:
            raise InputError(
                f"This model resizes images with the {view.interpolation} filter, which ONNX "
                "lacks. Export it with --input resized, and resize the images yourself."
            )


def add_preprocessing(graph: onnx.GraphProto, views: Sequence[View], is_batch: bool) -> None:
    """Replace the graph's inputs, one for each view, by one that takes decoded images."""
    check_views(views)
    builder = GraphBuilder("input")
    scale = views[0].pixel_scale
    shape: list[int | str] = ["height", "width", "bands" if scale and scale.bands else 3]
    if is_batch:
        given = declare("images", choose_input_type(scale), ["batch", *shape])
        images = given.name
    else:
        given = declare("image", choose_input_type(scale), shape)
        images = builder.node("Unsqueeze", given.name, builder.integers([0]))
    images = builder.node("Transpose", images, perm=[0, 3, 1, 2])
    if scale and (scale.bands or scale.white):
        images = _to_eight_bits(builder, images, scale)

    replacements = {}
    for old, view in zip(graph.input, views, strict=True):
        pixels = builder.cast(_cut(builder, images, view), np.float32)
        # With a shape that is known in advance, the runtime can simplify the network.
        sizes = builder.integers([0 if is_batch else 1, 3, view.size, view.size])
        pixels = builder.node("Reshape", pixels, sizes)
        replacements[old.name] = builder.node("Div", pixels, builder.constant(255))
    for node in graph.node:
        node.input[:] = [replacements.get(name, name) for name in node.input]
    del graph.input[:]
    graph.input.append(given)
    builder.prepend_to(graph)


def _cut(builder: GraphBuilder, images: str, view: View) -> str:
    """Resize and crop uint8 n x 3 x height x width, as `View.cut` does."""
    node, integers = builder.node, builder.integers
    if view.squash:
        sides = integers([view.resize] * 2)
    else:
        given = node("Shape", images, start=2)
        sides = node("Div", node("Mul", given, integers(view.resize)), node("ReduceMin", given))
    sizes = node("Concat", node("Shape", images, end=2), sides, axis=0)
    options = _FILTERS[view.interpolation]
    images = node("Resize", images, "", "", sizes, antialias=1, exclude_outside=1, **options)
    if view.squash and view.resize == view.size:
        return images
    kept = node("Min", sides, integers(view.size))
    margins = builder.cast(node("Sub", sides, kept), np.float32)
    starts = builder.cast(node("Round", node("Div", margins, builder.constant(2))), np.int64)
    images = node("Slice", images, starts, node("Add", starts, kept), integers([2, 3]))
    if view.resize >= view.size:
        return images
    lacking = node("Sub", integers(view.size), kept)
    before = node("Div", lacking, integers(2))
    pads = node("Concat", before, node("Sub", lacking, before), axis=0)
    return node("Pad", images, pads, "", integers([2, 3]))


def _to_eight_bits(builder: GraphBuilder, images: str, scale: PixelScale) -> str:
    """Choose the bands of n x bands x height x width, and scale them as `PixelScale` does."""
    node, constant = builder.node, builder.constant
    values = builder.cast(images, np.float32)
    if scale.bands:
        values = _average_bands(builder, values, scale.bands)
    if not scale.white:
        return builder.cast(values, np.uint8)
    if set(scale.white) != {255}:
        values = _refuse_eight_bits(builder, values)

    def clip(shares: str) -> str:
        return node("Clip", shares, constant(0), constant(1))

    black, white = np.array([scale.black, scale.white], np.float32)[..., None, None]
    shares = clip(node("Div", node("Sub", values, constant(black)), constant(white - black)))
    is_missing = node("Or", node("IsNaN", values), node("IsInf", values))
    for mark in NO_DATA:
        is_missing = node("Or", is_missing, node("Equal", values, constant(mark)))
    if scale.contrast:
        offsets = node("Sub", values, _find_medians(builder, values, is_missing))
        local = node("Add", node("Div", offsets, constant(scale.contrast)), constant(0.5))
        shares = node("Div", node("Add", shares, clip(local)), constant(2))
    shares = node("Where", is_missing, constant(0), shares)
    return builder.cast(node("Round", node("Mul", shares, constant(255))), np.uint8)


def _average_bands(builder: GraphBuilder, values: str, bands: Sequence[tuple[int, int]]) -> str:
    """Give three channels. Gather fails on a band that the image lacks, which Slice would not."""
    channels = []
    for first, last in [*bands, bands[-1], bands[-1]][:3]:
        chosen = builder.node("Gather", values, builder.integers(range(first - 1, last)), axis=1)
        channels.append(builder.node("ReduceMean", chosen, builder.integers([1])))
    return builder.node("Concat", *channels, axis=1)


def _refuse_eight_bits(builder: GraphBuilder, values: str) -> str:
    """Pass the values on, or fail by an index that is out of range.

    Pillow's `convert("RGB")` clips a deep image at 255, and a cast then hides that from the type.
    """
    node = builder.node
    greatest = node("ReduceMax", values, builder.integers([1, 2, 3]))
    is_clipped = builder.cast(node("Equal", greatest, builder.constant(255)), np.int64)
    zero = node("Gather", builder.constant([0]), is_clipped, name=_EIGHT_BIT_MESSAGE)
    return node("Add", values, zero)


def _find_medians(builder: GraphBuilder, values: str, is_missing: str) -> str:
    """Give each channel's median without its missing values: n x 3 x 1 x 1."""
    node, integers = builder.node, builder.integers
    flat = integers([0, 3, -1])
    rows = node("Reshape", node("Where", is_missing, builder.constant(np.inf), values), flat)
    ordered = node("TopK", rows, node("Shape", rows, start=2), largest=0)
    is_present = node("Reshape", builder.cast(node("Not", is_missing), np.int64), flat)
    counts = node("ReduceSum", is_present, integers([2]))
    middle = node("Div", node("Sub", counts, integers([1, 0])), integers(2))
    means = node("ReduceMean", node("GatherElements", ordered, middle, axis=2), integers([2]))
    return node("Unsqueeze", means, integers([3]))
