"""Dense local descriptors of whole batches. Images are n x 3 x side x side, in [0, 1].

Each function gives n x patches x dimensions: square patches of 4 x 4 cells, row by row.
"""

import math

import torch
from torch.nn import functional

SIFT_WIDTH, COLOUR_WIDTH = 128, 96
_CELLS = 4
_ORIENTATIONS = 8
_CLIP = 0.2
# Below this contrast a patch is noise, which normalising would blow up.
_FAINT = 1e-3


def sift(images: torch.Tensor, cell: int, stride: int) -> torch.Tensor:
    """Compute Lowe's gradient histograms, upright and with a flat window, as usual on a grid."""
    red, green, blue = images.split(1, dim=1)
    grey = functional.pad(0.299 * red + 0.587 * green + 0.114 * blue, [1] * 4, mode="replicate")
    across = (grey[:, :, 1:-1, 2:] - grey[:, :, 1:-1, :-2]) / 2
    down = (grey[:, :, 2:, 1:-1] - grey[:, :, :-2, 1:-1]) / 2
    strength = (across.square() + down.square()).sqrt()
    # An exact zero has no angle, and ONNX would make it NaN.
    turn = torch.atan2(down, across + 1e-12) * (_ORIENTATIONS / (2 * math.pi))
    bins = torch.arange(_ORIENTATIONS, device=images.device).view(1, -1, 1, 1)
    apart = ((turn - bins).abs() - _ORIENTATIONS).abs().minimum((turn - bins).abs())
    votes = (1 - apart).clamp(min=0) * strength

    # A pixel votes for the cells on both sides of it, by how near their centres are.
    distances = _distances(images, cell, stride)
    patches = _patches(votes, (1 - distances / cell).clamp(min=0) / cell)
    clipped = functional.normalize(patches, dim=2, eps=_FAINT).clamp(max=_CLIP)
    return functional.normalize(clipped, dim=2, eps=_CLIP)


def colour_statistics(images: torch.Tensor, cell: int, stride: int) -> torch.Tensor:
    """Compute each colour's mean and standard deviation in each cell (Clinchant et al., 2007)."""
    inside = (_distances(images, cell, stride) < cell / 2) / cell
    # Centred, since the variance is a small difference of squares.
    means, squares = _patches(images - 0.5, inside), _patches((images - 0.5).square(), inside)
    return torch.cat([means + 0.5, (squares - means.square()).clamp(min=0).sqrt()], dim=2)


def patch_heights(side: int, cell: int, stride: int) -> torch.Tensor:
    """Give how far down the image each patch's centre lies, from 0 to 1."""
    starts = _starts(side, cell, stride)
    return ((starts + _CELLS * cell / 2) / side).repeat_interleave(len(starts))


def _starts(side: int, cell: int, stride: int) -> torch.Tensor:
    room = side - _CELLS * cell
    return torch.arange(room % stride // 2, room + 1, stride)


def _distances(images: torch.Tensor, cell: int, stride: int) -> torch.Tensor:
    """Measure along one axis, from the centre of each cell of each patch to each pixel."""
    side = images.shape[2]
    centres = _starts(side, cell, stride)[:, None] + (torch.arange(_CELLS) + 0.5) * cell
    return (centres.view(-1, 1) - (torch.arange(side) + 0.5)).abs().to(images.device)


def _patches(maps: torch.Tensor, pooling: torch.Tensor) -> torch.Tensor:
    """Pool every cell of every patch. Pooling is separable, so two matrix products do it."""
    cells = pooling @ maps.contiguous() @ pooling.T
    across = len(pooling) // _CELLS
    cells = cells.view(-1, maps.shape[1], across, _CELLS, across, _CELLS)
    return cells.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)
