"""Tiny random models of real architectures, held to what their own libraries compute."""

import json
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers as hf

from tests.helpers import picture
from univ_ray.data.images import View
from univ_ray.errors import InputError
from univ_ray.models import huggingface
from univ_ray.models.devices import as_input
from univ_ray.models.layers import record_layers
from univ_ray.models.names import NamedNetwork
from univ_ray.models.network import Network
from univ_ray.models.pretrained import describe, fetch
from univ_ray.models.spec import NetworkSpec, ReadOut
from univ_ray.models.stages import Import
from univ_ray.storage import Location

IMAGE = picture("photo", side=6, noise=120).resize((192, 128))
SQUARE, SHORT = {"height": 32, "width": 32}, {"shortest_edge": 32}
TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
VIT = {**TINY, "image_size": 32, "patch_size": 8, "initializer_range": 0.2}
STAGES = {"hidden_sizes": [8] * 4, "depths": [1] * 4}


def vit(**settings):
    return hf.ViTModel(hf.ViTConfig(**VIT)), hf.ViTImageProcessor(**{"size": SQUARE, **settings})


def mae():
    return hf.ViTMAEModel(hf.ViTMAEConfig(**VIT)), hf.ViTImageProcessor(size=SQUARE)


def ijepa():
    return hf.IJepaModel(hf.IJepaConfig(**VIT)), hf.ViTImageProcessor(size=SQUARE)


def segformer():
    config = hf.SegformerConfig(**STAGES, num_attention_heads=[1] * 4, reshape_last_stage=False)
    return hf.SegformerModel(config), hf.SegformerImageProcessor(size=SQUARE)


def mobilevit():
    config = hf.MobileViTConfig(hidden_sizes=[8] * 3, neck_hidden_sizes=[8] * 7)
    return hf.MobileViTModel(config), hf.MobileViTImageProcessor(size=SHORT, crop_size=SQUARE)


def efficientnet():
    config = hf.EfficientNetConfig(width_coefficient=0.1, depth_coefficient=0.1, hidden_dim=128)
    processor = hf.EfficientNetImageProcessor(
        size=SQUARE, rescale_offset=True, rescale_factor=1 / 127.5, image_std=[0.4, 0.5, 0.6]
    )
    return hf.EfficientNetModel(config), processor


def levit():
    config = hf.LevitConfig(
        image_size=112, hidden_sizes=[16, 32, 48], num_attention_heads=[1, 2, 3], depths=[1] * 3
    )
    processor = hf.LevitImageProcessor(size={"shortest_edge": 112}, crop_size=112)
    return hf.LevitModel(config), processor


def poolformer():
    processor = hf.PoolFormerImageProcessor(size=SQUARE, crop_size=SQUARE, crop_pct=0.8)
    return hf.PoolFormerModel(hf.PoolFormerConfig(**STAGES)), processor


def convnext():
    processor = hf.ConvNextImageProcessor(size=SHORT, image_mean=[0.48145466, 0.4578275, 0.4])
    return hf.ConvNextModel(hf.ConvNextConfig(**STAGES)), processor


def saved(folder, *parts, **options):
    for part in parts:
        part.save_pretrained(folder, **options)
    return str(folder)


def pixels(network):
    return as_input(torch.from_numpy(network.spec.view.cut(IMAGE))[None])


