"""Backbones: modules from normalised images to one feature vector each."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import nn

from univ_ray.errors import InputError, suggest
from univ_ray.models.descriptors.encoding import Descriptor
from univ_ray.models.descriptors.options import DescriptorOptions
from univ_ray.models.spec import NetworkSpec


def qualified_name(name: str) -> str:
    """Give `LIBRARY/NAME`. A bare name is timm's if timm has it, and torchvision's otherwise."""
    if name == "small":
        return name
    library, _, model = name.rpartition("/")
    if library not in ("", "timm", "torchvision"):
        return name if name.startswith("transformers/") else f"transformers/{name}"

    import timm
    import torchvision

    known = {
        "timm": timm.list_models(),
        "torchvision": torchvision.models.list_models(torchvision.models),
    }
    libraries = [library] if library else list(known)
    for candidate in libraries:
        if model.partition(".")[0] in known[candidate]:
            return f"{candidate}/{model}"
    names = ["small", *(known_name for each in libraries for known_name in known[each])]
    raise InputError(f"{name!r} is neither a known model nor a folder. {suggest(model, names)}")


def build_backbone(spec: NetworkSpec) -> nn.Module:
    library, _, name = spec.backbone.partition("/")
    if library == "small":
        return small_cnn()
    if library == "descriptor":
        return Descriptor(DescriptorOptions.model_validate(spec.config))
    if library == "timm":
        return timm_backbone(name, spec.view.size, **(spec.config or {}).get("model_args", {}))
    if library == "torchvision":
        return torchvision_backbone(name, spec.view.size)
    return TransformersBackbone.from_config(spec.config or {})


def small_cnn() -> nn.Module:
    """Build four convolutions, for CPUs: 11.5 million multiply-adds for a 32-pixel image."""

    def block(inputs: int, outputs: int, stride: int = 1, pool: bool = False) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        # Pooling before the norm leaves it a quarter of the work.
        pooling = [nn.MaxPool2d(2)] if pool else []
        return [convolution, *pooling, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]

    return nn.Sequential(
        *block(3, 32, pool=True),
        *block(32, 64, stride=2),
        *block(64, 128, pool=True),
        *block(128, 256),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def timm_backbone(name: str, size: int | None = None, **options: Any) -> nn.Module:
    """Build a timm model without its classifier. `options` go to `timm.create_model`."""
    import timm

    config = timm.get_pretrained_cfg(name, allow_unregistered=True)
    if size and ("img_size" in options or (config and config.fixed_input_size)):
        options["img_size"] = size
    # Options may come from a model.json, which must not be able to name a pickle.
    return timm.create_model(name, num_classes=0, checkpoint_path=None, **options)


def torchvision_backbone(name: str, size: int, weights: Any = None) -> nn.Module:
    import torchvision

    name = name.partition(".")[0]
    options: dict[str, Any] = {}
    if name in ("googlenet", "inception_v3") and weights is None:
        options = {"aux_logits": False, "init_weights": True}
    elif name.startswith("vit_") and weights is None:
        options = {"image_size": size}
    model = torchvision.models.get_model(name, weights=weights, **options)
    if name in ("googlenet", "inception_v3"):
        # Their own rescaling of the input is part of the spec's mean and std here.
        model.aux_logits = model.transform_input = False
        model.aux1 = model.aux2 = model.AuxLogits = None
    if name.startswith("squeezenet"):
        model.classifier = nn.AdaptiveAvgPool2d(1)
    else:
        last = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)][-1]
        model.set_submodule(last, nn.Identity())
    return model


def drop_last_hidden_layer(backbone: nn.Module) -> None:
    """Drop fc7 of AlexNet and VGG, the layer that FSFT retrains: the neck takes its place."""
    kind = type(backbone).__module__
    if kind in ("torchvision.models.alexnet", "torchvision.models.vgg"):
        layers = list(backbone.get_submodule("classifier").children())
        fc7 = max(index for index, layer in enumerate(layers) if isinstance(layer, nn.Linear))
        backbone.classifier = nn.Sequential(*layers[:fc7])
    elif kind == "timm.models.vgg":
        backbone.set_submodule("pre_logits.fc2", nn.Identity())


class TransformersBackbone(nn.Module):
    """A Hugging Face image encoder: its pooled output, else its class token, else its mean."""

    def __init__(self, encoder: Any, config: dict[str, Any]) -> None:
        """Wrap an encoder. The `univ_ray_` keys of the spec's `config` say how to run it."""
        super().__init__()
        self.encoder = encoder.float()
        self.channels = config.get("univ_ray_channels")
        self.averages = config.get("univ_ray_mean_of_tokens", False)
        self.unmasked = config["model_type"] == "vit_mae" and not config["mask_ratio"]
        if self.unmasked:
            encoder.config.mask_ratio = 0.0
        if not config.get("univ_ray_pooler", True):
            encoder.pooler = None

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> TransformersBackbone:
        transformers = import_transformers()
        theirs = {key: value for key, value in config.items() if not key.startswith("univ_ray_")}
        theirs = json.loads(json.dumps(theirs))  # a copy, since transformers changes it
        if name := config.get("univ_ray_class"):
            model_class = getattr(transformers, name)
            return cls(model_class(model_class.config_class(**theirs)), config)
        settings = transformers.AutoConfig.for_model(**theirs)
        encoder = transformers.AutoModel.from_config(settings, trust_remote_code=False)
        return cls(encoder, config)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        inputs = {"pixel_values": images[:, self.channels] if self.channels else images}
        if self.unmasked:  # ViT-MAE sorts its patches by this noise; read-outs need them in place.
            patches = self.encoder.embeddings.patch_embeddings.num_patches
            ranks = torch.arange(patches, dtype=torch.float32, device=images.device)
            inputs["noise"] = ranks.expand(images.shape[0], -1)
        output = self.encoder(**inputs)
        pooled = getattr(output, "pooler_output", None)
        if pooled is not None:
            return pooled.flatten(1)
        hidden = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden.mean(1) if self.averages else hidden[:, 0]


def import_transformers() -> Any:
    """Import transformers, without its warnings and progress bars."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers
