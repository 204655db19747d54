"""Hugging Face image models: what their settings say about them, and their weights."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from univ_ray.data.images import View
from univ_ray.models.backbones import TransformersBackbone, import_transformers
from univ_ray.models.preprocessing import RGB, Unsupported, colour_map, matching_view
from univ_ray.models.spec import gives_only_patches

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def details(name: str) -> dict[str, Any]:
    """Find the view, mean, std and config of its spec."""
    transformers = import_transformers()
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)

    def transform(image: Image.Image) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    views = list(_views(processor.to_dict()))
    mean, std, order = colour_map(transform)
    view = matching_view(transform, views, mean, std, order)
    stated = _stated_colours(processor)
    as_stated = np.allclose(stated, (mean, std), rtol=1e-3, atol=1e-5)
    if as_stated:  # Their exact digits are part of cache keys.
        mean, std = stated
    config = _config(name)
    if not as_stated or view != views[0]:
        config["univ_ray_probed"] = True
    if tuple(order) != RGB:
        config["univ_ray_channels"] = order
    return {"view": view, "mean": mean, "std": std, "config": config}


def _stated_colours(processor: Any) -> list[list[float]]:
    normalizes = getattr(processor, "do_normalize", False)
    stated = (processor.image_mean, processor.image_std) if normalizes else (0, 1)
    return [np.broadcast_to(values, 3).tolist() for values in stated]


def _views(settings: dict[str, Any]) -> Iterator[View]:
    """Yield what processors mean by these settings, the usual meaning first."""
    size = settings["size"]
    interpolation = Image.Resampling(settings["resample"]).name.lower()
    if size.get("longest_edge") or size.get("height") != size.get("width"):
        raise Unsupported(f"its input is not square: {size}")
    side = size.get("shortest_edge") or size["height"]
    share = settings.get("crop_pct")
    crop = settings["crop_size"]["height"] if settings.get("do_center_crop") else side
    if share and size.get("shortest_edge"):  # ConvNeXt's and ResNet's rule
        crops = side < 384
        yield View(side, int(side / share) if crops else side, interpolation, squash=not crops)
    yield View(crop, side, interpolation, squash=not size.get("shortest_edge"))
    # PoolFormer's rule, and LeViT's
    yield View(crop, int(side / share if share else 256 / 224 * side), interpolation)


def _config(name: str) -> dict[str, Any]:
    """Give the image encoder's config, as loading leaves it, and how to read its features."""
    transformers = import_transformers()
    whole = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    stored = _stored_types(name)
    dtype = whole.dtype or next(filter(None, stored.values()))
    with torch.device("meta"):
        encoder = transformers.AutoModel.from_config(
            getattr(whole, "vision_config", whole), dtype=dtype, trust_remote_code=False
        )
    config = encoder.config.to_dict()
    # A classifier's checkpoint has no pooler, and transformers would fill in a random one.
    needs_pooler = any(key.startswith("pooler.") for key in encoder.state_dict())
    if needs_pooler and not any("pooler" in key.split(".") for key in stored):
        config["univ_ray_pooler"] = False
    if config["model_type"] == "vit_mae" and config["mask_ratio"]:  # It masks in evaluation too.
        config["mask_ratio"] = 0.0
    if gives_only_patches(config):
        config["univ_ray_mean_of_tokens"] = True
    return config


def _stored_types(name: str) -> dict[str, torch.dtype | None]:
    """List the checkpoint's tensors by name, each with its type if that is floating-point."""
    import huggingface_hub as hub

    try:
        if Path(name).is_dir():
            metadata = hub.get_local_safetensors_metadata(name)
        elif isinstance(cached := hub.try_to_load_from_cache(name, "model.safetensors"), str):
            metadata = hub.get_local_safetensors_metadata(Path(cached).parent)
        else:
            metadata = hub.get_safetensors_metadata(name)
    except Exception:  # transformers finds weights in more places, or says what is wrong.
        model, missing = _pretrained(name)
        return {key: model.dtype for key in model.state_dict() if key not in missing}
    files = metadata.files_metadata
    return {
        key: _FLOATS.get(files[file].tensors[key].dtype)
        for key, file in sorted(metadata.weight_map.items())
    }


def _pretrained(name: str) -> tuple[Any, set[str]]:
    """Load the whole model, and name the tensors that its checkpoint lacks."""
    model, loading = import_transformers().AutoModel.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    return model, set(loading["missing_keys"])


def load(name: str, config: dict[str, Any]) -> TransformersBackbone:
    model, missing = _pretrained(name)
    if hasattr(model.config, "vision_config"):  # CLIP and its kin: the image tower alone
        used = model.vision_model
        backbone = TransformersBackbone.from_config(config)
        tower = getattr(backbone.encoder, "vision_model", backbone.encoder)
        tower.load_state_dict(used.state_dict())
    else:
        used = model
        backbone = TransformersBackbone(model, config)
    matrices = {weight for weight in used.parameters() if weight.ndim > 1}
    for key, weight in model.named_parameters():
        if key in missing and key.endswith(".weight") and weight in matrices:
            raise Unsupported(f"its checkpoint lacks {key}, which would be random")
    return backbone


def check_output(backbone: TransformersBackbone, output: Any) -> None:
    """Refuse an encoder whose first token would stand for the image, and is only a patch."""
    pools = getattr(output, "pooler_output", None) is not None or backbone.averages
    has_token = any(re.search("cls|class", key) for key, _ in backbone.named_parameters())
    if not (pools or has_token or output.last_hidden_state.ndim == 4):
        raise Unsupported("it has neither a pooled output nor a class token")
