"""A network under a linear head, as a folder that timm's or transformers' own loader opens.

Each folder is loaded again in that way, and held to the network. A model that has no such form
raises `Unsupported`, with the reason.
"""

import contextlib
import copy
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image
from torch import nn

from univ_ray.data.pixel_scale import PixelScale
from univ_ray.models.backbones import import_transformers
from univ_ray.models.devices import as_input, standardize
from univ_ray.models.network import Network
from univ_ray.models.preprocessing import Transform, Unsupported, matching_view, picture
from univ_ray.models.spec import TEXT_SPACE, ModelSpec
from univ_ray.models.to_timm import convert_to_timm

_TOLERANCE = 1e-3  # of the largest logit


@dataclass(frozen=True)
class LinearHead:
    """A layer whose softmax or, if multi-label, whose sigmoid gives the probabilities."""

    weights: np.ndarray
    biases: np.ndarray
    classes: list[str]
    multi_label: bool

    @property
    def problem_type(self) -> str:
        return f"{'multi' if self.multi_label else 'single'}_label_classification"


def check_spec(spec: ModelSpec, pixel_scale: PixelScale | None) -> None:
    """Refuse, without loading it, a model that is more than a library's network and a head."""
    network, *others = spec.networks
    if others or network.backbone == "fusion":
        raise Unsupported("it fuses several networks")
    if network.readout:
        raise Unsupported("its classifier reads several layers, each at unit length")
    if spec.normalize or network.backbone == TEXT_SPACE:
        raise Unsupported("it rescales each image's features before its classifier")
    if not network.backbone.startswith(("timm/", "transformers/")):
        raise Unsupported(f"its network, {network.backbone}, is neither timm's nor transformers'")
    if network.neck or network.growth or network.projection:
        raise Unsupported("it has further layers between its network and its classifier")
    if pixel_scale and (pixel_scale.white or pixel_scale.bands):
        raise Unsupported("it scales 16-bit values or chooses bands, which those libraries cannot")


@torch.no_grad()
def write_timm_folder(network: Network, head: LinearHead, folder: Path) -> None:
    """Write what `timm.create_model("local-dir:FOLDER", pretrained=True)` opens."""
    spec, view = network.spec, network.spec.view
    library, _, name = spec.backbone.partition("/")
    if library == "timm":
        arguments = timm.models.get_model_args(network.backbone)
        weights = network.backbone.state_dict()
    else:
        name, arguments, weights = convert_to_timm(network.backbone.encoder, view.size)
    model = timm.create_model(name, **arguments | {"num_classes": len(head.classes)})
    model.load_state_dict(weights, strict=False)  # The check below notices what is missing.
    layers = model.get_classifier()
    for layer in layers if isinstance(layers, tuple) else [layers]:  # DeiT averages two.
        _fill_layer(layer, network, head)
    if library != "timm":  # These describe other weights.
        for key in ("tag", "license", "origin_url", "paper_name", "paper_ids"):
            model.pretrained_cfg.pop(key, None)
    preprocessing = {
        "input_size": (3, view.size, view.size),
        "interpolation": view.interpolation,
        "mean": spec.mean,
        "std": spec.std,
        # timm divides by it and rounds down.
        "crop_pct": 1.0 if view.size == view.resize else view.size / (view.resize + 0.5),
        "crop_mode": "squash" if view.squash else "center",
    }
    about = {"label_names": head.classes, "problem_type": head.problem_type}
    timm.models.save_for_hf(
        model, folder, about, safe_serialization=True, data_config=preprocessing
    )
    config = json.loads((file := folder / "config.json").read_text("utf-8"))
    config.get("model_args", {}).pop("num_classes", None)  # transformers would pass it twice.
    file.write_text(json.dumps(config, indent=2), "utf-8")

    loaded = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    _check_agreement(network, head, transform, loaded)


@torch.no_grad()
def write_transformers_folder(network: Network, head: LinearHead, folder: Path) -> bool:
    """Write what `AutoModelForImageClassification` opens, and say whether that needs timm.

    transformers wraps timm's models. That also serves SigLIP, whose classifier in transformers
    leaves out the attention pooling on which our head sits.
    """
    transformers = import_transformers()
    model_type = (network.spec.config or {}).get("model_type")
    needs_timm = model_type in (None, "siglip_vision_model")
    if needs_timm:
        write_timm_folder(network, head, folder)
    else:
        _build_transformers_model(network, head).save_pretrained(folder)
        _build_processor(network).save_pretrained(folder)

    loaded = transformers.AutoModelForImageClassification.from_pretrained(folder).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    _check_agreement(
        network,
        head,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
        lambda pixels: loaded(pixel_values=pixels).logits,
    )
    return needs_timm


def _build_transformers_model(network: Network, head: LinearHead) -> Any:
    transformers = import_transformers()
    encoder: Any = network.backbone.encoder
    config = copy.deepcopy(encoder.config)
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise Unsupported(f"transformers has no classifier on its {config.model_type}")
    config.id2label = dict(enumerate(head.classes))
    config.label2id = {name: index for index, name in enumerate(head.classes)}
    config.problem_type = head.problem_type
    model = transformers.AutoModelForImageClassification.from_config(config, dtype=torch.float32)
    model.base_model.load_state_dict(encoder.state_dict(), strict=False)
    *_, last = (module for module in model.modules() if isinstance(module, nn.Linear))
    _fill_layer(last, network, head)
    return model


def _build_processor(network: Network) -> Any:
    view = network.spec.view
    sides = ("height", "width")
    return import_transformers().BitImageProcessor(
        size=dict.fromkeys(sides if view.squash else ["shortest_edge"], view.resize),
        crop_size=dict.fromkeys(sides, view.size),
        resample=Image.Resampling[view.interpolation.upper()],
        image_mean=list(network.spec.mean),
        image_std=list(network.spec.std),
    )


def _fill_layer(layer: nn.Module, network: Network, head: LinearHead) -> None:
    """Put the head into a library's last layer. Its inputs beyond our features get no weight.

    transformers' DINOv2, for one, reads the mean of the patches after the class token.
    """
    if not isinstance(layer, nn.Linear | nn.Conv2d) or layer.bias is None:
        raise Unsupported("its library's classifier is not one linear layer")
    if layer.weight.shape[1] < network.width or len(layer.bias) != len(head.classes):
        raise Unsupported("its library's classifier reads other features than ours")
    (scale,) = network.spec.scales or [1]
    weights = layer.weight.zero_().view(len(head.classes), -1)
    weights[:, : network.width] = scale * torch.tensor(head.weights)
    layer.bias.copy_(torch.tensor(head.biases))


def _check_agreement(
    network: Network,
    head: LinearHead,
    transform: Transform,
    compute_logits: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    spec = network.spec
    try:
        matching_view(transform, [spec.view], spec.mean, spec.std)
    except Unsupported:
        raise Unsupported("that library cannot resize and crop images as it does") from None
    ramps = spec.view.cut(picture())
    noise = np.random.default_rng(0).integers(0, 256, ramps.shape, np.uint8)
    images = as_input(torch.from_numpy(np.stack([ramps, noise])))
    expected = network(images).numpy() @ head.weights.T + head.biases
    with contextlib.suppress(ValueError, RuntimeError):  # It may refuse this input size.
        logits = compute_logits(standardize(images, network.mean, network.std)).numpy()
        if np.abs(logits - expected).max() <= _TOLERANCE * np.abs(expected).max():
            return
    raise Unsupported("its library's classifier reads other features than ours")
