"""A label-free reduction of fused networks to a fixed width: their principal components."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from univ_ray.linear.solver import spectrum
from univ_ray.networks.devices import on_device
from univ_ray.networks.network import Fusion, Network
from univ_ray.networks.representation import Representation
from univ_ray.networks.spec import raw_input_spec


def reduced(
    members: Sequence[Network], images: Iterable[np.ndarray], width: int, device: torch.device
) -> Network:
    """`images` are uint8 batches in the members' view. A narrower fusion keeps its width."""
    spec = raw_input_spec("fusion", members[0].spec.view, members=[m.spec for m in members])
    fusion = Network(spec, Fusion(members)).eval()
    if fusion.width <= width:
        return fusion
    model = on_device(Representation([fusion], normalize=False), device)
    features = torch.cat([torch.from_numpy(model.embed([batch])) for batch in images])
    mean = features.mean(0)
    axes = spectrum(features.sub_(mean).T @ features)[1].flip(1)[:, :width]
    layer = fusion.cpu().project(width)
    layer.load_state_dict({"weight": axes.T, "bias": -mean @ axes})
    return fusion
