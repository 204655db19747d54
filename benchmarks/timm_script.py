"""The rival of `fit`'s fine-tuning: a timm-style script, whose schedule fills a given time.

It has what a skilled user would give it: bf16, channels-last, fused AdamW, warm-up and cosine
decay, label smoothing, light crops and flips, and a faster head. It learns from every label.
Its imports, its model's loading and its scoring are not counted against it.
"""

import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

from univ_ray.models.devices import has_bf16

BATCH, WARMUP, HEAD_RATE_FACTOR, MIN_CROP_AREA = 64, 0.1, 5, 0.6
Labelled = Sequence[tuple[str, int]]  # image files, each with its class


class Outcome(NamedTuple):
    accuracy: float
    images_a_second: float


class Files(Dataset):
    def __init__(self, rows: Labelled, transform: Any) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        file, label = self.rows[index]
        return self.transform(Image.open(file).convert("RGB")), label


def fine_tune(
    name: str,
    size: int,
    train: Labelled,
    test: Labelled,
    seconds: float,
    rate: float,
    freezes_statistics: bool = False,
) -> Outcome:
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = timm.create_model(name, pretrained=True, num_classes=1 + max(y for _, y in train))
    model = model.to(device, memory_format=torch.channels_last).train(not freezes_statistics)
    config = timm.data.resolve_model_data_config(model)
    last = [transforms.ToTensor(), transforms.Normalize(config["mean"], config["std"])]
    augmentation = [
        transforms.RandomResizedCrop(size, (MIN_CROP_AREA, 1)),
        transforms.RandomHorizontalFlip(),
    ]
    training = Files(train, transforms.Compose([*augmentation, *last]))
    loader = DataLoader(
        training, BATCH, shuffle=True, drop_last=True, num_workers=2, persistent_workers=True
    )
    head = set(model.get_classifier().parameters())
    groups = [
        {
            "params": [p for p in model.parameters() if (p in head, p.ndim > 1) == (top, decays)],
            "peak": rate * (HEAD_RATE_FACTOR if top else 1),
            "weight_decay": 0.05 if decays else 0,
        }
        for top in (False, True)
        for decays in (False, True)
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def classify(images: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bf16(device)):
            return model(images.to(device, memory_format=torch.channels_last)).float()

    started, seen, done = time.perf_counter(), 0, 0.0
    while done < 1:
        for images, labels in loader:
            if (done := (time.perf_counter() - started) / seconds) >= 1:
                break
            share = min(done / WARMUP, (1 + math.cos(math.pi * done)) / 2)
            for group in optimizer.param_groups:
                group["lr"] = group["peak"] * share
            logits, labels = classify(images), labels.to(device)
            torch.nn.functional.cross_entropy(logits, labels, label_smoothing=0.1).backward()
            optimizer.step()
            optimizer.zero_grad()
            seen += len(labels)

    model.eval()
    scored = Files(test, transforms.Compose([transforms.Resize((size, size)), *last]))
    with torch.no_grad():
        right = sum((classify(x).argmax(1).cpu() == y).sum() for x, y in DataLoader(scored, 256))
    return Outcome(100 * float(right) / len(test), seen / seconds)
