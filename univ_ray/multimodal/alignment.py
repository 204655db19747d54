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
    to = {"image-to-text": texts, "text-to-image": images}.get(settings.loss)

    def branch(sample: Rows) -> Branch:
        sizes = settings.hidden, settings.width if to is None else to.shape[1]
        hidden, width = (0, 0) if sample is to else sizes
        sparse = not isinstance(sample, np.ndarray)
        dropouts = settings.dropout, settings.input_dropout
        made = Branch(sample.shape[1], hidden, width, sparse, *dropouts)
        made.adapt(torch.tensor(dense(sample)))
        return made

    return Space(branch(images), branch(texts), features)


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
        own = self.settings
        if own.loss == "two-way":
            return self._two_way(images, texts)
        seen = self.space.image(images)
        read = self.space.text(texts.flatten(0, 1)).unflatten(0, texts.shape[:2])
        if own.loss == "ranking":
            pairs = losses.ranking(seen, read, own.margin, own.lam_reverse)
        elif own.loss == "infonce":
            pairs = losses.infonce(seen, read, own.temperature, own.lam_reverse)
        else:
            return (seen[:, None] - read).square().sum(-1).mean()
        if not self.classifiers:
            return own.lam_pairs * pairs
        visual = losses.namecons(self.classifiers[0](_CLASSIFIER_GAIN * seen), clusters.flatten(1))
        textual = losses.namecons(self.classifiers[-1](_CLASSIFIER_GAIN * read), clusters)
        # Zero weights, not skipped terms: DDP needs the same graph in every step.
        on_pairs, on_namecons = losses.emphasis(own.schedule, epoch, own.epochs)
        classified = own.lam_visual * visual + own.lam_textual * textual
        return on_pairs * own.lam_pairs * pairs + on_namecons * classified

    def _two_way(self, images: torch.Tensor, texts: torch.Tensor) -> torch.Tensor:
        """Each side is rebuilt from the other through its own branch's weights, transposed."""
        image, text = self.space.image, self.space.text
        seen = image.raw(images)
        read = text.raw(texts.flatten(0, 1)).unflatten(0, texts.shape[:2])

        def error(branch: Branch, middle: torch.Tensor, features: torch.Tensor) -> torch.Tensor:
            last = cast(nn.Linear, cast(nn.Sequential, branch.rest)[2])
            rebuilt = (middle @ last.weight).relu() @ branch.first.T
            return 1 - functional.cosine_similarity(rebuilt, branch.standard(features)).mean()

        # Batch normalisation keeps each dimension alive, and this keeps them from repeating.
        alike = sum(
            torch.corrcoef(side.T).triu(1).square().sum(1).mean() for side in (seen, read[:, 0])
        )
        apart = 1 - functional.cosine_similarity(seen[:, None], read, -1).mean()
        rebuilding = error(text, seen, texts.mean(1)) + error(image, read.mean(1), images)
        return apart + rebuilding + 0.05 * alike


class Aligner(Trainer):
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
