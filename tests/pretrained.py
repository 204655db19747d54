"""The pretrained models that some tests use. Run this module to download them."""

import pytest
from huggingface_hub import hf_hub_download, try_to_load_from_cache

from univ_ray.settings import SENTENCE_ENCODER as ENCODER

RESNET, DINO = "timm/resnet18.a1_in1k", "facebook/dinov2-small"
SIGLIP = "google/siglip2-base-patch16-224"  # 1.4 GB, so it is used only where it is cached
FILES = {
    RESNET: ["config.json", "model.safetensors"],
    DINO: ["config.json", "preprocessor_config.json", "model.safetensors"],
    ENCODER: ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"],
}


def needs(model):
    cached = isinstance(try_to_load_from_cache(model, "model.safetensors"), str)
    return pytest.mark.skipif(not cached, reason=f"{model}: run python -m tests.pretrained")


if __name__ == "__main__":
    for model, files in FILES.items():
        for file in files:
            hf_hub_download(model, file)
