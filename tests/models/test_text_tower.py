"""Class vectors from a text tower, held to the logits that transformers computes."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf

from tests.helpers import picture
from tests.models.test_pretrained import SQUARE, TINY, VIT, saved, vit
from tests.pretrained import SIGLIP, needs
from univ_ray.data.class_names import name_classes, read_classes
from univ_ray.errors import InputError
from univ_ray.models.devices import as_input
from univ_ray.models.pretrained import describe, fetch
from univ_ray.models.text_tower import TextTower, find_text_tower, has_text_tower

WORDS = ["<pad>", "<unk>", "a", "<eos>", "photo", "of", "heron", "barn", "owl", "tall", "bird"]
TEXT = TINY | {"vocab_size": len(WORDS), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
SIGLIP_RULES = {"padding": "max_length", "max_length": 64, "return_attention_mask": False}
KINDS = {
    "clip": {"padding": True},
    "chinese_clip": {"padding": True},
    "metaclip_2": {"padding": True},
    "aimv2": {"padding": True},
    "siglip": SIGLIP_RULES,
}


@pytest.fixture(autouse=True)
def _inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def make_tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 3)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def save_dual_encoder(kind, folder):
    config = hf.AutoConfig.for_model(kind, text_config=TEXT, vision_config=VIT, projection_dim=8)
    model = hf.AutoModel.from_config(config).eval()
    for weight in model.parameters():  # As initialised, they all but ignore their input.
        weight += 0.3 * torch.randn_like(weight)
    return model, saved(folder, model, make_tokenizer(), hf.SiglipImageProcessor(size=SQUARE))


def both_sides(name, side):
    """Give our features of some images, and the library's own input for them."""
    images = [picture(str(index), side=6, noise=120).resize((side, side)) for index in range(3)]
    network = fetch(name)
    crops = torch.from_numpy(np.stack([network.spec.view.cut(image) for image in images]))
    theirs = hf.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    return network(as_input(crops)).numpy(), theirs


@pytest.mark.parametrize("kind", KINDS)
def test_names_on_our_features_give_the_librarys_logits(kind, tmp_path):
    model, name = save_dual_encoder(kind, tmp_path)
    features, images = both_sides(name, 32)
    texts = ["a photo of barn owl", "a photo of heron", "a photo of tall tall bird"]
    output = model(**make_tokenizer()(texts, return_tensors="pt", **KINDS[kind]), **images)
    np.testing.assert_allclose(features, model.vision_model(**images).pooler_output, atol=1e-4)

    classes = name_classes(["BarnOwl", "heron", "tall_tall_bird"])
    head = TextTower(name, precision="fp32").build_head(classes, ["a photo of {}"])
    for scaled in (features, features / np.abs(features).max(1, keepdims=True)):
        np.testing.assert_allclose(head.logits(scaled), output.logits_per_image, atol=1e-3)
    assert (
        (features @ head.weights.T).argmax(1) == output.logits_per_image.numpy().argmax(1)
    ).all()


@pytest.mark.parametrize("kind", ["clip", "siglip"])
def test_texts_keep_their_order_in_any_batch_and_precision(kind, tmp_path, monkeypatch):
    name = save_dual_encoder(kind, tmp_path)[1]
    tower, texts = TextTower(name, precision="fp32"), ["tall barn owl", "a", "bird " * 200, "heron"]
    alone = np.concatenate([tower.embed([text]) for text in texts])
    monkeypatch.setattr("univ_ray.models.text_tower._TEXTS_AT_ONCE", 3)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "empty"))
    np.testing.assert_allclose(TextTower(name, precision="fp32").embed(texts), alone, atol=1e-5)
    np.testing.assert_allclose(TextTower(name, precision="bf16").embed(texts), alone, atol=0.03)


def test_a_class_is_the_mean_of_its_prompts_and_descriptions(tmp_path):
    tower = TextTower(save_dual_encoder("siglip", tmp_path)[1], precision="fp32")
    head = tower.build_head(read_classes({"heron": "Tall Bird", "owl": []}), ["{}", "a {}"])
    vectors = tower.embed(["heron", "a heron", "tall bird", "owl", "a owl"])
    means = np.array([[1, 1, 2, 0, 0], [0, 0, 0, 1, 1]]) @ vectors
    expected = tower.scale * means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(head.weights, expected, atol=1e-4)


def test_a_model_without_a_text_tower_is_refused(tmp_path):
    model, clip = save_dual_encoder("clip", tmp_path / "clip")
    assert has_text_tower(clip)
    assert has_text_tower(f"{clip}@32")
    for name in (saved(tmp_path / "vit", *vit()), "torchvision/resnet18", "bow", f"{clip}+{clip}"):
        assert not has_text_tower(name)
        with pytest.raises(InputError, match=r"no text tower.*siglip2"):
            TextTower(name)
    saved(clip, hf.CLIPForImageClassification(model.config))
    with pytest.raises(InputError, match="text tower would be random"):
        TextTower(clip)


def test_cached_texts_need_no_network_until_the_weights_change(tmp_path, monkeypatch):
    name = save_dual_encoder("clip", tmp_path)[1]
    classes = read_classes("heron,owl")
    first = TextTower(name).build_head(classes)
    with monkeypatch.context() as patch:
        patch.delattr("univ_ray.models.huggingface.load_model")
        again = TextTower(name).build_head(classes[::-1])
    np.testing.assert_array_equal(again.weights, first.weights[::-1])
    np.testing.assert_array_equal(again.projection, first.projection)
    save_dual_encoder("clip", tmp_path)
    assert np.abs(TextTower(name).build_head(classes).weights - first.weights).max() > 0.1


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path, monkeypatch):
    name = save_dual_encoder("siglip", tmp_path / "model")[1]
    expected = TextTower(name).embed(["heron"])
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    np.testing.assert_array_equal(TextTower(name).embed(["heron"]), expected)


@pytest.mark.parametrize("kind", KINDS)
def test_a_network_leads_back_to_its_text_tower(kind, tmp_path):
    name = save_dual_encoder(kind, tmp_path / "both")[1]
    spec = describe(name)
    assert find_text_tower(spec) == name
    assert find_text_tower(spec.model_copy(update={"neck": 8})) is None
    assert find_text_tower(describe(saved(tmp_path / "vit", *vit()))) is None
    (tmp_path / "both/tokenizer.json").unlink()
    assert find_text_tower(spec) is None


@needs(SIGLIP)
def test_the_default_model_gives_the_librarys_logits():
    features, images = both_sides(SIGLIP, 224)
    texts = ["this is a photo of barn owl.", "this is a photo of red noise."]
    tokens = hf.AutoTokenizer.from_pretrained(SIGLIP)(texts, return_tensors="pt", **SIGLIP_RULES)
    output = hf.AutoModel.from_pretrained(SIGLIP)(**tokens, **images)
    np.testing.assert_allclose(features, output.vision_model_output.pooler_output, atol=1e-3)
    classes = read_classes("Barn_Owl,red noise")
    head = TextTower(precision="fp32").build_head(classes, ["This is a photo of {}."])
    np.testing.assert_allclose(head.logits(features), output.logits_per_image, atol=0.01)
