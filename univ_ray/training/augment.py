"""Augmentation of whole batches, on the device. Images come in as uint8, n x H x W x 3."""

import math

import torch
from torch.nn import functional

from univ_ray.models.devices import as_input

_MIN_AREA = 0.25
_ASPECT = 4 / 3


def augment(
    images: torch.Tensor, size: int, flip: bool, min_area: float | None = None
) -> torch.Tensor:
    """Crop the images at random, to at least `min_area` of each, and perhaps mirror them.

    Without a `min_area`, images that are stored at their final size are only shifted.
    """
    mirrored = torch.rand(len(images), device=images.device) < (0.5 if flip else 0)
    if images.shape[1] == size and not min_area:
        return as_input(shift(images, max(1, size // 32), mirrored))
    if images.device.type == "cpu":
        return as_input(crop_one_by_one(images, size, mirrored, min_area or _MIN_AREA))
    return resized_crop(as_input(images), size, mirrored, min_area or _MIN_AREA)


def shift(images: torch.Tensor, reach: int, mirrored: torch.Tensor) -> torch.Tensor:
    """Move and mirror every image in one gather. Edges are repeated."""
    count, side = images.shape[:2]
    device = images.device
    offsets = torch.randint(-reach, reach + 1, (2, count, 1), device=device)
    rows, columns = (torch.arange(side, device=device) + offsets).clamp_(0, side - 1)
    columns = torch.where(mirrored[:, None], columns.flip(1), columns)
    each = torch.arange(count, device=device)
    return images[each[:, None, None], rows[:, :, None], columns[:, None, :]]


def _boxes(count: int, device: torch.device, min_area: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw centres and half sides, x before y, where the image reaches from -1 to 1."""
    area = torch.empty(count, 1, device=device).uniform_(min_area, 1)
    stretch = torch.empty(count, 1, device=device).uniform_(-1, 1).mul(math.log(_ASPECT) / 2).exp()
    extent = (area.sqrt() * torch.cat([stretch, 1 / stretch], dim=1)).clamp_(max=1)
    return torch.empty_like(extent).uniform_(-1, 1) * (1 - extent), extent


def crop_one_by_one(
    images: torch.Tensor, size: int, mirrored: torch.Tensor, min_area: float = _MIN_AREA
) -> torch.Tensor:
    """Crop like `resized_crop`, in bytes and whole pixels, which a CPU resizes 10x as fast."""
    centre, extent = _boxes(len(images), images.device, min_area)
    corners = (torch.cat([centre - extent, centre + extent], 1) + 1) * images.shape[1] / 2
    crops = images.new_empty(len(images), size, size, 3)
    for index, (left, top, right, bottom) in enumerate(corners.round().int().tolist()):
        box = images[index, None, top:bottom, left:right].permute(0, 3, 1, 2)
        crop = functional.interpolate(box, (size, size), mode="bilinear")
        crops[index] = (crop.flip(3) if mirrored[index] else crop)[0].permute(1, 2, 0)
    return crops


def resized_crop(
    images: torch.Tensor, size: int, mirrored: torch.Tensor, min_area: float = _MIN_AREA
) -> torch.Tensor:
    count = len(images)
    centre, extent = _boxes(count, images.device, min_area)
    extent[:, 0] *= 1 - 2 * mirrored.float()
    affine = torch.cat([torch.diag_embed(extent), centre[:, :, None]], dim=2)
    grid = functional.affine_grid(affine, [count, 3, size, size], align_corners=False)
    crops = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return crops.contiguous(memory_format=torch.channels_last)
