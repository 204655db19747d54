"""Faster bf16 inference on a CPU."""

import copy
import functools

import torch
from torch import nn

from univ_ray.models.devices import ModuleT, cpu_flags

_MIN_WEIGHTS = 2**16  # Smaller layers gain nothing.
_USUAL_ROWS = 1024  # tokens in a batch; oneDNN chooses its layout by that


class PackedLinear(nn.Linear):
    """A linear layer whose weights are cast to bf16, and put in oneDNN's layout, only once.

    Autocast does both at every call. These are the operators that `torch.compile` would use,
    after a minute of compiling. It is still a `Linear`, as some models read their layers' weights.
    """

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__(plain.in_features, plain.out_features, device="meta")
        self.weight, self.bias = plain.weight, plain.bias
        self.activation: tuple[str, list[float], str] = ("none", [], "")

    @functools.cached_property
    def packed(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        weight = self.weight.detach().bfloat16()
        bias = None if self.bias is None else self.bias.detach().bfloat16()
        return torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS), bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(-1, self.in_features).bfloat16()
        outputs = torch.ops.mkldnn._linear_pointwise(rows, *self.packed, *self.activation)
        return outputs.view(*inputs.shape[:-1], self.out_features)


def pack_for_bf16(model: ModuleT) -> ModuleT:
    """Return a copy for use under autocast, which shares the weights; or the model, if small."""
    layers = (layer for layer in model.modules() if type(layer) is nn.Linear)
    packed = {id(x): PackedLinear(x) for x in layers if x.weight.numel() >= _MIN_WEIGHTS}
    if not packed:
        return model
    shared = {id(weight): weight for weight in model.parameters()}
    model = copy.deepcopy(model, {**shared, **packed})
    has_amx = "amx_bf16" in cpu_flags()
    for module in list(model.modules()):
        # torch's own tanh GELU takes three times as long as its exact one.
        if type(module).__name__ == "SiglipMLP" and isinstance(module.fc1, PackedLinear):
            if type(module.activation_fn).__name__ == "GELUTanh":
                module.fc1.activation = ("gelu", [], "tanh")
                module.activation_fn = nn.Identity()
        elif isinstance(module, nn.MultiheadAttention) and module.batch_first:
            module.register_forward_pre_hook(_store_tokens_first)
        # Without AMX, the fused attention kernel is no faster than in fp32.
        elif type(module).__name__ in ("SiglipVisionModel", "Dinov2Model") and not has_amx:
            module.set_attn_implementation("eager")  # type: ignore[operator]
    return model


def _store_tokens_first(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Lay the inputs out as the attention will read them.

    Otherwise torch copies its weights once for each token, which was 40% of SigLIP's time.
    """
    stored = {id(x): x.transpose(0, 1).contiguous().transpose(0, 1) for x in inputs[:3]}
    return tuple(stored.get(id(x), x) for x in inputs)  # It tests them for identity.
