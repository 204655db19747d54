"""Hugging Face image models: what their settings say about them, and their weights."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from univ_ray.data.images import View
from univ_ray.errors import InputError
from univ_ray.models.adapters import merge_adapter, read_adapter
from univ_ray.models.backbones import TransformersBackbone, import_transformers
from univ_ray.models.checkpoints import CONFIG, PROCESSOR_FILES, SHARD_INDEX, WEIGHTS, Checkpoint
from univ_ray.models.hub import split_commit
from univ_ray.models.initialization import SkipRandomInit
from univ_ray.models.preprocessing import RGB, Unsupported, colour_map, matching_view
from univ_ray.models.spec import gives_only_patches

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    """Find the view, mean, std and config of its spec."""
    config = _encoder_config(checkpoint)
    processor = _load_processor(checkpoint)

    def transform(image: Image.Image) -> torch.Tensor:
        return processor(image, return_tensors="pt")["pixel_values"][0]

    views = list(_views(processor.to_dict()))
    mean, std, order = colour_map(transform)
    view = matching_view(transform, views, mean, std, order)
    stated = _stated_colours(processor)
    as_stated = np.allclose(stated, (mean, std), rtol=1e-3, atol=1e-5)
    if as_stated:  # Their exact digits are part of cache keys.
        mean, std = stated
    if not as_stated or view != views[0]:
        config["univ_ray_probed"] = True
    if tuple(order) != RGB:
        config["univ_ray_channels"] = order
    return {"view": view, "mean": mean, "std": std, "config": config}


def _load_processor(checkpoint: Checkpoint) -> Any:
    sources = [checkpoint, checkpoint.base()] if checkpoint.is_adapter else [checkpoint]
    for source in sources:
        if any(file in source.files for file in PROCESSOR_FILES):
            return import_transformers().AutoImageProcessor.from_pretrained(
                source.fetch_settings(), trust_remote_code=False
            )
    raise InputError(
        f"{checkpoint.name}: it has no {PROCESSOR_FILES[0]}, which says how to resize and "
        "normalise its images. Save the image processor that it was trained with into its folder, "
        "with `processor.save_pretrained`."
    )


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


def read_config(checkpoint: Checkpoint) -> Any:
    """Read the transformers config of the model, or of an adapter's base model."""
    base = checkpoint.base() if checkpoint.is_adapter else checkpoint
    if "model_type" not in base.read_json(CONFIG):
        raise InputError(
            f"{base.name}: its {CONFIG} names no architecture of transformers or timm. Save the "
            "model with one of these libraries."
        )
    config = import_transformers().AutoConfig.from_pretrained(
        base.fetch(CONFIG), trust_remote_code=False
    )
    config.name_or_path = split_commit(base.name)[0]  # and not a path in this machine's cache
    return config


def _encoder_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Give the image encoder's config, as loading leaves it, and how to read its features."""
    transformers = import_transformers()
    whole = read_config(checkpoint)
    stored = _stored_types(checkpoint)
    dtype = whole.dtype or next(filter(None, stored.values()))
    settings = getattr(whole, "vision_config", whole)
    # AutoModel does not know the image towers of MetaCLIP 2, AltCLIP and ALIGN.
    tower = type(settings).__name__.replace("Config", "Model")
    is_unlisted = settings is not whole and type(settings) not in transformers.MODEL_MAPPING
    with torch.device("meta"):
        if is_unlisted:
            encoder = getattr(transformers, tower)(settings)
        else:
            encoder = transformers.AutoModel.from_config(
                settings, dtype=dtype, trust_remote_code=False
            )
    config = encoder.config.to_dict()
    if is_unlisted:
        config["univ_ray_class"] = tower
    # A classifier's checkpoint has no pooler, and transformers would fill in a random one.
    needs_pooler = any(key.startswith("pooler.") for key in encoder.state_dict())
    if needs_pooler and not any("pooler" in key.split(".") for key in stored):
        config["univ_ray_pooler"] = False
    if config["model_type"] == "vit_mae" and config["mask_ratio"]:  # It masks in evaluation too.
        config["mask_ratio"] = 0.0
    if gives_only_patches(config):
        config["univ_ray_mean_of_tokens"] = True
    return config


def _stored_types(checkpoint: Checkpoint) -> dict[str, torch.dtype | None]:
    """List the checkpoint's tensors by name, each with its type if that is floating-point."""
    import huggingface_hub as hub

    if checkpoint.is_adapter:
        model, missing = load_model(checkpoint)
        return {key: model.dtype for key in model.state_dict() if key not in missing}
    is_local = all((checkpoint.folder / file).exists() for file in checkpoint.weight_files())
    if checkpoint.snapshot and not checkpoint.snapshot.hub_error and not is_local:
        metadata = hub.get_safetensors_metadata(
            checkpoint.snapshot.repo, revision=checkpoint.commit
        )
    else:
        checkpoint.fetch_weights()
        metadata = hub.get_local_safetensors_metadata(checkpoint.folder)
    files = metadata.files_metadata
    return {
        key: _FLOATS.get(files[file].tensors[key].dtype)
        for key, file in sorted(metadata.weight_map.items())
    }


def load_model(checkpoint: Checkpoint, **options: Any) -> tuple[Any, set[str]]:
    """Load the model with any adapter merged in, and name the tensors that its files lack.

    `options` go to `from_pretrained`.
    """
    transformers = import_transformers()
    config = read_config(checkpoint)
    if not checkpoint.is_adapter:
        return load_weights(transformers.AutoModel, checkpoint, config, **options)
    tensors = read_adapter(checkpoint)
    model, missing = load_weights(transformers.AutoModel, checkpoint.base(), config, **options)
    prefix = f"{model.base_model_prefix}."
    if not any(key.startswith(prefix) for key in tensors):
        return model, missing - merge_adapter(model, checkpoint, tensors)
    # It was trained within a classifier, whose encoder may differ, as by having no pooler.
    is_text = model.main_input_name == "input_ids"
    task = "AutoModelForSequenceClassification" if is_text else "AutoModelForImageClassification"
    model, missing = load_weights(getattr(transformers, task), checkpoint.base(), config, **options)
    missing -= merge_adapter(model, checkpoint, tensors)
    return model.base_model, {key.removeprefix(prefix) for key in missing}


def load_weights(
    model_class: Any, checkpoint: Checkpoint, config: Any, **options: Any
) -> tuple[Any, set[str]]:
    """Load a model of this class, without any adapter, and name the tensors that its files lack."""
    files = checkpoint.fetch_weights()
    if WEIGHTS not in checkpoint.files:
        files.append(checkpoint.fetch(SHARD_INDEX))
    # Show transformers the weights alone: it would half load an adapter that lies beside them.
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file.name).symlink_to(file)
        model, loading = model_class.from_pretrained(
            folder,
            config=config,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    return model, set(loading["missing_keys"])


def load_backbone(checkpoint: Checkpoint, config: dict[str, Any]) -> TransformersBackbone:
    model, missing = load_model(checkpoint)
    if hasattr(model.config, "vision_config"):  # CLIP and its kin: the image tower alone
        used = model.vision_model
        with SkipRandomInit():  # All of its weights are loaded below.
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
