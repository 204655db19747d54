import json

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
import transformers

import univ_ray
from tests.helpers import picture
from tests.pretrained import DINO, RESNET, needs
from univ_ray.cli import main
from univ_ray.data.shards import fuse
from univ_ray.errors import InputError
from univ_ray.models.network import Network
from univ_ray.models.spec import NetworkSpec, default_view
from univ_ray.storage import Location

IMAGE = picture("photo", side=40).resize((301, 260))


def saved(folder, size=16):
    folder.mkdir()
    network = Network(NetworkSpec(backbone="small", view=default_view(size), neck=8)).eval()
    network.save(Location.of(folder))
    return network


@torch.no_grad()
def features(name):
    model, preprocess = univ_ray.load(name)
    return model(torch.utils.data.default_collate([preprocess(IMAGE)]))


def assert_close(found, expected):
    assert float((found - expected.detach()).norm() / expected.detach().norm()) < 0.01


def assert_survives_saving(name, tmp_path):
    (tmp_path / "saved").mkdir()
    univ_ray.load(name)[0].networks[0].save(Location.of(tmp_path / "saved"))
    assert_close(features(tmp_path / "saved"), fuse([features(name)], True, torch))


def test_fusion_divides_each_part_by_its_largest_magnitude():
    parts = [torch.tensor([[1.0, -4], [0, 0]]), torch.tensor([[200.0], [0.5]])]
    for found in (fuse(parts, True, torch), fuse([part.numpy() for part in parts], True)):
        assert found.tolist() == [[0.25, -1, 1], [0, 0, 1]]


def test_models_with_different_views_fuse(tmp_path):
    first = saved(tmp_path / "a", 16)
    saved(tmp_path / "b", 24)
    pixels = torch.tensor(default_view(16).cut(IMAGE)).permute(2, 0, 1)[None] / 255
    assert_close(features(tmp_path / "a"), fuse([first(pixels)], True, torch))
    expected = torch.cat([features(tmp_path / "a"), features(tmp_path / "b")], dim=1)
    assert_close(features(f"{tmp_path}/a+{tmp_path}/b"), expected)


def test_a_newer_or_damaged_model_is_refused(tmp_path):
    saved(tmp_path / "m")
    (tmp_path / "m/network-0.safetensors").write_bytes(b"\x80\x04a pickle, say")
    with pytest.raises(InputError, match=r"network-0\.safetensors: damaged"):
        univ_ray.load(tmp_path / "m")
    (tmp_path / "m/model.json").write_text(json.dumps({"format": 4}))
    with pytest.raises(InputError, match="format version is 4"):
        univ_ray.load(tmp_path / "m")


@needs(RESNET)
def test_a_timm_model_gives_timms_features(tmp_path):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_close(features(RESNET), model(transform(IMAGE)[None]))
    assert_survives_saving(RESNET, tmp_path)


@needs(DINO)
def test_a_hugging_face_model_gives_its_own_features(tmp_path):
    inputs = transformers.AutoImageProcessor.from_pretrained(DINO)(IMAGE, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(DINO)(**inputs).pooler_output
    assert_close(features(DINO), expected)
    assert_survives_saving(DINO, tmp_path)


@needs(DINO)
def test_a_size_in_the_name_keeps_the_crops_proportion():
    sizes = {"size": {"shortest_edge": 160}, "crop_size": {"height": 140, "width": 140}}
    processor = transformers.AutoImageProcessor.from_pretrained(DINO, **sizes)
    model = transformers.AutoModel.from_pretrained(DINO)
    assert_close(
        features(f"{DINO}@140"), model(**processor(IMAGE, return_tensors="pt")).pooler_output
    )


TINY = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def test_a_classifiers_missing_pooler_is_not_made_up(tmp_path):
    config = transformers.ViTConfig(**TINY, image_size=32)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    expected = model.vit(**processor(IMAGE, return_tensors="pt")).last_hidden_state[:, 0]
    assert_close(features(tmp_path / "vit"), expected)
    assert_survives_saving(tmp_path / "vit", tmp_path)


def test_clip_gives_its_image_tower(tmp_path):
    torch.manual_seed(0)
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY)
    model, processor = transformers.CLIPModel(config).eval(), transformers.CLIPImageProcessor()
    for part in (model, processor):
        part.save_pretrained(tmp_path / "clip")
    expected = model.vision_model(**processor(IMAGE, return_tensors="pt")).pooler_output
    assert_close(features(tmp_path / "clip"), expected)
    assert_survives_saving(tmp_path / "clip", tmp_path)


def test_a_torchvision_model_gives_torchvisions_features(tmp_path, monkeypatch):
    weights, model = torchvision.models.ResNet18_Weights.DEFAULT, torchvision.models.resnet18()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(model.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    model.fc = torch.nn.Identity()
    assert_close(features("torchvision/resnet18"), model.eval()(weights.transforms()(IMAGE)[None]))


def test_an_unknown_model_is_refused():
    with pytest.raises(InputError, match="Check the name and the network"):
        univ_ray.load("nobody/no-such-model")


def test_onnx_export_agrees_with_torch(tmp_path):
    saved(tmp_path / "a", 16)
    saved(tmp_path / "b", 24)
    name = f"{tmp_path}/a+{tmp_path}/b"
    assert main(["export", "--model", name, "--out", str(tmp_path / "out/m.onnx")]) == 0
    inputs = {"image": np.asarray(IMAGE)}
    (found,) = onnxruntime.InferenceSession(tmp_path / "out/m.onnx").run(["features"], inputs)
    assert np.allclose(found, features(name), atol=1e-3)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {
        "m.onnx",
        ".m.onnx.univ-ray.json",
    }
