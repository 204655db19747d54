"""Which of a network's layers learn, and how fast."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from univ_ray.models.adapters import merge_layers
from univ_ray.models.layers import inner_layers
from univ_ray.models.network import Network
from univ_ray.models.spec import SplitPoint
from univ_ray.models.split_point import parameters_above
from univ_ray.training.settings import TrainingSpec


class Trainable(NamedTuple):
    """What an optimiser needs to know of a network whose `requires_grad` flags have been set."""

    lr_multipliers: list[tuple[nn.Module, float]]
    in_eval_mode: list[nn.Module]  # They keep their batch statistics, and use no dropout.
    before_saving: Callable[[], None] = lambda: None


def prepare_network(
    network: Network, recipe: TrainingSpec, split_point: SplitPoint | None
) -> Trainable:
    """Give the network the new layers that the recipe asks for, and freeze what must not learn."""
    network.spec = network.spec.model_copy(update={"view": recipe.spec.view})
    if recipe.grow:
        network.grow(network.usual_growth(recipe.grow))
    elif recipe.width:
        network.renew_neck(recipe.width)
    if recipe.trainable == "top":
        assert split_point
        return train_top_blocks(network, split_point)
    if recipe.lora_rank:
        return train_lora(network, recipe.lora_rank)
    if recipe.layer_decay:
        return train_with_layer_decay(network, recipe.layer_decay)
    return train_all_layers(network, recipe.lr_multiplier)


def train_all_layers(network: Network, lr_multiplier: float = 1.0) -> Trainable:
    """Train the newest layer at the full rate, and the others at `lr_multiplier` times that.

    The others are the backbone and, in a network that has grown, the old neck. Zero freezes them.
    """
    older = nn.ModuleList([network.backbone, *([network.neck] if network.grown else [])])
    older.requires_grad_(lr_multiplier > 0)
    rates: list[tuple[nn.Module, float]] = [
        (older, lr_multiplier),
        (network.grown or network.neck, 1.0),
    ]
    return Trainable(rates, in_eval_mode=[] if lr_multiplier else [older])


def train_top_blocks(network: Network, split_point: SplitPoint) -> Trainable:
    """Train only what lies above the split point.

    Batch normalisation keeps its pretrained statistics, so that the weights can be interpolated.
    """
    trained = parameters_above(network.eval(), split_point)
    network.requires_grad_(False)
    for parameter in trained:
        parameter.requires_grad_()
    return Trainable([(network, 1.0)], in_eval_mode=[network])


def train_lora(network: Network, rank: int) -> Trainable:
    """Train a low-rank update of each dense layer (LoRA: Hu et al., 2022), merged when saved."""
    import peft

    layers = [
        name
        for name, layer in network.backbone.named_modules()
        if type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    ]
    network.requires_grad_(False)
    config = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers)
    peft.inject_adapter_in_model(config, network.backbone)
    return Trainable([(network, 1.0)], [network], lambda: merge_layers(network.backbone))


def train_with_layer_decay(network: Network, decay: float) -> Trainable:
    """Train every layer, and each block at `decay` times the rate of the block above it."""
    block_names = inner_layers(network.backbone, network.spec.view.size)
    starts = {network.backbone.get_submodule(name) for name in block_names}
    blocks = [nn.ParameterList()]
    for module in network.requires_grad_().modules():
        if module in starts:
            blocks.append(nn.ParameterList())
        blocks[-1].extend(module.parameters(recurse=False))
    rates: list[tuple[nn.Module, float]] = [
        (block, decay**depth) for depth, block in enumerate(reversed(blocks))
    ]
    return Trainable(rates, in_eval_mode=[network])
