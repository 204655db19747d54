"""The features of any images, as a Parquet file."""

import contextlib
import hashlib

from univ_ray.data.catalogue import range_note
from univ_ray.data.embeddings import writing
from univ_ray.data.layouts import read_samples
from univ_ray.data.named import locate
from univ_ray.data.reading import check_unreadable
from univ_ray.data.shards import vector_codec
from univ_ray.jobs.settings import RunSettings
from univ_ray.models.descriptors.options import descriptor_named
from univ_ray.models.features import IMAGES_PER_TASK, stream_features
from univ_ray.models.names import is_saved_model, members
from univ_ray.runtime.plan import SMALL_COST, Demand
from univ_ray.runtime.preflight import check_cluster
from univ_ray.runtime.session import in_process, session
from univ_ray.storage import Location, digest, replacing, stamps
from univ_ray.terminal import Progress


def embed(model: str, path: str, out: str, settings: RunSettings, as_index: bool = False) -> None:
    """Write the images' features. An index keeps a sparse signature as its indices and values."""
    samples = read_samples(path, labelled=False)
    from univ_ray.models.onnx import in_int8
    from univ_ray.models.representation import open_model

    representation = open_model(model, samples, settings.pixel_max)
    codec = vector_codec(representation.width, as_index and representation.is_sparse)
    demand = Demand(-(-len(samples) // IMAGES_PER_TASK))
    cost = len(samples) * sum((net.spec.view.size / 32) ** 2 for net in representation.networks)
    own = in_process(settings.resources, gpu=True) if cost <= SMALL_COST else None
    written = 0
    skipped = []
    with (
        replacing(out) as partial,
        contextlib.nullcontext(own) if own else session(settings.resources, demand) as plan,
        writing(partial, codec, origin(model, path)) as write,
        Progress() as progress,
    ):
        if not own:
            check_cluster(None, [samples.root], plan, progress.note)
        if representation.pixel_max:
            progress.note(f"{path}: {range_note(representation.pixel_max)}")
        if any(options and not options.on for options in map(descriptor_named, members(model))):
            progress.note(
                f"{model} has learnt its vocabulary from these images, so its features compare "
                "only within this file. To share one, add :on=FOLDER to its name."
            )
        graph = None
        if settings.precision == "int8" and plan.gpu:
            progress.note("int8 is for CPUs, so the GPU computes as with precision=auto")
        elif settings.precision == "int8":
            progress.note((found := in_int8(representation, samples)).verdict)
            graph = found.graph if found.accepted else None
        for ids, features, unreadable in stream_features(
            representation, samples, settings.precision, plan, graph
        ):
            write(ids, features)
            written += len(ids)
            skipped += unreadable
            for name, reason in unreadable:
                progress.note(f"skipped {name}: {reason}")
            progress.show((written + len(skipped)) / len(samples), [])
        check_unreadable(path, skipped, len(samples), settings.max_unreadable)
    progress.note(f"{out}: {written:,} images, {representation.width:,} features each")


def origin(model: str, path: str) -> dict[str, str]:
    """Record what a search needs to find the model and the images again, from any folder."""
    images = locate(path).uri
    model = full_name(model, images)
    return {"model": model, "weights": weights_digest(model), "images": images}


def full_name(model: str, images: str) -> str:
    def of_member(name: str) -> str:
        if (options := descriptor_named(name)) and not options.on:
            return f"{name}:on={images}"
        return Location.of(name).uri if is_saved_model(name) else name

    return "+".join(map(of_member, members(model)))


def weights_digest(model: str) -> str:
    """Hash the saved parts' weights, which a later job may write over, and the others' names."""
    hasher = hashlib.sha256()
    for name in members(model):
        if not is_saved_model(name):
            hasher.update(digest([name, stamps(name)]).encode())
            continue
        folder = Location.of(name)
        hasher.update(digest((folder / "model.json").read_json()["networks"]).encode())
        for file in folder.children():
            if file.name.startswith(("network-", "space.")):
                hasher.update(file.read_bytes())
    return hasher.hexdigest()[:16]
