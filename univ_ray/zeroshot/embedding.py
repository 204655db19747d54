"""Label embedding (Akata et al., 2013): an image's score for a class is x' W phi(class)."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.metrics import recall_score
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from univ_ray.errors import InputError
from univ_ray.linear import LinearProbe
from univ_ray.linear.base import full_precision
from univ_ray.linear.descent import LARGEST_STEP, divergence, update_averages
from univ_ray.linear.objectives import RANKING_RULES, signs_of
from univ_ray.linear.solver import Design
from univ_ray.zeroshot.coding import Coding

_BATCH = 64
_DRAWS = 80_000
_LEAST_EPOCHS = 3
_CHOICES = {
    "objective": (*RANKING_RULES, "ridge", "dap"),
    "values": ("continuous", "binary", "signed"),
    "shorten": ("svd", "sample"),
}


class LabelEmbedding(BaseEstimator):
    """A classifier for any class that has a vector, with training images or without.

    Features and class vectors may have any scale. The defaults were chosen on held-out seen
    classes of AwA and CUB.

    Args:
        objective: `war`, `mul` and `rnk` rank the true class first, by SGD. `ridge` regresses the
            class's embedding. `dap` is direct attribute prediction: a logistic classifier for each
            binary attribute, and for a class the product of their posteriors over their priors.
        lam: The penalty on W. By default none for SGD, 0.03 over the number of features for
            `ridge`, and chosen on held-out images for `dap`.
        step: SGD's step for one row.
        epochs: Of SGD. By default as many as draw 80,000 rows, and at least three.
        mu: If given, SGD also learns the training classes' embeddings, with the penalty
            `mu / 2 * |phi - given|^2`. That is for few-shot learning.
        values: `binary` and `signed` cut the vectors at their overall mean, to 0/1 and -1/+1.
        centre: Subtract the training classes' mean vector.
        normalize: Scale each class's embedding to unit length.
        dimensions: Shorten the embeddings to this many.
        shorten: By `svd`, or by a random `sample` of the attributes.
        device: A torch device, such as `cuda`.
        random_state: Seeds the draws of rows, classes and attributes.

    Attributes:
        coef_, intercept_: From features to the embedding's space.
        coding_: From class vectors to embeddings.
    """

    def __init__(
        self,
        objective: Literal["war", "mul", "rnk", "ridge", "dap"] = "war",
        *,
        lam: float | None = None,
        step: float = 0.02,
        epochs: int | None = None,
        mu: float | None = None,
        values: Literal["continuous", "binary", "signed"] = "continuous",
        centre: bool = True,
        normalize: bool = True,
        dimensions: int | None = None,
        shorten: Literal["svd", "sample"] = "svd",
        device: str = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.objective = objective
        self.lam = lam
        self.step = step
        self.epochs = epochs
        self.mu = mu
        self.values = values
        self.centre = centre
        self.normalize = normalize
        self.dimensions = dimensions
        self.shorten = shorten
        self.device = device
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, class_vectors: ArrayLike) -> LabelEmbedding:
        """Fit to `y`, row numbers of `class_vectors`. A row that no image has plays no part."""
        with full_precision(self.device):
            self._fit(X, y, class_vectors)
        return self

    def _fit(self, X: ArrayLike, y: ArrayLike, class_vectors: ArrayLike) -> None:
        self._check_settings()
        features, y = validate_data(self, X, y, dtype=np.float32, force_writeable=True)
        vectors = check_array(class_vectors, dtype=np.float64, input_name="class_vectors")
        seen, labels = np.unique(y, return_inverse=True)
        if seen.dtype.kind not in "iu" or seen[0] < 0 or seen[-1] >= len(vectors):
            raise ValueError(f"y must hold row numbers of class_vectors, 0 to {len(vectors) - 1}.")
        if len(seen) < 2:
            raise ValueError("y holds only one class, and a classifier needs two.")
        keys = _keys(vectors)
        vectors = vectors[seen]
        seed = int(check_random_state(self.random_state).randint(2**31))
        self.learnt_: dict[tuple[bytes, int], np.ndarray] = {}
        if self.objective == "dap":
            self._fit_attributes(features, labels, vectors, seed)
            return

        options = self.values, self.centre, self.normalize, self.dimensions, self.shorten
        self.coding_ = Coding.fit(vectors, *options, seed)
        design = Design(torch.as_tensor(features, device=self.device))
        rows, variances = design.rows[:, :-1], design.variances[:-1]
        truth = torch.as_tensor(labels, device=self.device)
        given = torch.as_tensor(self.coding_(vectors), device=self.device)
        if self.objective == "ridge":
            lam = self.lam or 0.03 / features.shape[1]
            weights = rows.T @ given[truth] / len(rows) / (variances[:, None] + lam)
        else:
            # Partial whitening: it damps strong directions without amplifying noise.
            gains = (variances + 1 / features.shape[1]).rsqrt()
            gains /= (variances * gains.square()).sum().sqrt().clamp(min=1e-30)
            weights, learnt = self._descend(rows * gains, truth, given, seed)
            weights *= gains[:, None]
            if self.mu is not None:
                self.learnt_ = dict(zip((keys[c] for c in seen), learnt.cpu().numpy(), strict=True))
        no_bias = weights.new_zeros(1, weights.shape[1])
        coefficients, intercepts = design.unproject(torch.cat([weights, no_bias]))
        self.coef_, self.intercept_ = coefficients.T.cpu().numpy(), intercepts.cpu().numpy()

    def transform(self, X: ArrayLike) -> np.ndarray:
        """Embed the rows. With attributes as class vectors, the columns score the attributes."""
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float32, reset=False)
        return features @ self.coef_.T + self.intercept_

    def embed_classes(self, class_vectors: ArrayLike) -> np.ndarray:
        """Embed class vectors. One that was trained on with `mu` gives its learnt embedding."""
        check_is_fitted(self)
        vectors = check_array(class_vectors, dtype=np.float64, input_name="class_vectors")
        if vectors.shape[1] != len(self.coding_.centre):
            raise ValueError(
                f"class_vectors has {vectors.shape[1]} columns, and it had "
                f"{len(self.coding_.centre)} in fit. Give the same attributes."
            )
        pairs = zip(_keys(vectors), self.coding_(vectors), strict=True)
        return np.stack([self.learnt_.get(key, coded) for key, coded in pairs])

    def decision_function(self, X: ArrayLike, class_vectors: ArrayLike) -> np.ndarray:
        return self.transform(X) @ self.embed_classes(class_vectors).T

    def predict(self, X: ArrayLike, class_vectors: ArrayLike) -> np.ndarray:
        """Predict each row's class, as a row number of `class_vectors`."""
        return self.decision_function(X, class_vectors).argmax(1)

    def score(self, X: ArrayLike, y: ArrayLike, class_vectors: ArrayLike) -> float:
        """Return the mean per-class accuracy."""
        predicted = self.predict(X, class_vectors)
        return float(recall_score(y, predicted, labels=np.unique(np.asarray(y)), average="macro"))

    def _descend(
        self, rows: torch.Tensor, truth: torch.Tensor, given: torch.Tensor, seed: int
    ) -> list[torch.Tensor]:
        """Learn W and the embeddings by averaged SGD. Each class is drawn equally often."""
        if self.step > LARGEST_STEP:
            raise divergence([self.step])
        scale = float(given.square().sum(1).mean().sqrt()) or 1.0
        prior = given / scale
        rule = RANKING_RULES[self.objective]
        weights = rows.new_zeros(rows.shape[1], prior.shape[1])
        classes = prior.clone()
        averages = [weights.clone(), classes.clone()]
        rng = torch.Generator(rows.device).manual_seed(seed)
        epochs = self.epochs or max(_LEAST_EPOCHS, _DRAWS // len(rows))
        chances = 1 / truth.bincount()[truth].double()
        drawn = torch.multinomial(chances, epochs * len(rows), replacement=True, generator=rng)
        # Rows of one class in a batch all push alike, so few classes need small batches.
        for count, batch in enumerate(drawn.split(min(_BATCH, 4 * len(prior))), start=1):
            features = rows[batch]
            embedded = features @ weights
            gradients = rule(embedded @ classes.T, signs_of(truth[batch], len(prior)), rng)
            shrink = max(0.0, 1 - self.step * (self.lam or 0)) ** len(batch)
            weights.addmm_(features.T, gradients @ classes, beta=shrink, alpha=self.step)
            if self.mu is not None:
                classes.lerp_(prior, 1 - max(0.0, 1 - self.step * self.mu) ** len(batch))
                classes.addmm_(gradients.T, embedded, alpha=self.step)
            update_averages(averages, [weights, classes], count)
        # With `mu`, the scores overflow before either factor does, and the descent stalls there.
        scores = rows @ weights @ classes.T
        if not all(tensor.isfinite().all() for tensor in (scores, *averages)):
            raise divergence([self.step])
        return [averages[0] / scale, averages[1] * scale]

    def _fit_attributes(
        self, features: np.ndarray, labels: np.ndarray, vectors: np.ndarray, seed: int
    ) -> None:
        """The log of DAP's product is, up to a term without the class, linear in its attributes."""
        self.coding_ = Coding.fit(vectors, "binary", centre=False, normalize=False)
        present = self.coding_(vectors)
        priors = present.mean(0)
        varied = (priors > 0) & (priors < 1)
        if varied.sum() < 2:
            raise InputError(
                "dap needs two attributes that some training classes have and some lack."
            )
        probe = LinearProbe(self.lam, "logistic", self.device, seed)
        probe.fit(features, present[:, varied][labels])
        self.coef_ = np.zeros((len(priors), features.shape[1]), np.float32)
        self.intercept_ = np.zeros(len(priors), np.float32)
        self.coef_[varied] = probe.coef_
        self.intercept_[varied] = probe.intercept_ - np.log(priors[varied] / (1 - priors[varied]))

    def _check_settings(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"{name}={getattr(self, name)!r}; choose from {choices}.")
        for name in ("lam", "step", "epochs", "mu", "dimensions"):
            value = getattr(self, name)
            if value is not None and not (value > 0 or (value == 0 and name in ("lam", "mu"))):
                raise ValueError(f"{name}={value!r}; it must be positive.")


def _keys(vectors: np.ndarray) -> list[tuple[bytes, int]]:
    """Classes with equal vectors are told apart by their order."""
    counters: dict[bytes, Iterator[int]] = defaultdict(itertools.count)
    return [(key, next(counters[key])) for key in map(bytes, vectors)]
