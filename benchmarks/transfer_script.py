"""Scoring a download as one would write it without univ_ray, for `benchmarks.transfer`."""

import sys
from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegressionCV
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from transformers import AutoModel


@torch.inference_mode()
def features(model: torch.nn.Module, folder: Path) -> tuple[np.ndarray, list[int]]:
    steps = [
        transforms.Resize(112, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(98),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
    data = ImageFolder(folder, transforms.Compose(steps))
    found = [model(images).pooler_output for images, _ in DataLoader(data, 32, num_workers=2)]
    return torch.cat(found).numpy(), data.targets


if __name__ == "__main__":
    root, model = Path(sys.argv[1]), AutoModel.from_pretrained("facebook/dinov2-small").eval()
    probe = LogisticRegressionCV(max_iter=1000).fit(*features(model, root / "train"))
    print(100 * probe.score(*features(model, root / "test")))
