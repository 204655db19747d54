"""Pretrained models from timm, torchvision and Hugging Face, each with its own preprocessing."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image
from torch import nn

from univ_ray.data.images import View
from univ_ray.data.samples import Samples
from univ_ray.descriptors.options import DescriptorOptions, descriptor_named, vocabulary_images
from univ_ray.errors import InputError
from univ_ray.networks import backbones
from univ_ray.networks.network import Network
from univ_ray.networks.spec import NetworkSpec, raw_input_spec


def fetch(name: str, images: Samples | None = None) -> Network:
    """The model without its classifier, downloaded by its own library if need be.

    `NAME@SIZE` gives it images of another size, cropped in the same proportion.
    """
    if options := descriptor_named(name):
        return _descriptor(options, vocabulary_images(name, options, images))
    sized = re.fullmatch(r"(.+)@([1-9]\d{0,3})", name)
    size = int(sized[2]) if sized else None
    qualified = backbones.qualified_name(sized[1] if sized else name)
    library, _, model = qualified.partition("/")
    fetchers: dict[str, Callable[[str], tuple[nn.Module, dict[str, Any]]]] = {
        "timm": functools.partial(_timm, size=size),
        "torchvision": _torchvision,
        "transformers": _transformers,
    }
    if library not in fetchers:
        raise InputError(f"{name!r} has no pretrained weights. Try timm/resnet18.a1_in1k.")
    try:
        backbone, details = fetchers[library](model)
    except InputError:
        raise
    except Exception as error:  # Three libraries and their HTTP clients, each with its own types.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"{name}: not a folder with a model, and it cannot be loaded from {library} ({cause}). "
            "Check the name and the network."
        ) from error
    if size:
        view = details["view"]
        details["view"] = replace(view, size=size, resize=round(view.resize * size / view.size))
    return Network(NetworkSpec(backbone=qualified, **details), backbone).eval()


def _descriptor(options: DescriptorOptions, images: Samples) -> Network:
    from univ_ray.descriptors.learning import learn_descriptor, view_of

    spec = raw_input_spec("descriptor", view_of(options), config=options.model_dump(exclude={"on"}))
    return Network(spec, learn_descriptor(options, images)).eval()


def _timm(name: str, size: int | None) -> tuple[nn.Module, dict[str, Any]]:
    import timm

    backbone = backbones.timm_backbone(name, size, pretrained=True)
    config = timm.data.resolve_model_data_config(backbone)
    side = config["input_size"][-1]
    resize = math.floor(side / config["crop_pct"])
    view = View(side, resize, config["interpolation"], squash=config["crop_mode"] == "squash")
    return backbone, {"view": view, "mean": config["mean"], "std": config["std"]}


def _torchvision(name: str) -> tuple[nn.Module, dict[str, Any]]:
    import torchvision

    model, _, tag = name.partition(".")
    weights = torchvision.models.get_model_weights(model)[tag.upper() or "DEFAULT"]
    transform = weights.transforms()
    view = View(transform.crop_size[0], transform.resize_size[0], transform.interpolation.value)
    mean, std = transform.mean, transform.std
    if model in ("googlenet", "inception_v3"):
        mean = std = [0.5] * 3
    backbone = backbones.torchvision_backbone(model, view.size, weights)
    return backbone, {"view": view, "mean": mean, "std": std}


def _transformers(name: str) -> tuple[nn.Module, dict[str, Any]]:
    transformers = backbones.import_transformers()
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    encoder, loading = transformers.AutoModel.from_pretrained(
        name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if hasattr(encoder.config, "vision_config"):  # CLIP and its kin: the image tower alone
        tower = encoder.vision_model.state_dict()
        encoder = transformers.AutoModel.from_config(encoder.config.vision_config)
        getattr(encoder, "vision_model", encoder).load_state_dict(tower)
    config = encoder.config.to_dict()
    # A classifier's checkpoint has no pooler, and transformers would fill in a random one.
    if any(key.startswith("pooler.") for key in loading["missing_keys"]):
        encoder.pooler, config["univ_ray_pooler"] = None, False
    details = {"view": _processor_view(processor), "config": config}
    normalizes = getattr(processor, "do_normalize", False)
    details["mean"] = processor.image_mean if normalizes else [0] * 3
    details["std"] = processor.image_std if normalizes else [1] * 3
    return backbones.TransformersBackbone(encoder.float()), details


def _processor_view(processor: Any) -> View:
    settings = processor.to_dict()
    size, interpolation = settings["size"], Image.Resampling(settings["resample"]).name.lower()
    if size.get("longest_edge") or size.get("height") != size.get("width"):
        raise ValueError(f"its input is not square: {size}")
    side = size.get("shortest_edge") or size["height"]
    if settings.get("crop_pct") and size.get("shortest_edge"):  # ConvNeXt's and ResNet's rule
        crops = side < 384
        resize = int(side / settings["crop_pct"]) if crops else side
        return View(side, resize, interpolation, squash=not crops)
    crop = settings["crop_size"]["height"] if settings.get("do_center_crop") else side
    return View(crop, side, interpolation, squash=not size.get("shortest_edge"))


def output_layer(name: str) -> tuple[nn.Linear, list[str], list[str]]:
    """A pretrained classifier's last layer, and its classes' names and nodes."""
    library, _, model = backbones.qualified_name(name.partition("@")[0]).partition("/")
    names: list[str] = []
    if library == "timm":
        import timm

        whole = timm.create_model(model, pretrained=True)
        layer = whole.get_classifier()
    elif library == "torchvision":
        import torchvision

        model, _, tag = model.partition(".")
        weights = torchvision.models.get_model_weights(model)[tag.upper() or "DEFAULT"]
        whole, names = (
            torchvision.models.get_model(model, weights=weights),
            weights.meta["categories"],
        )
        layer = [None, *(m for m in whole.modules() if isinstance(m, nn.Linear))][-1]
    else:
        layer = None
    if not isinstance(layer, nn.Linear):
        raise InputError(f"{name}: a ready bank is a timm or torchvision model with a classifier.")

    from timm.data import ImageNetInfo, infer_imagenet_subset

    if subset := infer_imagenet_subset({"num_classes": layer.out_features}):
        info = ImageNetInfo(subset)
        return layer, info.label_descriptions(), list(info.label_names())
    names = names or [f"class {number}" for number in range(layer.out_features)]
    return layer, names, names
