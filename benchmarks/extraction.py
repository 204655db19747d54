"""Features of a pretrained ResNet, from JPEG files, against a plain timm loop."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.measure import shared_data, timed
from univ_ray.models.representation import Representation, open_model

MODEL, FILES = "resnet18.a1_in1k", sorted(shared_data("imagenet-full-size").glob("*.JPEG")) * 8
BATCH = 64


@torch.no_grad()
def plain(model: torch.nn.Module, files: list[Path]) -> torch.Tensor:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))


def ours(model: Representation, files: list[Path]) -> torch.Tensor:
    (view,) = model.views
    images = np.stack([view.read(file.read_bytes()) for file in files])
    return torch.from_numpy(model.embed([images], "auto"))


if __name__ == "__main__":
    torch.set_num_threads(1)  # Ray runs one such worker on each core.
    theirs = timm.create_model(MODEL, pretrained=True, num_classes=0).eval()
    model = open_model(f"timm/{MODEL}").for_inference(torch.device("cpu"))
    slow, fast, cosine = 0.0, 0.0, 1.0
    for start in range(0, len(FILES), BATCH):  # In turns, so that a drift in speed meets both.
        files = FILES[start : start + BATCH]
        their_seconds, expected = timed(plain, theirs, files)
        our_seconds, found = timed(ours, model, files)
        slow, fast = slow + their_seconds, fast + our_seconds
        cosine = min(cosine, torch.cosine_similarity(found, expected).min().item())
    print(
        f"timm {len(FILES) / slow:.1f} images/s a core, ours {len(FILES) / fast:.1f}: "
        f"{slow / fast:.2f}x; the features' cosine is at least {cosine:.4f}"
    )
