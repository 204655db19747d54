"""Source problems that change the images. Each function takes a batch, n x 3 x side x side.

A batch is in random order, so every other image is a random half of it.
"""

import torch

from univ_ray.training.augment import resized_crop

Posed = tuple[torch.Tensor, torch.Tensor]  # the images, and the pose that each was given


def turned(images: torch.Tensor) -> Posed:
    """Turn the images: each class at each quarter turn is a label of its own (Lee et al., 2020)."""
    images = images.clone()
    for turn in (1, 2, 3):
        images[turn::4] = images[turn::4].rot90(turn, (2, 3))
    return images, torch.arange(len(images), device=images.device) % 4


def recoloured(images: torch.Tensor) -> Posed:
    """Make half grey and permute the channels of the rest, which leaves shape and texture."""
    images = images.clone()
    order = torch.randperm(3, device=images.device)
    images[::2] = images[::2].mean(1, keepdim=True)
    images[1::2] = images[1::2, order]
    return images, images.new_zeros(len(images), dtype=torch.long)


def zoomed(images: torch.Tensor) -> Posed:
    """Crop at random, so that a part of the image must tell its class."""
    upright = images.new_zeros(len(images), dtype=torch.bool)
    return resized_crop(images, images.shape[2], upright), upright.long()
