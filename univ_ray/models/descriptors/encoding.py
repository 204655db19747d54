"""From an image's local descriptors to one vector: a bag of words, or a Fisher vector."""

import torch
from torch import nn
from torch.nn import functional

from univ_ray.models.descriptors import local
from univ_ray.models.descriptors.options import DescriptorOptions


class Vocabulary(nn.Module):
    """A PCA, and in its space k-means centres or a mixture of diagonal Gaussians."""

    centre: torch.Tensor
    axes: torch.Tensor
    means: torch.Tensor
    variances: torch.Tensor
    priors: torch.Tensor

    def __init__(self, inputs: int, dimensions: int, words: int) -> None:
        super().__init__()
        self.register_buffer("centre", torch.zeros(inputs))
        self.register_buffer("axes", torch.zeros(inputs, dimensions))
        self.register_buffer("means", torch.zeros(words, dimensions))
        self.register_buffer("variances", torch.ones(words, dimensions))
        self.register_buffer("priors", torch.full([words], 1 / words))

    def project(self, descriptors: torch.Tensor) -> torch.Tensor:
        return (descriptors - self.centre) @ self.axes

    def bag_of_words(self, points: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
        """Count words, n x regions x words. `regions` is regions x patches; rows add up to one."""
        nearest = (2 * points @ self.means.T - self.means.square().sum(1)).argmax(2)
        counts = points.new_zeros(points.shape[0], len(regions), len(self.means))
        words = nearest[:, None].expand(-1, len(regions), -1)
        return counts.scatter_add(2, words, regions.expand(points.shape[0], -1, -1))

    def fisher_vector(self, points: torch.Tensor, regions: torch.Tensor) -> torch.Tensor:
        """Give the gradients by means, then by deviations (Sanchez et al., 2013, eq. 17-18)."""
        means, variances, priors = self.means, self.variances, self.priors[:, None]
        powers = torch.cat([points, points.square()], dim=2)
        natural = torch.cat([means / variances, -0.5 / variances], dim=1)
        constant = self.priors.log() - (means.square() / variances + variances.log()).sum(1) / 2
        posteriors = (powers @ natural.T + constant).softmax(2).transpose(1, 2)
        # Denormal numbers would make the product below ten times slower.
        posteriors = posteriors * (posteriors > 1e-12)

        shares = posteriors[:, None] * regions[:, None]  # n x regions x words x patches
        mass = shares.sum(3, keepdim=True)
        sums = (shares.flatten(1, 2) @ powers).unflatten(1, (len(regions), len(means)))
        first, second = sums.split(means.shape[1], dim=3)
        by_mean = (first - means * mass) / (variances * priors).sqrt()
        spread = second - 2 * means * first + (means.square() - variances) * mass
        by_deviation = spread / (variances * (2 * priors).sqrt())
        return torch.cat([by_mean.flatten(2), by_deviation.flatten(2)], dim=2)


class Descriptor(nn.Module):
    """A backbone like any other, with buffers for weights."""

    regions: torch.Tensor

    def __init__(self, options: DescriptorOptions) -> None:
        super().__init__()
        self.options = options
        # Patches of 16 pixels, then half as large again, up to half of the image.
        cells = [c for c in (4, 6, 9, 14, 21) if c == 4 or 8 * c <= options.size]
        self.scales = [(cell, max(4, options.size // 32, cell * 2 // 3)) for cell in cells]
        widths = [local.SIFT_WIDTH, local.COLOUR_WIDTH][: 1 + options.colour]
        self.vocabularies = nn.ModuleList(
            Vocabulary(width, options.dimensions, options.words) for width in widths
        )
        heights = torch.cat([local.patch_heights(options.size, *scale) for scale in self.scales])
        stripes = (heights * options.stripes).long() == torch.arange(options.stripes)[:, None]
        regions = torch.cat([torch.ones(1, len(heights)), stripes])
        self.register_buffer("regions", functional.normalize(regions, p=1), persistent=False)

    def local_descriptors(self, images: torch.Tensor) -> list[torch.Tensor]:
        return [
            torch.cat([describe(images, *scale) for scale in self.scales], dim=1)
            for describe in [local.sift, local.colour_statistics][: len(self.vocabularies)]
        ]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        fisher = self.options.kind == "fisher"
        encode = Vocabulary.fisher_vector if fisher else Vocabulary.bag_of_words
        vocabulary: Vocabulary
        parts = []
        # bf16 has too few digits for the log-likelihoods.
        with torch.autocast(images.device.type, enabled=False):
            described = self.local_descriptors(images)
            for vocabulary, descriptors in zip(self.vocabularies, described, strict=True):  # type: ignore[assignment]
                vectors = encode(vocabulary, vocabulary.project(descriptors), self.regions)
                parts.append(functional.normalize(vectors.sign() * vectors.abs().sqrt(), dim=2))
        return functional.normalize(torch.cat(parts, dim=1).flatten(1))
