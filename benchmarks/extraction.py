"""Features of a pretrained ResNet, from JPEG files, against a plain timm loop."""

from __future__ import annotations

import numpy as np
import timm
import torch
from PIL import Image

from benchmarks.measure import shared_data, timed
from univ_ray.networks.representation import open_model

MODEL, FILES = "resnet18.a1_in1k", sorted(shared_data("imagenet-full-size").glob("*.JPEG")) * 4


@torch.no_grad()
def plain(model: torch.nn.Module) -> np.ndarray:
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batches = (FILES[start : start + 64] for start in range(0, len(FILES), 64))
    inputs = (torch.stack([transform(Image.open(f).convert("RGB")) for f in b]) for b in batches)
    return torch.cat(list(map(model, inputs))).numpy()


if __name__ == "__main__":
    torch.set_num_threads(1)  # Ray runs one such worker on each core.
    slow, expected = timed(plain, timm.create_model(MODEL, pretrained=True, num_classes=0).eval())
    model = open_model(f"timm/{MODEL}").for_inference(torch.device("cpu"))
    (view,) = model.views
    fast, found = timed(
        lambda: model.embed([np.stack([view.read(file.read_bytes()) for file in FILES])], "auto")
    )
    cosine = torch.cosine_similarity(torch.tensor(found), torch.tensor(expected))
    print(
        f"timm {len(FILES) / slow:.1f} images/s a core, ours {len(FILES) / fast:.1f}: "
        f"{slow / fast:.2f}x; the features' cosine is at least {cosine.min():.4f}"
    )