def assert_close(found, expected):
    assert found.shape == expected.shape
    assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize(
    ("make", "read"),
    [
        (mae, lambda output: output.last_hidden_state[:, 0]),
        (ijepa, lambda output: output.last_hidden_state.mean(1)),
        (segformer, lambda output: output.last_hidden_state.mean(1)),
        (mobilevit, lambda output: output.pooler_output),
        (efficientnet, lambda output: output.pooler_output),
        (levit, lambda output: output.pooler_output),
        (poolformer, lambda output: output.last_hidden_state.mean((2, 3))),
    ],
)
def test_an_unusual_model_gives_its_own_features(make, read, tmp_path):
    model, processor = make()
    for layer in model.modules():  # As initialised, deep ones all but ignore their input.
        if isinstance(layer, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            layer.reset_parameters()
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1
    model.train()(torch.randn(8, 3, *processor(IMAGE).pixel_values[0].shape[1:]))
    name = saved(tmp_path / "theirs", model, processor)
    model.config.mask_ratio = 0.0
    inputs = processor(IMAGE, return_tensors="pt").pixel_values

    network = fetch(name)
    with record_layers(network.backbone, ["encoder"]) as seen:
        found = network(pixels(network))
    assert_close(found, read(model.eval()(inputs)))
    assert describe(name) == network.spec
    if make is mae:  # Read-outs take its patches for a map.
        assert seen["encoder"].ids_restore.tolist() == [list(range(16))]

    network.save(Location.of(tmp_path))
    loaded = Network.load(Location.of(tmp_path))
    torch.testing.assert_close(loaded.state_dict(), network.state_dict(), rtol=0, atol=0)
    assert (loaded(pixels(network)) - found).norm() < 1e-4 * found.norm()


def test_a_stored_ijepa_keeps_the_features_that_its_probes_were_fitted_on():
    config = ijepa()[0].config.to_dict()
    network = Network(NetworkSpec(backbone="transformers/x", view=View(32, 32), config=config))
    backbone, images = network.backbone.eval(), pixels(network)
    assert torch.equal(backbone(images), backbone.encoder(images).last_hidden_state[:, 0])


@pytest.mark.parametrize(
    ("make", "view"), [(vit, View(32, 32, "bilinear", squash=True)), (convnext, View(32, 36))]
)
def test_a_usual_model_is_described_by_its_settings_and_headers(make, view, tmp_path, monkeypatch):
    model, processor = make()
    saved(tmp_path, model.half(), max_shard_size="10KB")
    name = saved(tmp_path, processor)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["dtype"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = NetworkSpec(
        backbone=f"transformers/{name}",
        view=view,
        mean=processor.image_mean,
        std=processor.image_std,
        config=hf.AutoModel.from_pretrained(name).config.to_dict(),
    )
    assert fetch(name).spec == expected
    monkeypatch.delattr(hf.PreTrainedModel, "from_pretrained")
    assert describe(name) == expected


def test_a_classifiers_missing_pooler_is_not_made_up(tmp_path):
    name = saved(tmp_path, hf.ViTForImageClassification(hf.ViTConfig(**VIT)), vit()[1])
    assert describe(name).config["univ_ray_pooler"] is False


def test_a_size_in_the_name_keeps_the_correction(tmp_path):
    name = saved(tmp_path, *efficientnet())
    spec = describe(name)
    view = replace(spec.view, size=48, resize=48)
    assert fetch(f"{name}@48").spec == spec.model_copy(update={"view": view})


def test_a_processor_that_we_cannot_follow_is_refused(tmp_path):
    name = saved(tmp_path, *vit(size=SHORT))  # It does not crop.
    with pytest.raises(InputError, match=f"{name}: its own preprocessing.*42 x 32.*Choose another"):
        fetch(name)


def test_a_model_that_is_random_in_evaluation_is_refused(tmp_path, monkeypatch):
    name = saved(tmp_path, *vit())
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x + 0 * torch.rand(()))
    fetch(name)  # Drawing a number is no fault in itself.
    monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: torch.dropout(x, 0.5, True))
    with pytest.raises(InputError, match="differ from run to run"):
        fetch(name)


def test_a_patch_is_not_taken_for_a_class_token(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface, "gives_only_patches", lambda _: False)
    with pytest.raises(InputError, match="neither a pooled output nor a class token"):
        fetch(saved(tmp_path, *ijepa()))


def test_a_missing_layer_is_not_made_up(tmp_path):
    model, processor = vit()
    model.config.num_hidden_layers = 2
    with pytest.raises(InputError, match=r"its checkpoint lacks .*\.1\."):
        fetch(saved(tmp_path, model, processor))


