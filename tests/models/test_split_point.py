"""Top blocks that run from cached activations are held to the whole network."""

import numpy as np
import pytest
import torch
import transformers

from univ_ray.models.derived import interpolate_weights
from univ_ray.models.extractor import Extractor
from univ_ray.models.network import Network
from univ_ray.models.pretrained import fetch
from univ_ray.models.spec import EVERY_LAYER, NetworkSpec, default_view
from univ_ray.models.split_point import find_split_point, parameters_above
from univ_ray.storage import Location

VIT = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "intermediate_size": 64}
HUB = {
    "dinov2": transformers.Dinov2Config(**VIT, image_size=32, patch_size=8),
    "vit": transformers.ViTConfig(**VIT, image_size=32, patch_size=8),
    "resnet": transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[64, 128, 256], depths=[2] * 3
    ),
}
OTHERS = ["small", "timm/test_vit", "timm/test_resnet", "timm/test_convnext"]
OTHERS += ["timm/test_efficientnet", "torchvision/shufflenet_v2_x0_5"]


@pytest.fixture(params=[*HUB, *OTHERS])
def network(request, tmp_path):
    torch.manual_seed(0)
    if request.param in OTHERS:
        return Network(NetworkSpec(backbone=request.param, view=default_view(32))).eval()
    transformers.AutoModel.from_config(HUB[request.param]).save_pretrained(tmp_path / "hub")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(
        tmp_path / "hub"
    )
    return fetch(str(tmp_path / "hub"))


def test_a_tuned_top_gives_what_the_whole_tuned_network_gives(network, tmp_path):
    split_point = find_split_point(network, 0.6)
    assert 0.3 < split_point.share < 0.9
    start, tuned, mixed = (Location.of(tmp_path / name) for name in ("start", "tuned", "mixed"))
    for folder in (start, tuned, mixed):
        folder.mkdir()
    network.save(start)
    images = np.random.default_rng(0).integers(256, size=(5, 32, 32, 3), dtype=np.uint8)
    frozen = Extractor(start, "cpu", "fp32", EVERY_LAYER)
    before, _, activations, scales = frozen.fetch(frozen.with_layers(images, split_point, False))
    assert (scales == 1).all()
    assert np.allclose(before, Extractor(start, "cpu", "fp32").of_pixels(images), atol=1e-5)

    weights = parameters_above(network, split_point)
    assert 0 < len(weights) < len(list(network.parameters()))
    for weight in weights:
        weight.data += 0.1 * torch.randn_like(weight)
    network.save(tuned)
    interpolate_weights(start, [tuned], 0.3, mixed)
    triples = zip(*(Network.load(one).parameters() for one in (start, tuned, mixed)), strict=True)
    assert all(torch.allclose(torch.lerp(a, b, 0.3), c, atol=1e-6) for a, b, c in triples)

    extractor = Extractor(mixed, "cpu", "fp32")
    whole = extractor.of_pixels(images)
    (from_cache,) = extractor.fetch(extractor.from_activations(activations, split_point))
    error = np.linalg.norm(from_cache - whole)
    assert error < 0.01 * np.linalg.norm(whole - before) + 2e-3 * np.linalg.norm(whole)
    assert np.linalg.norm(whole - before) > 0.01 * np.linalg.norm(before)
