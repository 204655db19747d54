"""Building a module whose weights are about to be loaded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_RANDOM_FILLS = (torch.Tensor.normal_, nn.init.normal_, nn.init.kaiming_uniform_)


class SkipRandomInit(torch.overrides.TorchFunctionMode):
    """Leaves new weights at zero. For a ViT, drawing them takes longer than loading a file."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                tensor.data.zero_()
                return tensor
        return function(*args, **kwargs)
