"""Tasks, growth, read-out and reduction."""

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from torch.nn import functional

from univ_ray.data.images import View
from univ_ray.models.layers import inner_layers
from univ_ray.models.network import Network
from univ_ray.models.representation import Representation
from univ_ray.models.spec import NetworkSpec, ReadOut
from univ_ray.muldip.reduction import reduce_networks
from univ_ray.storage import Location
from univ_ray.training import losses as tasks
from univ_ray.training.settings import VARIATIONS

LABELS = torch.tensor([[0, 1], [2, 0], [1, 1], [2, 1]] * 2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(backbone="small", size=32):
    return Network(NetworkSpec(backbone=backbone, view=View(size, size), neck=12)).eval()


def reloaded(made, folder):
    made.save(Location.of(folder))
    return Network.load(Location.of(folder))


def test_multi_task_adds_a_softmax_loss_for_each_problem():
    outputs = torch.randn(8, 5)
    parts = (outputs[:, :3], LABELS[:, 0]), (outputs[:, 3:], LABELS[:, 1])
    expected = sum(functional.cross_entropy(*part) for part in parts)
    assert tasks.Task([3, 2], 0).loss(outputs, LABELS, None) == pytest.approx(expected.item())


def test_multi_label_pulls_up_a_label_of_each_problem_and_no_other():
    outputs = torch.zeros(8, 5, requires_grad=True)
    tasks.JointSigmoid([3, 2], 0).loss(outputs, LABELS, None).backward()
    assert (outputs.grad < 0).nonzero()[:, 1].tolist() == (
        LABELS + torch.tensor([0, 3])
    ).ravel().tolist()


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_variation_changes_the_images_and_keeps_their_classes(variation):
    task, images = tasks.Task([3], 0, variation), torch.rand(8, 3, 8, 8)
    posed, labels = task.vary(images, LABELS[:, :1])
    assert posed.shape == images.shape
    assert not torch.equal(posed, images)
    assert torch.equal(labels // task.poses, LABELS[:, :1])
    if variation == "turned":
        for before, after, label in zip(images, posed, labels, strict=True):
            assert torch.equal(before.rot90(int(label) % 4, (1, 2)), after)
    upright = functional.one_hot(task.poses * LABELS[:, 0], task.outputs)
    assert torch.equal(task.predict(upright), LABELS[:, 0])


def test_distillation_does_not_care_about_a_teachers_scale():
    teacher, images, outputs = network(), torch.rand(8, 3, 32, 32), torch.randn(8, 15)
    task = tasks.Distillation([3], 0, [teacher])
    before = task.loss(outputs, LABELS[:, :1], images)
    teacher.neck[1].weight.data *= 50
    assert task.loss(outputs, LABELS[:, :1], images) == pytest.approx(before.item(), rel=0.01)
    features = teacher(images).detach()
    outputs[:, 3:] = (features - features.mean(0)) / (features.std(0) + 1e-9)
    assert task.loss(outputs, LABELS[:, :1], images) < before / 5


@pytest.mark.parametrize("layers", [1, 2])
@pytest.mark.parametrize("backbone", ["small", "timm/test_resnet", "timm/test_convnext"])
def test_a_grown_network_keeps_its_old_units_and_is_saved_whole(backbone, layers, tmp_path):
    made, images = network(backbone), torch.rand(2, 3, 32, 32)
    old = made(images)
    made.grow(made.usual_growth(layers))
    new = made.eval()(images)
    assert new.shape == (2, 18)
    assert functional.cosine_similarity(new[:, :12], old).tolist() == pytest.approx([1, 1])
    assert torch.equal(reloaded(made, tmp_path)(images), new)


@pytest.mark.parametrize(
    ("backbone", "size", "layers"),
    [
        ("small", 32, 4),
        ("timm/test_resnet", 64, 5),
        ("timm/test_vit", 64, 6),
        ("torchvision/alexnet", 64, 5),
    ],
)
def test_any_backbone_can_be_read_out_and_a_mirrored_image_reads_the_same(backbone, size, layers):
    made, images = network(backbone, size), torch.rand(2, 3, size, size)
    assert len(inner_layers(made.backbone, size)) == layers
    made.read_out(ReadOut())
    assert made.width > 12
    assert torch.allclose(made(images), made(images.flip(3)), atol=1e-5)
    assert not torch.allclose(made(images), made(images.flip(2)), atol=1e-5)


def test_a_reduction_is_the_fusions_principal_components(tmp_path):
    members = [network(), network()]
    images = (
        np.random.default_rng(0).integers(0, 256, (40, 4, 4, 3), np.uint8).repeat(8, 1).repeat(8, 2)
    )
    expected = PCA(3).fit_transform(Representation(members, normalize=True).embed([images]))
    made = reloaded(reduce_networks(members, np.split(images, 2), 3, torch.device("cpu")), tmp_path)
    found = Representation([made], normalize=False).embed([images])
    assert np.abs(found) == pytest.approx(np.abs(expected), abs=1e-3)
