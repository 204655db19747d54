"""A label-free reduction of fused networks to a fixed width: their principal components."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch

from univ_ray.linear.solver import spectrum
from univ_ray.models.extractor import Extractor
from univ_ray.models.network import Fusion, Network
from univ_ray.models.representation import Representation
from univ_ray.models.spec import raw_input_spec


def reduced(
    members: Sequence[Network], images: Iterable[np.ndarray], width: int, device: str
) -> Network:
    """Fuse the members and project them, by batches of stored images. A narrower fusion stays."""
    spec = raw_input_spec("fusion", members[0].spec.view, members=[m.spec for m in members])
    fusion = Network(spec, Fusion(members)).eval()
    if fusion.width <= width:
        return fusion
    extractor = Extractor(Representation([fusion], normalize=False), device, "fp32")
    features = torch.cat([torch.from_numpy(extractor.of_pixels(batch)) for batch in images])
    mean = features.mean(0)
    axes = spectrum(features.sub_(mean).T @ features)[1].flip(1)[:, :width]
    layer = fusion.cpu().project(width)
    layer.load_state_dict({"weight": axes.T, "bias": -mean @ axes})
    return fusion
