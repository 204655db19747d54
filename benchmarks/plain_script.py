"""MulDiP-Net's default comparison as one would write it without univ_ray, for `benchmarks.job`.

It trains the same networks with the same optimiser, augmentation and epochs, and prints the scores.
"""

from __future__ import annotations

import copy
import json
import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.cluster import KMeans
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from univ_ray.models.backbones import small_cnn
from univ_ray.models.devices import autocast
from univ_ray.models.necks import dense
from univ_ray.models.spec import IMAGENET_MEAN, IMAGENET_STD
from univ_ray.training.optimizers import build_optimizers, schedule

ROOT, EPOCHS, TUNED = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "tuned"
LAYOUT = torch.channels_last if TUNED else torch.contiguous_format
PRECISION, CPU = "auto" if TUNED else "fp32", torch.device("cpu")


def loader(folder: str, training: bool = False) -> DataLoader:
    resize = [
        transforms.Resize(32, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(32),
    ]
    shift = [transforms.RandomCrop(32, 1, padding_mode="edge"), transforms.RandomHorizontalFlip()]
    finish = [transforms.ToTensor(), transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)]
    data = ImageFolder(ROOT / folder, transforms.Compose([*resize, *shift * training, *finish]))
    return DataLoader(data, 256, shuffle=training, drop_last=training, num_workers=2)


def train(groups: np.ndarray, first: nn.Sequential | None = None) -> nn.Sequential:
    """From scratch, or FSFT of `first` with a neck of half the width."""
    backbone, width = (copy.deepcopy(first[0]), 256) if first else (small_cnn(), 512)
    neck, head = dense(256, width), nn.Linear(width, int(groups.max()) + 1)
    model = nn.Sequential(backbone, neck, head).to(memory_format=LAYOUT).train()
    body = [(backbone, 0.1 if first else 1), (neck, 1)]
    optimizers = build_optimizers("muon", body, head, rate=0.04, decay=0.1)
    batches, epochs = loader("source/train", training=True), -(-EPOCHS // 2) if first else EPOCHS
    for step, (images, labels) in enumerate(batch for _ in range(epochs) for batch in batches):
        with autocast(CPU, PRECISION):
            scores = model(images.to(memory_format=LAYOUT))
            loss = nn.functional.cross_entropy(
                scores, torch.tensor(groups)[labels], label_smoothing=0.1
            )
        loss.backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * schedule(step, epochs * len(batches))
            optimizer.step()
        model.zero_grad()
    return model[:2].eval()


@torch.no_grad()
def extract(network: nn.Module, folder: str) -> tuple[np.ndarray, np.ndarray]:
    with autocast(CPU, PRECISION):
        parts = [(network(x.to(memory_format=LAYOUT)).float(), y) for x, y in loader(folder)]
    features, labels = (torch.cat(side) for side in zip(*parts, strict=True))
    return (features / features.abs().amax(1, keepdim=True)).numpy(), labels.numpy()


if __name__ == "__main__":
    classes = np.arange(len(list((ROOT / "source/train").iterdir())))
    reference, second = train(classes), train(classes)
    features, labels = extract(reference, "source/train")
    means = [features[labels == label].mean(0) for label in classes]
    groups = KMeans(len(classes) // 5, n_init=10).fit_predict(means).astype(np.int64)
    networks = [reference, second, train(classes, reference), train(groups, train(groups))]

    scores = {}
    for target in sorted(path.name for path in (ROOT / "targets").iterdir()):
        known, asked = (
            [extract(n, f"targets/{target}/{s}") for n in networks] for s in ("train", "test")
        )
        for method, own in {"reference": [0], "ensemble": [0, 1], "muldip": [2, 3]}.items():
            grid = GridSearchCV(LinearSVC(), {"C": np.logspace(-3, 2, 6)}, cv=3, n_jobs=2)
            grid.fit(np.hstack([known[n][0] for n in own]), known[0][1])
            accuracy = grid.score(np.hstack([asked[n][0] for n in own]), asked[0][1])
            scores[f"{method} on {target}"] = 100 * accuracy
    print(json.dumps(scores))