@pytest.mark.parametrize("size", [(192, 128), (128, 192), (150, 150)])
@pytest.mark.parametrize("resize", [53, 55, 56])
def test_a_crop_larger_than_the_image_is_padded_as_by_torchvision(size, resize):
    image, transforms = IMAGE.resize(size), torchvision.transforms
    resized = transforms.Resize(resize, transforms.InterpolationMode.BICUBIC)(image)
    expected = np.array(transforms.CenterCrop(64)(resized), dtype=int)
    assert np.abs(View(64, resize).cut(image) - expected).max() <= 1


def test_a_timm_model_with_a_crop_above_one_gives_timms_features(tmp_path, monkeypatch):
    name = "test_resnet.r160_in1k"
    model = timm.create_model(name)
    torch.save(model.state_dict(), tmp_path / "weights.pth")
    config = replace(timm.get_pretrained_cfg(name), crop_pct=1.15, file=f"{tmp_path}/weights.pth")
    monkeypatch.setitem(timm.models._registry._model_pretrained_cfgs, name, config)
    model = timm.create_model(name, pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    network = fetch(name)
    assert_close(network(pixels(network)), model(transform(IMAGE)[None]))
    assert describe(name) == network.spec


def test_timm_and_torchvision_are_described_without_weights(monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    monkeypatch.delattr(torchvision.models, "get_model")
    assert describe("timm/volo_d5_512.sail_in1k").view == View(512, 445)
    assert describe("torchvision/resnet50@112").view == View(112, 116, "bilinear")


def test_a_timm_model_that_borrows_its_settings_is_described_by_them():
    with torch.device("meta"):
        config = timm.data.resolve_model_data_config(timm.create_model("vitamin_xlarge_336"))
    assert describe("vitamin_xlarge_336").view.size == config["input_size"][-1]


@pytest.mark.parametrize("name", ["timm/deepseek_vit_412m", "timm/vit_base_patch16_sapiens2"])
def test_a_letterboxed_or_oblong_timm_model_is_refused(name):
    with pytest.raises(InputError, match=f"{name}: its own preprocessing"):
        describe(name)


@pytest.mark.parametrize("size", ["", "@32"])
def test_a_folders_key_follows_its_weights(size, tmp_path):
    def saved():
        for part in vit():
            part.save_pretrained(tmp_path / "vit")

    def imported():
        return Import(Location.of(tmp_path / "store"), NamedNetwork(f"{tmp_path}/vit{size}"))

    saved()
    key = imported().key
    (tmp_path / "vit/model.safetensors").touch()
    assert imported().key == key
    saved()
    assert imported().key != key


@pytest.mark.parametrize("name", ["vit_base_patch16_siglip_224", "vit_pe_core_tiny_patch16_384"])
def test_a_model_with_attention_pooling_is_counted_and_stays_trainable(name):
    config = {"model_args": {"depth": 1, "embed_dim": 48}}
    network = Network(NetworkSpec(backbone=f"timm/{name}", view=View(32, 32), config=config))
    first, *others = network.parameters()
    first.requires_grad_(False)
    assert network.size().multiply_adds > 4 * 16 * 16 * 3 * 48  # the patches' embedding
    assert not first.requires_grad
    assert all(weight.requires_grad for weight in others)


@pytest.mark.parametrize("name", ["swin_tiny_patch4_window7_224", "swinv2_tiny_window8_256"])
def test_a_swin_models_stages_are_read_out_as_timm_gives_them(name):
    config = {"model_args": {"depths": [1] * 4, "embed_dim": 24}}
    network = Network(NetworkSpec(backbone=f"timm/{name}", view=View(128, 128), config=config))
    network.eval().read_out(ReadOut(layers=4, grid=2, flip=False))
    images = pixels(network)
    standardized = (images - network.mean) / network.std
    maps = network.backbone.forward_intermediates(standardized, intermediates_only=True)
    expected = [torch.nn.functional.adaptive_avg_pool2d(stage, 2).flatten(1) for stage in maps]
    assert len(expected) == 4
    torch.testing.assert_close(network.raw_parts(images)[1:], expected, atol=1e-4, rtol=1e-4)
