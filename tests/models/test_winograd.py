import numpy as np
import pytest
import torch
from torch import nn

from univ_ray.models.network import Network
from univ_ray.models.representation import Representation
from univ_ray.models.spec import NetworkSpec, ReadOut, default_view
from univ_ray.models.winograd import WinogradConv2d, with_winograd


def transformed(network):
    return [layer for layer in network.modules() if "filters" in vars(layer)]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(16, 4, 4), (4, 7, 7), (2, 14, 9), (1, 5, 32)])
@torch.no_grad()
def test_it_equals_the_direct_convolution(shape, bias):
    torch.manual_seed(0)
    direct = nn.Conv2d(128, 136, 3, padding=1, bias=bias)
    maps, fast = torch.randn(shape[0], 128, *shape[1:]), WinogradConv2d(direct)
    assert torch.allclose(fast(maps), direct(maps), atol=1e-4)
    assert transformed(fast)


@torch.no_grad()
def test_bf16_takes_the_direct_way():
    direct, maps = nn.Conv2d(128, 128, 3, padding=1), torch.randn(4, 128, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(WinogradConv2d(direct)(maps), direct(maps))


@pytest.mark.parametrize(
    "other",
    [{"stride": 2}, {"padding": 0}, {"dilation": 2}, {"groups": 2}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_are_left_alone(other):
    network = nn.Sequential(nn.Conv2d(128, 128, 3, **{"padding": 1} | other))
    assert with_winograd(network) is network


def test_a_model_keeps_its_features_and_its_own_layers():
    torch.manual_seed(0)
    spec = NetworkSpec(backbone="small", view=default_view(32), readout=ReadOut())
    model = Representation([Network(spec)], normalize=True)
    faster = model.for_inference(torch.device("cpu"))
    images = np.random.default_rng(0).integers(256, size=(16, 32, 32, 3), dtype=np.uint8)
    assert np.allclose(faster.embed([images]), model.embed([images]), atol=1e-4)
    assert transformed(faster)
    assert not transformed(model)
