"""Pretrained models from timm, torchvision and Hugging Face, each with its own preprocessing."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from univ_ray.data.images import View
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.models import backbones, huggingface
from univ_ray.models.descriptors.options import descriptor_named, vocabulary_images
from univ_ray.models.devices import as_input
from univ_ray.models.layers import tapped
from univ_ray.models.network import Network
from univ_ray.models.preprocessing import Unsupported, matching_view, picture
from univ_ray.models.spec import NetworkSpec, raw_input_spec, sized


def describe(name: str) -> NetworkSpec:
    """Give the spec of a library's model or a descriptor, without fetching its weights.

    `NAME@SIZE` gives it images of another size, cropped in the same proportion.
    """
    if options := descriptor_named(name):
        return raw_input_spec("descriptor", options.view, config=options.model_dump(exclude={"on"}))
    bare, size = sized(name)
    qualified = backbones.qualified_name(bare)
    library, _, model = qualified.partition("/")
    readers = {"timm": _timm, "torchvision": _torchvision, "transformers": huggingface.details}
    if library not in readers:
        raise InputError(f"{name!r} has no pretrained weights. Try timm/resnet18.a1_in1k.")
    with _explained(name, library):
        details = readers[library](model)
    if size:
        view = details["view"]
        details["view"] = replace(view, size=size, resize=round(view.resize * size / view.size))
    return NetworkSpec(backbone=qualified, **details)


def fetch(name: str, images: Samples | None = None) -> Network:
    """Load the model without its classifier, downloaded by its own library if need be."""
    spec = describe(name)
    if options := descriptor_named(name):
        from univ_ray.models.descriptors.learning import learn_descriptor

        learnt = learn_descriptor(options, vocabulary_images(name, options, images))
        return Network(spec, learnt).eval()
    library, _, model = spec.backbone.partition("/")
    with _explained(name, library):
        if library == "timm":
            backbone = backbones.timm_backbone(model, sized(name)[1], pretrained=True)
        elif library == "torchvision":
            backbone = backbones.torchvision_backbone(model, spec.view.size, _weights(model))
        else:
            backbone = huggingface.load(model, spec.config or {})
        return _checked(spec, backbone)


@contextlib.contextmanager
def _explained(name: str, library: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Unsupported as reason:
        raise InputError(
            f"{name}: {reason}. Choose another model, or compute its features with {library} "
            "and give them to `univ-ray linear`."
        ) from None
    except Exception as error:  # Three libraries and their HTTP clients, each with its own types.
        cause = str(error).strip().partition("\n")[0][:300]
        raise InputError(
            f"{name}: not a folder with a model, and it cannot be loaded from {library} ({cause}). "
            "Check the name and the network."
        ) from error


@torch.no_grad()
def _checked(spec: NetworkSpec, backbone: nn.Module) -> Network:
    """Build the network, if its features stand for the whole image and are the same each time.

    Building it runs it once. Only one that drew random numbers then is run again.
    """
    encoders = ["encoder"] if isinstance(backbone, backbones.TransformersBackbone) else []
    before = torch.get_rng_state()
    with tapped(backbone, encoders) as outputs:
        network = Network(spec, backbone).eval()
    if isinstance(backbone, backbones.TransformersBackbone):
        huggingface.check_output(backbone, outputs["encoder"])
    if not torch.equal(before, torch.get_rng_state()):
        images = as_input(torch.from_numpy(spec.view.cut(picture()))[None])
        first, second = network(images), network(images)
        if (first - second).norm() > 1e-4 * first.norm():
            raise Unsupported("its features of one image differ from run to run")
    return network


def _timm(name: str) -> dict[str, Any]:
    import timm

    registered = timm.get_pretrained_cfg(name)
    if registered is None or not registered.has_weights:
        raise ValueError("it has no pretrained weights")
    settings = registered.to_dict()
    if name.startswith("vitamin_xlarge_336"):  # timm gives it another entry's weights and settings.
        with torch.device("meta"):
            settings = backbones.timm_backbone(name).pretrained_cfg
    config = timm.data.resolve_data_config(pretrained_cfg=settings)
    side = config["input_size"][-1]
    mean, std = config["mean"], config["std"]
    resize = math.floor(side / config["crop_pct"])
    view = View(side, resize, config["interpolation"], squash=config["crop_mode"] == "squash")
    view = matching_view(timm.data.create_transform(**config), [view], mean, std)
    return {"view": view, "mean": mean, "std": std}


def _weights(name: str) -> Any:
    import torchvision

    model, _, tag = name.partition(".")
    return torchvision.models.get_model_weights(model)[tag.upper() or "DEFAULT"]


def _torchvision(name: str) -> dict[str, Any]:
    transform = _weights(name).transforms()
    view = View(transform.crop_size[0], transform.resize_size[0], transform.interpolation.value)
    mean, std = transform.mean, transform.std
    view = matching_view(transform, [view], mean, std)
    if name.partition(".")[0] in ("googlenet", "inception_v3"):
        mean = std = [0.5] * 3
    return {"view": view, "mean": mean, "std": std}


def output_classes(name: str) -> tuple[list[str], list[str]]:
    """List the names and the nodes of a pretrained classifier's classes."""
    import timm

    library, _, model = describe(name).backbone.partition("/")
    names = _weights(model).meta["categories"] if library == "torchvision" else []
    if library == "timm":
        names = [f"class {number}" for number in range(timm.get_pretrained_cfg(model).num_classes)]
    if not names:
        raise InputError(f"{name}: a ready bank is a timm or torchvision model with a classifier.")
    if subset := timm.data.infer_imagenet_subset({"num_classes": len(names)}):
        info = timm.data.ImageNetInfo(subset)
        return info.label_descriptions(), list(info.label_names())
    return names, names


def output_layer(name: str) -> nn.Module:
    """Fetch a timm or torchvision classifier's last layer."""
    import timm
    import torchvision

    library, _, model = describe(name).backbone.partition("/")
    if library == "timm":
        return timm.create_model(model, pretrained=True).get_classifier()
    whole = torchvision.models.get_model(model.partition(".")[0], weights=_weights(model))
    return [whole, *(m for m in whole.modules() if isinstance(m, nn.Linear))][-1]
