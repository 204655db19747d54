"""Tiny CLIP- and SigLIP-style models that have learnt the names of colours."""

import functools

import pytest
import tokenizers
import torch
import transformers as hf

from tests.helpers import COLOURS, picture
from tests.models.test_pretrained import SQUARE, TINY, VIT, saved
from univ_ray.data.class_names import PROMPTS


def make_tokenizer():
    vocabulary = {word: i for i, word in enumerate(["<pad>", "<unk>", "a", "<eos>", *COLOURS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 3)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")


def train_on_colours(kind, folder):
    torch.manual_seed(0)
    tokenizer, processor = make_tokenizer(), hf.SiglipImageProcessor(size=SQUARE)
    text = TINY | {"vocab_size": len(tokenizer), "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=VIT, projection_dim=8)
    model = hf.AutoModel.from_config(config)
    model.logit_scale.requires_grad_(False).fill_(2.3)
    texts = [prompt.format(colour).lower() for prompt in PROMPTS for colour in COLOURS]
    rules = {"padding": "max_length", "max_length": 12, "return_attention_mask": kind == "clip"}
    tokens = tokenizer(texts, return_tensors="pt", **rules)
    images = [picture(index, colour) for index in range(4) for colour in COLOURS]
    pixels = processor(images, return_tensors="pt")
    truth = (torch.arange(len(images)) % len(COLOURS))[:, None].expand(-1, len(PROMPTS))
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(80):
        logits = model(**tokens, **pixels).logits_per_image.view(len(images), len(PROMPTS), -1)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits.transpose(1, 2), truth).backward()
        optimizer.step()
    return saved(folder, model.eval(), tokenizer, processor)


@pytest.fixture(scope="session")
def colour_model(tmp_path_factory):
    """Gives the folder of the `clip` model, which has a visual projection, or of the `siglip`."""
    return functools.cache(lambda kind: train_on_colours(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(params=["clip", "siglip"])
def model(request, colour_model):
    return colour_model(request.param)


@pytest.fixture
def clip(colour_model):
    return colour_model("clip")
