"""timm's models: those that it registers, and those that a user saved with `save_for_hf`."""

import math
from typing import Any

import safetensors.torch
import timm
import torch
from torch import nn

from univ_ray.data.images import View
from univ_ray.models.backbones import timm_backbone
from univ_ray.models.checkpoints import CONFIG, WEIGHTS, Checkpoint
from univ_ray.models.preprocessing import Unsupported, matching_view
from univ_ray.models.spec import NetworkSpec


def registered_settings(name: str) -> dict[str, Any]:
    """Give a registered model's `pretrained_cfg`."""
    if name.startswith("vitamin_xlarge_336"):  # timm gives it another entry's weights and settings.
        with torch.device("meta"):
            return dict(timm.create_model(name).pretrained_cfg)
    registered = timm.get_pretrained_cfg(name)
    if registered is None or not registered.has_weights:
        raise ValueError("it has no pretrained weights")
    return registered.to_dict()


def hub_repo(name: str) -> str | None:
    """Name the Hub repository of a registered model's weights. A few come from elsewhere."""
    settings = registered_settings(name)
    return None if settings.get("file") else settings.get("hf_hub_id")


def weights_source(name: str) -> dict[str, Any]:
    """Give the options with which `timm.create_model` loads the weights of the keyed commit."""
    if not (repo := hub_repo(name)):
        return {"pretrained": True}
    file = registered_settings(name).get("hf_hub_filename") or WEIGHTS
    file = file.replace("pytorch_model.bin", WEIGHTS).replace(".bin", ".safetensors")
    (path,) = Checkpoint.find(repo).fetch_weights(file)
    return {"pretrained": True, "pretrained_cfg_overlay": {"file": str(path)}}


def describe_registered(name: str) -> dict[str, Any]:
    """Find the view, mean and std of its spec."""
    return _preprocessing(registered_settings(name))


def describe_saved(checkpoint: Checkpoint) -> dict[str, Any]:
    """Find the backbone, view, mean, std and config of its spec."""
    if checkpoint.is_adapter:
        raise Unsupported("it has an adapter, and only those of transformers models are merged")
    checkpoint.weight_files()
    with torch.device("meta"):
        model = timm.create_model(f"local-dir:{checkpoint.fetch(CONFIG).parent}")
    arguments = timm.models.get_model_args(model)
    if (channels := arguments.pop("in_chans", 3)) != 3:
        raise Unsupported(f"its input has {channels} channels, not red, green and blue")
    arguments.pop("num_classes", None)
    settings = model.pretrained_cfg
    return {
        "backbone": f"timm/{settings['architecture']}",
        "config": {"model_args": arguments},
        **_preprocessing(settings),
    }


def load_saved(checkpoint: Checkpoint, spec: NetworkSpec) -> nn.Module:
    tensors = {
        key.removeprefix("timm_model."): tensor  # as transformers' wrapper saves them
        for file in checkpoint.fetch_weights()
        for key, tensor in safetensors.torch.load_file(file).items()
    }
    arguments = (spec.config or {})["model_args"]
    size = {"img_size": spec.view.size} if "img_size" in arguments else {}
    # With its classifier, since timm checks for missing weights only then.
    whole = timm.create_model(
        f"local-dir:{checkpoint.folder}",
        pretrained=True,
        pretrained_cfg_overlay={"source": "", "file": None, "state_dict": tensors},
        **size,
    )
    backbone = timm_backbone(spec.backbone.removeprefix("timm/"), spec.view.size, **arguments)
    weights = whole.state_dict()
    backbone.load_state_dict({key: weights[key] for key in backbone.state_dict()})
    return backbone


def _preprocessing(settings: dict[str, Any]) -> dict[str, Any]:
    config = timm.data.resolve_data_config(pretrained_cfg=settings)
    side = config["input_size"][-1]
    mean, std = config["mean"], config["std"]
    resize = math.floor(side / config["crop_pct"])
    view = View(side, resize, config["interpolation"], squash=config["crop_mode"] == "squash")
    view = matching_view(timm.data.create_transform(**config), [view], mean, std)
    return {"view": view, "mean": mean, "std": std}
