import numpy as np
import pytest
import torch

from univ_ray.errors import InputError, StageError
from univ_ray.models.backbones import qualified_name
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec, default_view
from univ_ray.training.augment import augment, resized_crop, shift
from univ_ray.training.image_trainer import ImageTrainer
from univ_ray.training.losses import Task
from univ_ray.training.optimizers import orthogonalize, schedule
from univ_ray.training.settings import TrainSettings
from univ_ray.training.trainable import train_all_layers

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


def batches(count, side=16):
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 3, (count, 16))
    images = 120 * np.eye(3)[labels][:, :, None, None] + rng.integers(
        0, 100, (count, 16, side, side, 3)
    )
    return list(zip(images.astype(np.uint8), labels[:, :, None], strict=True))


def trainer(steps=20, rate=1.0, device="cpu", seed=0, size=16, **settings):
    torch.manual_seed(seed)
    network = Network(NetworkSpec(backbone="small", view=default_view(size), neck=32))
    how = TrainSettings(**settings), steps, torch.device(device)
    return ImageTrainer(network, Task([3], 0.1), *how, trainable=train_all_layers(network, rate))


def flat(module):
    return torch.cat([value.flatten().float() for value in module.state_dict().values()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "settings",
    [{"optimizer": "muon"}, {"optimizer": "adamw"}, {"optimizer": "sgd"}, {"precision": "bf16"}],
    ids=str,
)
def test_it_learns(settings, device):
    trained, data = trainer(40, device=device, **settings), batches(42)
    losses = list(trained.train_on(data[:40]))
    assert losses[-1] < losses[0] / 2
    assert trained.top1(data[40:]) > 90


def test_images_stored_with_a_margin_are_cropped_to_the_view():
    trained, seen = trainer(size=70), []
    trained.network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1:]))
    list(trained.train_on(batches(1, side=80)))
    trained.top1(batches(1, side=80))
    assert seen == [(3, 70, 70)] * 2


@pytest.mark.parametrize("optimizer", ["muon", "adamw", "sgd"])
def test_a_restored_checkpoint_continues_exactly(optimizer):
    first, data = trainer(optimizer=optimizer), batches(8)
    list(first.train_on(data[:4]))
    second = trainer(optimizer=optimizer, seed=1)
    second.restore(first.checkpoint())
    for each in (first, second):
        torch.manual_seed(5)
        list(each.train_on(data[4:]))
    assert torch.equal(flat(first.model), flat(second.model))


@pytest.mark.parametrize("optimizer", ["muon", "sgd"])
def test_fsft_moves_the_kept_layers_alpha_times_as_far(optimizer):
    def moves(alpha):
        trained = trainer(rate=alpha, optimizer=optimizer, precision="fp32")
        weights = [trained.network.backbone[0].weight, trained.network.neck[0].weight]
        before = [weight.detach().clone() for weight in weights]
        list(trained.train_on(batches(1)))
        return [
            float((new.detach() - old).norm()) for new, old in zip(weights, before, strict=True)
        ]

    (kept, new), (full_kept, full_new) = moves(0.1), moves(1)
    assert kept == pytest.approx(0.1 * full_kept, rel=1e-3)
    assert new == pytest.approx(full_new)


def test_alpha_zero_freezes_the_backbone_with_its_statistics():
    trained = trainer(rate=0)
    backbone, neck = flat(trained.network.backbone), flat(trained.network.neck)
    list(trained.train_on(batches(2)))
    assert torch.equal(flat(trained.network.backbone), backbone)
    assert not torch.equal(flat(trained.network.neck), neck)


def test_a_diverging_loss_stops_training():
    with pytest.raises(StageError, match="learning rate"):
        list(trainer(optimizer="sgd", learning_rate=1e30).train_on(batches(10)))


def test_the_schedule_rises_then_falls():
    assert [schedule(step, 100) for step in (0, 9, 55, 99)] == pytest.approx([0.1, 1, 0.5, 1 / 90])


def test_orthogonalizing_keeps_the_singular_vectors_and_evens_the_values():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    middle = left.T @ orthogonalize(matrix) @ right.T
    assert torch.allclose(middle, middle.diag().diag(), atol=1e-4)
    assert 0.6 < middle.diag().min() <= middle.diag().max() < 1.25


def test_shift_is_a_padded_crop_of_each_image():
    torch.manual_seed(0)
    images = torch.randint(0, 255, (60, 6, 6, 3), dtype=torch.uint8)
    mirrored, offsets = torch.arange(60) % 2 == 0, set()
    for image, moved, flip in zip(images, shift(images, 1, mirrored), mirrored, strict=True):
        padded = np.pad(image, ((1, 1), (1, 1), (0, 0)), mode="edge")
        moved = moved.flip(1) if flip else moved
        (offset,) = [
            o for o in np.ndindex(3, 3) if np.array_equal(padded[o[0] :, o[1] :][:6, :6], moved)
        ]
        offsets.add(offset)
    assert len(offsets) == 9


@pytest.mark.parametrize("size", [16, 32])
@pytest.mark.parametrize(("flip", "share"), [(False, 0), (True, 0.5)])
def test_half_of_the_images_are_mirrored_or_none(size, flip, share):
    torch.manual_seed(0)
    ramps = (8 * torch.arange(32, dtype=torch.uint8))[:, None].repeat(200, 32, 1, 3)
    found = augment(ramps, size, flip)
    mirrored = found[:, 0, 0, 0] > found[:, 0, 0, -1]
    assert mirrored.float().mean().item() == pytest.approx(share, rel=0.2)


def test_resized_crops_vary_and_mirror_as_told():
    torch.manual_seed(0)
    ramps = torch.linspace(0, 1, 64).expand(50, 3, 64, 64)
    mirrored = torch.arange(50) % 2 == 0
    crops = resized_crop(ramps, 32, mirrored)
    spans = crops[:, 0, 0, -1] - crops[:, 0, 0, 0]
    assert torch.equal(spans < 0, mirrored)
    assert 0.4 < spans.abs().min() < 0.6 < 0.9 < spans.abs().max() <= 1


@pytest.mark.parametrize(
    ("name", "size", "width"),
    [
        ("alexnet", 64, 4096),
        ("torchvision/vgg11", 32, 4096),
        ("darknet17", 64, 1024),
        ("torchvision/squeezenet1_1", 64, 512),
        ("vit_tiny_patch16_224", 32, 192),
    ],
)
def test_backbones_by_name_take_a_neck(name, size, width):
    network = Network(NetworkSpec(backbone=qualified_name(name), view=default_view(size)))
    assert network.width == width
    network.renew_neck(10)
    assert network(torch.rand(2, 3, size, size)).shape == (2, 10)
    if width == 4096:  # The neck is fc7, after fc6.
        assert sum(isinstance(module, torch.nn.Linear) for module in network.modules()) == 2


def test_a_wrong_name_or_size_is_refused():
    with pytest.raises(InputError, match="Did you mean 'resnet18'"):
        qualified_name("resnett18")
    with pytest.raises(InputError, match="cannot take 16-pixel images"):
        Network(NetworkSpec(backbone="torchvision/alexnet", view=default_view(16)))
