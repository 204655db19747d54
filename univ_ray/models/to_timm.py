"""DINOv2 and SigLIP's image tower, from transformers' modules to timm's `VisionTransformer`."""

import re
from typing import Any

import torch

from univ_ray.models.preprocessing import Unsupported

Weights = dict[str, torch.Tensor]

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
# Patterns in transformers' names, and their replacements, in order.
_RENAMED = {
    r"^vision_model\.": "",
    r"^embeddings\.patch_embedding(s\.projection)?": "patch_embed.proj",
    r"^embeddings\.cls_token": "cls_token",
    r"^encoder\.layers?\.": "blocks.",
    r"^(post_)?layernorm": "norm",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.": "attn_pool.",
    r"\.(self_attn|attention)\.": ".attn.",
    r"\.(out|o)_proj": ".proj",
    r"layer_norm(\d)": r"norm\1",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
}


def convert_to_timm(encoder: Any, size: int) -> tuple[str, dict[str, Any], Weights]:
    """Return timm's architecture, its arguments, and its weights for images of this size."""
    config = encoder.config
    if config.model_type not in ("dinov2", "siglip_vision_model"):
        raise Unsupported(f"timm has no counterpart of transformers' {config.model_type}")
    if config.hidden_act not in _ACTIVATIONS or getattr(config, "use_swiglu_ffn", False):
        raise Unsupported("its MLPs are of a kind that is not converted")
    weights = {_rename(name): tensor for name, tensor in encoder.state_dict().items()}
    width = config.hidden_size
    for kind in ("weight", "bias"):
        for block in range(config.num_hidden_layers):
            parts = [weights.pop(f"blocks.{block}.attn.{part}_proj.{kind}") for part in "qkv"]
            weights[f"blocks.{block}.attn.qkv.{kind}"] = torch.cat(parts)
        if (joined := weights.pop(f"attn_pool.attn.in_proj_{kind}", None)) is not None:
            weights[f"attn_pool.q.{kind}"] = joined[:width]
            weights[f"attn_pool.kv.{kind}"] = joined[width:]

    if config.model_type == "dinov2":  # It resizes its position embedding as it runs.
        architecture = "vit_base_patch14_dinov2"
        tokens = torch.zeros(1, 1 + (size // config.patch_size) ** 2, width)
        weights["pos_embed"] = encoder.embeddings.interpolate_pos_encoding(tokens, size, size)
    else:
        architecture = "vit_base_patch16_siglip_224"
        weights["pos_embed"] = weights["embeddings.position_embedding.weight"][None]
    hidden = len(weights["blocks.0.mlp.fc1.bias"])
    arguments = {
        "img_size": size,
        "patch_size": config.patch_size,
        "embed_dim": width,
        "depth": config.num_hidden_layers,
        "num_heads": config.num_attention_heads,
        # timm rounds the product down.
        "mlp_ratio": (hidden + 0.5) / width if hidden % width else hidden // width,
        "act_layer": _ACTIVATIONS[config.hidden_act],
    }
    return architecture, arguments, weights


def _rename(name: str) -> str:
    for pattern, replacement in _RENAMED.items():
        name = re.sub(pattern, replacement, name)
    return name
