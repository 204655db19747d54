"""The features of any images, as a Parquet file."""

import hashlib
from functools import partial

from univ_ray.data.embeddings import EMBEDDINGS_FORMAT, tabulate_features, writing
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import locate
from univ_ray.data.reading import check_unreadable
from univ_ray.data.shards import vector_codec
from univ_ray.errors import count_of
from univ_ray.jobs.finished_rows import FinishedRows
from univ_ray.jobs.inference import Inference, planning
from univ_ray.jobs.outputs import Inputs, OutputFile
from univ_ray.jobs.settings import RunSettings
from univ_ray.migrate import dated_identity
from univ_ray.models.checkpoints import is_model_folder
from univ_ray.models.descriptors.options import parse_descriptor
from univ_ray.models.names import NamedNetwork, identify, is_saved_model, members
from univ_ray.models.spec import split_size
from univ_ray.storage import Location, digest
from univ_ray.terminal import Progress


def embed(model: str, path: str, out: str, settings: RunSettings) -> None:
    """Write the features of the images at `path` to the Parquet file `out`."""
    write_features(model, path, OutputFile(out, Inputs([path], [model])), settings)


def write_features(
    model: str, path: str, output: OutputFile, settings: RunSettings, as_index: bool = False
) -> None:
    """Write the images' features. An index keeps a sparse signature as its indices and values."""
    samples = read_samples(path, labelled=False)
    from univ_ray.models.onnx import in_int8
    from univ_ray.models.representation import open_model

    representation = open_model(model, samples, settings.pixel_scale)
    codec = vector_codec(representation.width, as_index and representation.is_sparse)
    about = origin(model, path)
    key = [about, repr(representation.pixel_scale), settings.precision, as_index]
    with (
        FinishedRows(output.file, key).keeping() as finished,
        output.writing() as file,
        Progress() as progress,
        planning(representation, [samples], settings.resources, progress) as plan,
        writing(file, codec, about, representation.pixel_scale) as write,
    ):
        if representation.pixel_scale and (scaling := representation.pixel_scale.describe()):
            progress.note(f"{path}: {scaling}")
        if any(options and not options.on for options in map(parse_descriptor, members(model))):
            progress.note(
                f"{model} has learnt its vocabulary from these images, so its features compare "
                "only within this file. To share one, add :on=FOLDER to its name."
            )
        graph = None
        if settings.precision == "int8" and plan.gpu:
            progress.note("int8 is for CPUs, so the GPU computes as with precision=auto")
        elif settings.precision == "int8":
            quantized = in_int8(representation, samples)
            progress.note(quantized.verdict)
            graph = quantized.graph if quantized.accepted else None
        to_rows = partial(tabulate_features, codec)
        inference = Inference(
            representation, to_rows, settings.precision, plan, progress, graph, finished
        )
        for rows in inference.run([samples]):
            write(rows)
        check_unreadable(path, inference.skipped, len(samples), settings.max_unreadable)
    images = count_of(inference.done, "image")
    progress.note(f"{output.file}: {images}, {representation.width:,} features each")


def origin(model: str, path: str) -> dict[str, str]:
    """Record what a search needs to find the model and the images again, from any folder."""
    images = locate(path).uri
    weights = weights_digest(model, images)
    return {"model": full_name(model, images), "weights": weights, "images": images}


def full_name(model: str, images: str) -> str:
    """Name a model so that it is found from any folder. A descriptor gains its `images`."""

    def of_member(name: str) -> str:
        if options := parse_descriptor(name):
            return name if options.on else f"{name}:on={images}"
        bare, size = split_size(name)
        if is_saved_model(name):
            return Location.of(name).uri
        if is_model_folder(bare):
            return Location.of(bare).uri + (f"@{size}" if size else "")
        return name

    return "+".join(map(of_member, members(model)))


def weights_digest(model: str, images: str, index_format: int = EMBEDDINGS_FORMAT) -> str:
    """Hash all that the model's features depend on, so that an index notices another model."""
    hasher = hashlib.sha256()
    for given in members(model):
        name = full_name(given, images)
        if is_saved_model(name):
            folder = Location.of(name)
            hasher.update(digest((folder / "model.json").read_json()["networks"]).encode())
            for file in folder.children():
                if file.name.startswith(("network-", "space.")):
                    hasher.update(file.read_bytes())
        elif index_format == 1:
            hasher.update(dated_identity(name, given, bool(parse_descriptor(name))).encode())
        elif parse_descriptor(name):  # A search learns its vocabulary again, from those images.
            hasher.update(digest(NamedNetwork(name).identity()).encode())
        else:
            hasher.update(digest(identify(name)).encode())
    return hasher.hexdigest()[:16]
