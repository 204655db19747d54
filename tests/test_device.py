"""The path that a GPU takes. It runs there with only torch, torchvision, timm and pyarrow."""

import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.device import Classifying, stored_images
from univ_ray.models.devices import as_input, standardize, upload_batches
from univ_ray.training.augment import augment, crop_one_by_one, resized_crop

DEVICES = [torch.device(name) for name in ("cpu", *["cuda"] * torch.cuda.is_available())]


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_files_arrive_decoded_and_in_order(device):
    files, labels = stored_images(12, 32)
    batches = list(
        upload_batches(zip(files.reshape(3, 4), labels.reshape(3, 4), strict=True), device)
    )
    images, found = (torch.cat(parts).cpu().numpy() for parts in zip(*batches, strict=True))
    expected = np.stack([Image.open(io.BytesIO(file)) for file in files])
    assert np.abs(images.astype(int) - expected).mean() < 8  # nvJPEG enlarges colour otherwise.
    assert np.array_equal(found, labels)


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_a_network_learns_from_files(device):
    torch.manual_seed(0)
    trainer = Classifying("resnet10t", lambda x: augment(x, 32, True), 20, device)
    losses = list(trainer.train_on([stored_images(16, 40)] * 20))
    assert losses[-1] < losses[0] / 2


def test_the_cpus_crops_are_the_gpus():
    ramp = (2 * torch.arange(128)).to(torch.uint8).expand(128, 128)
    images, mirrored = (
        torch.stack([ramp, ramp.T, ramp], 2).expand(8, -1, -1, -1),
        torch.arange(8) < 4,
    )
    torch.manual_seed(0)
    expected = resized_crop(as_input(images), 64, mirrored)
    torch.manual_seed(0)
    assert (as_input(crop_one_by_one(images, 64, mirrored)) - expected).abs().max() < 3 / 255


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_standardizing_equals_the_plain_formula(layout):
    images, (mean, std) = torch.rand(2, 3, 4, 5).to(memory_format=layout), torch.rand(2, 3, 1, 1)
    found = standardize(images, mean, std)
    assert torch.equal(found, (images - mean) / std)
    assert found.is_contiguous(memory_format=layout)


def test_it_needs_none_of_the_other_dependencies():
    absent = ["ray", "mlflow", "pydantic", "sklearn", "scipy", "rich", "faiss", "matplotlib"]
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import benchmarks.device"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1]).returncode == 0
    )
