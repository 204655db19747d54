"""Pretrained models from timm, torchvision and Hugging Face, each with its own preprocessing."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from univ_ray.data.images import View
from univ_ray.data.samples import Samples
from univ_ray.errors import InputError
from univ_ray.models import backbones, huggingface
from univ_ray.models.checkpoints import Checkpoint, explain_failure
from univ_ray.models.descriptors.options import parse_descriptor, vocabulary_images
from univ_ray.models.devices import as_input
from univ_ray.models.hub import split_commit
from univ_ray.models.layers import record_layers
from univ_ray.models.libraries import find_checkpoint, find_commit
from univ_ray.models.network import Network
from univ_ray.models.preprocessing import Unsupported, matching_view, picture
from univ_ray.models.spec import NetworkSpec, raw_input_spec, split_size


def describe(name: str) -> NetworkSpec:
    """Give the spec of a library's model or a descriptor, without fetching its weights.

    `NAME@SIZE` gives it images of another size, cropped in the same proportion.
    """
    if options := parse_descriptor(name):
        return raw_input_spec("descriptor", options.view, config=options.model_dump(exclude={"on"}))
    bare, size = split_size(name)
    with _explain(bare):
        if checkpoint := find_checkpoint(bare):
            details = _describe_checkpoint(checkpoint)
        else:
            details = _describe_registered(backbones.qualified_name(bare))
    if size:
        view = details["view"]
        details["view"] = replace(view, size=size, resize=round(view.resize * size / view.size))
    return NetworkSpec(**details, commit=find_commit(bare))


def _describe_checkpoint(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.is_timm:
        from univ_ray.models.timm_models import describe_saved

        return describe_saved(checkpoint)
    name = split_commit(checkpoint.name)[0]
    return {"backbone": f"transformers/{name}", **huggingface.describe(checkpoint)}


def _describe_registered(backbone: str) -> dict[str, Any]:
    from univ_ray.models.timm_models import describe_registered

    library, _, model = backbone.partition("/")
    if library not in ("timm", "torchvision"):
        raise InputError(f"{backbone!r} has no pretrained weights. Try timm/resnet18.a1_in1k.")
    details = describe_registered(model) if library == "timm" else _describe_torchvision(model)
    return {"backbone": backbone, **details}


def fetch(name: str, images: Samples | None = None) -> Network:
    """Load the model without its classifier, downloaded by its own library if need be."""
    spec = describe(name)
    if options := parse_descriptor(name):
        from univ_ray.models.descriptors.learning import learn_descriptor

        learnt = learn_descriptor(options, vocabulary_images(name, options, images))
        return Network(spec, learnt).eval()
    bare, size = split_size(name)
    with _explain(bare):
        return _build_checked(spec, _load_backbone(spec, find_checkpoint(bare), size))


def _load_backbone(spec: NetworkSpec, checkpoint: Checkpoint | None, size: int | None) -> nn.Module:
    library, _, model = spec.backbone.partition("/")
    if library == "torchvision":
        return backbones.torchvision_backbone(model, spec.view.size, _torchvision_weights(model))
    if checkpoint and library == "transformers":
        return huggingface.load_backbone(checkpoint, spec.config or {})
    from univ_ray.models.timm_models import load_saved, weights_source

    if checkpoint:
        return load_saved(checkpoint, spec)
    return backbones.timm_backbone(model, size, **weights_source(model))


@contextlib.contextmanager
def _explain(name: str) -> Iterator[None]:
    with explain_failure(name):
        try:
            yield
        except Unsupported as reason:
            raise InputError(
                f"{name}: {reason}. Choose another model, or compute its features with its own "
                "library and give them to `univ-ray linear`."
            ) from None


@torch.no_grad()
def _build_checked(spec: NetworkSpec, backbone: nn.Module) -> Network:
    """Build the network, if its features stand for the whole image and are the same each time.

    Building it runs it once. Only one that drew random numbers then is run again.
    """
    encoders = ["encoder"] if isinstance(backbone, backbones.TransformersBackbone) else []
    before = torch.get_rng_state()
    with record_layers(backbone, encoders) as outputs:
        network = Network(spec, backbone).eval()
    if isinstance(backbone, backbones.TransformersBackbone):
        huggingface.check_output(backbone, outputs["encoder"])
    if not torch.equal(before, torch.get_rng_state()):
        images = as_input(torch.from_numpy(spec.view.cut(picture()))[None])
        first, second = network(images), network(images)
        if (first - second).norm() > 1e-4 * first.norm():
            raise Unsupported("its features of one image differ from run to run")
    return network


def _torchvision_weights(name: str) -> Any:
    import torchvision

    model, _, tag = name.partition(".")
    return torchvision.models.get_model_weights(model)[tag.upper() or "DEFAULT"]


def _describe_torchvision(name: str) -> dict[str, Any]:
    transform = _torchvision_weights(name).transforms()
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
    names = _torchvision_weights(model).meta["categories"] if library == "torchvision" else []
    if library == "timm" and not find_checkpoint(split_size(name)[0]):
        names = [f"class {number}" for number in range(timm.get_pretrained_cfg(model).num_classes)]
    if not names:
        raise InputError(f"{name}: a ready bank is a classifier that timm or torchvision lists.")
    if subset := timm.data.infer_imagenet_subset({"num_classes": len(names)}):
        info = timm.data.ImageNetInfo(subset)
        return info.label_descriptions(), list(info.label_names())
    return names, names


def output_layer(name: str) -> nn.Module:
    """Fetch a timm or torchvision classifier's last layer."""
    import timm
    import torchvision

    from univ_ray.models.timm_models import weights_source

    library, _, model = describe(name).backbone.partition("/")
    if library == "timm":
        return timm.create_model(model, **weights_source(model)).get_classifier()
    whole = torchvision.models.get_model(
        model.partition(".")[0], weights=_torchvision_weights(model)
    )
    return [whole, *(m for m in whole.modules() if isinstance(m, nn.Linear))][-1]
