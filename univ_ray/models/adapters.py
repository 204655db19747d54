"""Merging a peft adapter, such as a LoRA, into the transformers model that it was trained on."""

import warnings
from typing import Any

import safetensors.torch
from torch import Tensor

from univ_ray.errors import InputError, some
from univ_ray.models.checkpoints import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint


def read_adapter(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Read its tensors under the model's own names, without a classifier's."""
    (file,) = checkpoint.fetch_weights(ADAPTER_WEIGHTS)
    tensors = safetensors.torch.load_file(file)
    named = {key.removeprefix("base_model.model."): value for key, value in tensors.items()}
    return {key: value for key, value in named.items() if "classifier" not in key.split(".")[0]}


def merge_adapter(model: Any, checkpoint: Checkpoint, tensors: dict[str, Tensor]) -> set[str]:
    """Change the model's weights in place, and name those that the adapter replaces whole."""
    import peft

    config = peft.PeftConfig.from_pretrained(str(checkpoint.fetch(ADAPTER_CONFIG).parent))
    renamed = _rename_for(model, tensors)
    has_patterns = getattr(config, "alpha_pattern", None) or getattr(config, "rank_pattern", None)
    if config.is_prompt_learning or (has_patterns and renamed.keys() != tensors.keys()):
        raise InputError(
            f"{checkpoint.name}: this kind of adapter cannot be merged here. Save the result of "
            "peft's `merge_and_unload`, and give that folder."
        )
    # The tensors' names say which layers are adapted. Modules that were saved whole load as such.
    config.modules_to_save = None
    replaced = renamed.keys() & model.state_dict().keys()
    with warnings.catch_warnings(action="ignore"):  # that the config names other layers
        peft.inject_adapter_in_model(config, model, state_dict=renamed)
    loading: Any = peft.set_peft_model_state_dict(model, renamed)
    if unused := loading.unexpected_keys:
        raise InputError(
            f"{checkpoint.name}: its base model has no place for the adapter's {some(unused, 2)}. "
            f"Check base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    merge_layers(model)
    return replaced


def merge_layers(model: Any) -> None:
    """Add each adapter that peft has put into the model to its layer's weights, and remove it."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    for name, layer in list(model.named_modules()):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            model.set_submodule(name, layer.get_base_layer())
    model.requires_grad_()  # peft froze it


def _rename_for(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Follow transformers' renaming of layers, as from `query` to `q_proj`; peft does not."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    for rule in get_model_conversion_mapping(model):
        if isinstance(rule, WeightRenaming):
            tensors = {rule.rename_source_key(key)[0]: value for key, value in tensors.items()}
    return tensors
