"""224-pixel training crops of full-size JPEGs, for each second of a core, against ImageFolder."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.measure import in_new_process, shared_data
from univ_ray.data.catalogue import Catalogue
from univ_ray.data.images import View
from univ_ray.data.ingest import Ingest
from univ_ray.data.layouts import read_samples
from univ_ray.data.loader import Loader
from univ_ray.data.samples import single_labels
from univ_ray.data.shards import Codec
from univ_ray.data.splits import as_examples
from univ_ray.models.devices import standardize, upload_batches
from univ_ray.models.spec import IMAGENET_MEAN, IMAGENET_STD
from univ_ray.runtime.plan import ResourceSettings
from univ_ray.runtime.remote import KEEP_FREED_MEMORY
from univ_ray.runtime.session import session
from univ_ray.storage import Location
from univ_ray.training.augment import augment

COPIES, BATCH = 60, 64


def core_seconds() -> float:
    """Of this process and all below it, Ray's among them."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def rate(batches: Iterable[torch.Tensor]) -> float:
    started = core_seconds()
    return sum(map(len, batches)) / (core_seconds() - started)


def rates() -> tuple[float, float, float, float]:
    """Of ImageFolder, our loader and our ingest; then the kB stored for an image."""
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        data = Path(scratch, "data")
        for copy in range(COPIES):
            (data / str(copy)).mkdir(parents=True)
            for file in shared_data("imagenet-full-size").glob("*.JPEG"):
                (data / str(copy) / file.name).symlink_to(file)
        normalize = transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD, inplace=True)
        steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
        folder = ImageFolder(data, transforms.Compose([*steps, transforms.ToTensor(), normalize]))
        usual = rate(images for images, _ in DataLoader(folder, BATCH, shuffle=True, num_workers=2))

        samples = as_examples(Catalogue().read(read_samples(str(data))))
        codec = Codec(View(256, 256), jpeg=True)
        with session(ResourceSettings()) as plan:
            ingest, started = (
                Ingest(Location.of(scratch), "data", samples, codec, 0),
                core_seconds(),
            )
            ingest.execute(plan)
            once = len(samples) / (core_seconds() - started)
            loader = Loader(ingest.shards.without_decoding(), single_labels, BATCH, False, 0, 2**29)
            epochs = (batch for epoch in range(2) for batch in loader.training(epoch, 0, 1))
            decoded = upload_batches(epochs, torch.device("cpu"))
            mean, std = torch.tensor([IMAGENET_MEAN, IMAGENET_STD]).view(2, 3, 1, 1)
            ours = rate(standardize(augment(images, 224, True), mean, std) for images, _ in decoded)
        stored = sum(info.size for info in ingest.folder.walk()) / len(samples) / 1000
    return usual, ours, once, stored


if __name__ == "__main__":
    plain, kept = (
        in_new_process("benchmarks.feeding", "rates()", variables)
        for variables in ({}, KEEP_FREED_MEMORY)
    )
    for name, (usual, ours, _, _) in {"default": plain, "training workers'": kept}.items():
        print(f"{name} allocator: ImageFolder {usual:.0f} images/s a core, ours {ours:.0f}")
    ratio = kept[1] / max(plain[0], kept[0])
    print(f"ours as it trains, against the faster ImageFolder: {ratio:.2f}x")
    print(f"ingest, once: {plain[2]:.0f} images/s a core, {plain[3]:.0f} kB an image")
