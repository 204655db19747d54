"""Training the two branches, with the trainer of the image networks."""

from typing import cast

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from univ_ray.models.heads import Branch
from univ_ray.multimodal import losses
from univ_ray.multimodal.settings import AlignmentSettings
from univ_ray.multimodal.space import Space
from univ_ray.multimodal.text import Rows, TextFeatures, dense
from univ_ray.training.optimizers import build_optimizers
from univ_ray.training.trainer import Trainer

# The classifier reads unit vectors; unscaled, its logits would stay flat through a short training.
_CLASSIFIER_GAIN = 16


def new_space(
    settings: AlignmentSettings, images: np.ndarray, texts: Rows, features: TextFeatures
) -> Space:
    """Build untrained branches, adapted to samples of the training features."""
    # Under a regression loss, the other side's own features are the shared space.
    regressed = {"image-to-text": texts, "text-to-image": images}.get(settings.loss)

    def build_branch(sample: Rows) -> Branch:
        sizes = settings.hidden, settings.width if regressed is None else regressed.shape[1]
        hidden, width = (0, 0) if sample is regressed else sizes
        sparse = not isinstance(sample, np.ndarray)
        dropouts = settings.dropout, settings.input_dropout
        branch = Branch(sample.shape[1], hidden, width, sparse, *dropouts)
        branch.adapt(torch.tensor(dense(sample)))
        return branch

    return Space(build_branch(images), build_branch(texts), features)


class Objective(nn.Module):
    """A batch's loss. It is one module so that DDP sees every parameter that the loss reads."""

    def __init__(self, space: Space, settings: AlignmentSettings, clusters: int) -> None:
        super().__init__()
        self.space = space
        self.settings = settings
        count = (1 if settings.shared else 2) if clusters else 0
        self.classifiers = nn.ModuleList(nn.Linear(settings.width, clusters) for _ in range(count))

    def forward(
        self, images: torch.Tensor, texts: torch.Tensor, clusters: torch.Tensor, epoch: int
    ) -> torch.Tensor:
        """Compute the loss from features, n x d and n x c x d, and pairs' NAMECONs, n x c x 2p."""
        settings = self.settings
        if settings.loss == "two-way":
            return self._two_way(images, texts)
        image_vectors = self.space.image(images)
        text_vectors = self.space.text(texts.flatten(0, 1)).unflatten(0, texts.shape[:2])
        if settings.loss == "ranking":
            pair_loss = losses.ranking(
                image_vectors, text_vectors, settings.margin, settings.lam_reverse
            )
        elif settings.loss == "infonce":
            pair_loss = losses.infonce(
                image_vectors, text_vectors, settings.temperature, settings.lam_reverse
            )
        else:
            return (image_vectors[:, None] - text_vectors).square().sum(-1).mean()
        if not self.classifiers:
            return settings.lam_pairs * pair_loss
        visual = losses.namecons(
            self.classifiers[0](_CLASSIFIER_GAIN * image_vectors), clusters.flatten(1)
        )
        textual = losses.namecons(self.classifiers[-1](_CLASSIFIER_GAIN * text_vectors), clusters)
        # Zero weights, not skipped terms: DDP needs the same graph in every step.
        on_pairs, on_namecons = losses.emphasis(settings.schedule, epoch, settings.epochs)
        namecon_loss = settings.lam_visual * visual + settings.lam_textual * textual
        return on_pairs * settings.lam_pairs * pair_loss + on_namecons * namecon_loss

    def _two_way(self, images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        """Each side is rebuilt from the other through its own branch's weights, transposed."""
        image, text = self.space.image, self.space.text
        image_vectors = image.raw(images)
        text_vectors = text.raw(texts.flatten(0, 1)).unflatten(0, texts.shape[:2])

        def error(branch: Branch, middle: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
            last = cast(nn.Linear, cast(nn.Sequential, branch.rest)[2])
            rebuilt = (middle @ last.weight).relu() @ branch.first.T
            return 1 - functional.cosine_similarity(rebuilt, branch.standard(features)).mean()

        # Batch normalisation keeps each dimension alive, and this keeps them from repeating.
        redundancy = sum(
            torch.corrcoef(side.T).triu(1).square().sum(1).mean()
            for side in (image_vectors, text_vectors[:, 0])
        )
        distance = 1 - functional.cosine_similarity(image_vectors[:, None], text_vectors, -1).mean()
        text_error = error(text, image_vectors, texts.mean(1))
        reconstruction = text_error + error(image, text_vectors.mean(1), images)
        return distance + reconstruction + 0.05 * redundancy


class Aligner(Trainer):
    """Trains both branches of a space."""

    def __init__(
        self,
        space: Space,
        settings: AlignmentSettings,
        clusters: int,
        steps: int,
        device: torch.device,
    ) -> None:
        objective = Objective(space, settings, clusters)
        super().__init__(objective, steps, device)
        self.steps_per_epoch = steps // settings.epochs
        rate = settings.learning_rate
        self.optimizers = build_optimizers("adamw", [(space, 1.0)], objective.classifiers, rate)

    def loss(self, *batch: torch.Tensor) -> torch.Tensor:
        return self.parallel(*batch, self.step // self.steps_per_epoch)
