import timm
import torch
from torch import nn

from univ_ray.models.folding import fold_batch_norm


def trained(network):
    torch.manual_seed(0)
    network.train()(3 * torch.rand(8, 3, 32, 32))
    return network.eval()


def norms(network):
    return sum(isinstance(module, nn.BatchNorm2d) for module in network.modules())


def test_a_resnet_loses_its_norms_and_keeps_its_features():
    network, images = trained(timm.create_model("resnet10t")), torch.rand(3, 3, 32, 32)
    faster = fold_batch_norm(network, 32)
    assert (norms(network), norms(faster)) == (14, 0)
    assert torch.allclose(faster(images), network(images), atol=1e-4)


def test_a_convolution_with_a_second_reader_is_left_alone():
    class Shortcut(nn.Sequential):
        def forward(self, images):
            maps = self[0](images)
            return self[1](maps) + maps

    assert norms(fold_batch_norm(trained(Shortcut(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4))), 32)) == 1
