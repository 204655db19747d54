"""Linear classifiers by stochastic gradient descent, with the five objectives of Akata et al."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike

from univ_ray.linear import descent
from univ_ray.linear.base import (
    LinearClassifier,
    Scorer,
    default_scorer,
    full_precision,
    numbered_groups,
)

_ROWS_PER_PASS = 1024


class SGDLinear(LinearClassifier):
    """Hinge-loss classifiers for all classes at once, in blocked matrix products.

    It minimises `lam / 2 * |W|^2 + mean loss` on features that are centred and scaled to a mean
    squared norm of one, so the settings mean the same at any scale.

    Args:
        objective: `u-ovr` and `w-ovr` are one-vs-rest, unweighted and weighted; `mul` is Crammer
            and Singer's; `rnk` ranks the true class above a random one; `war` is weighted
            approximate ranking.
        lam: The penalty. At zero, only early stopping regularises.
        rho: For `w-ovr`, the weight of a class's positives together; its negatives have the rest.
        step: The step for one row, by default one that suits the objective. Of several, the best
            on the validation rows is taken.
        decay: Shrink the step as `1 / (lam * (t + t0))`, starting from `step`.
        average: Return the running average of the weights.
        epochs: The most passes over the rows.
        patience: Stop after this many epochs without a gain on the validation rows, and keep the
            best. With None, run all `epochs` on all rows.
        refit: After stopping early, train again for the best number of epochs on all rows.
        batch_size: Rows in a block; by default a 32nd of them, up to 256.
        device: A torch device, such as `cuda`.
        random_state: Seeds the validation rows, the order of the rows and the draws of classes.

    Attributes:
        step_, n_iter_: The step and the number of epochs behind the weights.
        validation_scores_: The best score after each epoch.
    """

    def __init__(
        self,
        objective: Literal["u-ovr", "w-ovr", "mul", "rnk", "war"] = "w-ovr",
        *,
        lam: float = 0.0,
        rho: float = 0.1,
        step: float | Sequence[float] | None = None,
        decay: bool = False,
        average: bool = True,
        epochs: int = 50,
        patience: int | None = 3,
        refit: bool = False,
        batch_size: int | None = None,
        device: str = "cpu",
        random_state: int | None = 0,
    ) -> None:
        self.objective = objective
        self.lam = lam
        self.rho = rho
        self.step = step
        self.decay = decay
        self.average = average
        self.epochs = epochs
        self.patience = patience
        self.refit = refit
        self.batch_size = batch_size
        self.device = device
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        validation: ArrayLike | None = None,
        scorer: Scorer | None = None,
        groups: ArrayLike | None = None,
    ) -> SGDLinear:
        """Fit to class labels, or to a multi-label matrix of 1, 0, and -1 for "does not count".

        `validation` is a mask of the rows on which to stop; by default a tenth of each class.
        `scorer` rates their scores, rows x classes; by default with accuracy or mAP.
        `groups` names each row's group, such as a patient, which a drawn split keeps whole.
        """
        with full_precision(self.device):
            self._fit(X, y, validation, scorer, groups)
        return self

    def _fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        validation: ArrayLike | None,
        scorer: Scorer | None,
        groups: ArrayLike | None,
    ) -> None:
        steps = self._check_settings()
        features, y_true = self._check_data(X, y)
        groups = numbered_groups(groups, len(y_true))
        data = features, torch.as_tensor(y_true, device=self.device)
        self.step_ = steps[0]
        self.n_iter_ = self.epochs
        self.validation_scores_: list[float] = []
        best = None
        held_out = np.zeros(len(y_true), bool)
        if self.patience:
            held_out = self._validation_mask(y_true, validation, 0.1, groups)
        if held_out.any():
            score = scorer or default_scorer(y_true[held_out])
            held_out_features = features[held_out]

            def validate(weights: descent.Weights) -> float:
                return score(torch.addmm(weights[1], held_out_features, weights[0].T).cpu().numpy())

            best = self._run_sgd(data, np.flatnonzero(~held_out), steps, validate)
            self.step_ = best.step
            self.n_iter_ = best.epoch
        if best is None or self.refit:
            best = self._run_sgd(data, np.arange(len(y_true)), [self.step_])
        self.coef_, self.intercept_ = (part.cpu().numpy() for part in best.weights)

    def _run_sgd(
        self,
        data: descent.Rows,
        rows: np.ndarray,
        steps: list[float],
        validate: Callable[[descent.Weights], float] | None = None,
    ) -> descent.Best:
        def batches(order: np.ndarray, size: int) -> Iterator[descent.Rows]:
            for block in torch.as_tensor(order, device=self.device).split(size):
                yield data[0].index_select(0, block), data[1].index_select(0, block)

        seed = self._draw_seed()
        rng = np.random.default_rng(seed)
        size = self.batch_size or descent.default_batch_size(len(rows))
        moments = descent.Moments.of(batches(rows, _ROWS_PER_PASS), len(self.classes_))
        rules = descent.SGDSettings(self.objective, self.lam, self.rho, self.decay, self.average)
        search = descent.StepSearch(rules, steps, moments, seed)
        epochs = search.run(
            lambda _: batches(rng.permutation(rows), size),
            self.n_iter_,
            validate,
            self.patience or 0,
        )
        self.validation_scores_ += [epoch.score for epoch in epochs if epoch.score is not None]
        return search.chosen

    def _check_settings(self) -> list[float]:
        """Check the settings, which scikit-learn leaves to `fit`, and return the steps to try."""
        defaults = descent.DEFAULT_STEPS
        if self.objective not in defaults:
            raise ValueError(f"objective={self.objective!r}; choose from {list(defaults)}.")
        steps = np.ravel(defaults[self.objective] if self.step is None else self.step).tolist()
        for name, valid, remedy in (
            ("lam", self.lam >= 0, "it cannot be negative"),
            ("rho", 0 < self.rho < 1, "it must lie between 0 and 1"),
            ("step", steps and min(steps) > 0, "it must be positive"),
            ("step", len(steps) == 1 or self.patience, "choosing among several needs patience"),
            ("decay", self.lam > 0 or not self.decay, "a step of 1 / (lam * t) needs lam > 0"),
            ("epochs", self.epochs >= 1, "at least one is needed"),
            ("patience", self.patience is None or self.patience >= 1, "give 1 or more, or None"),
            ("batch_size", self.batch_size is None or self.batch_size >= 1, "give 1 or more"),
        ):
            if not valid:
                raise ValueError(f"{name}={getattr(self, name)!r}; {remedy}.")
        return steps
