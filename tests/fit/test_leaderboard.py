"""The rules that choose `single` and `fitted`, on made-up losses."""

import numpy as np
import pytest

from univ_ray.evaluation.vectors import CVResult
from univ_ray.portfolio.candidates import FineTuning, Member
from univ_ray.portfolio.leaderboard import Leaderboard

RNG = np.random.default_rng(0)
LOSSES = RNG.exponential(size=400)
NOISE = RNG.normal(size=400)
NOISE -= NOISE.mean()
BASELINE, LAYERS = (Member("m"),), (Member("m", layers=True),)
LARGE = (Member("large", layers=True),)
FUSION = (*LAYERS, *LARGE)


def results(*targets):
    """Each target is the losses of its first rows, and its score."""
    return {
        f"t{number}": [
            CVResult(score, [f"{row:03}" for row in range(len(losses))], losses, *[None] * 8)
        ]
        for number, (losses, score) in enumerate(targets)
    }


def start(*targets, baseline="m"):
    def cost(candidate):
        return sum(3 if member.model == "large" else 1 for member in candidate)

    return Leaderboard(cost, fixed_baseline=baseline, results={BASELINE: results(*targets)})


def tuned(mix):
    return (Member("m", (FineTuning(100, 1, 1e-4),), mix),)


def test_only_a_clear_and_harmless_fine_tuning_replaces_the_baseline():
    board = start((LOSSES, 70), (LOSSES, 70))
    board.results[tuned(0.5)] = results((LOSSES - 0.04 + NOISE, 72), (LOSSES, 70))
    board.results[tuned(0.9)] = results((LOSSES * 0.5, 85), (LOSSES * 1.1, 68))
    assert min(board.lead(tuned(0.5)).gain, board.lead(tuned(0.9)).gain) > 1.5
    assert board.lead(tuned(0.9)).regressions == ("t1",)
    assert board.single == board.fitted == BASELINE
    assert board.best_fine_tuned == tuned(0.9)

    board.results[tuned(0.7)] = results((LOSSES * 0.8, 75), (LOSSES, 70))
    board.results[fusion := (*LAYERS, *tuned(0.7))] = results((LOSSES * 0.7, 77), (LOSSES, 70))
    assert board.winners == {"single": tuned(0.7), "fitted": fusion}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("costlier", "losses", "scores", "wins"),
    [
        (LARGE, LOSSES * 0.78 + NOISE, (75, 75), False),
        (LARGE, LOSSES * 0.78 + NOISE, (75, 76), True),
        (FUSION, LOSSES * 0.795, (75, 75), False),  # It is known to gain next to nothing.
        (FUSION, LOSSES * 0.78 + NOISE, (75, 75), True),  # So few rows cannot tell.
        (FUSION, LOSSES * 0.78 + NOISE, (98, 98), False),
    ],
)
def test_of_two_that_tie_the_cheaper_is_recommended(order, costlier, losses, scores, wins):
    board = start((LOSSES, 70))
    both = [(LAYERS, results((LOSSES * 0.8, scores[0]))), (costlier, results((losses, scores[1])))]
    board.results |= dict(both[::order])
    assert board.fitted == (costlier if wins else LAYERS)


def test_fitted_never_trails_single_on_the_rows_that_both_were_scored_on():
    board = start((LOSSES, 70))
    board.results[LAYERS] = results((LOSSES * 0.8, 75))
    board.results[tuned(0.5)] = results((LOSSES[:120] * 0.7, 60))  # It trained on the other rows.
    assert board.single == board.fitted == tuned(0.5)
    assert board.best_frozen == LAYERS


def test_among_default_models_the_best_is_the_baseline():
    board = start((LOSSES, 70), baseline=None)
    board.results[(Member("large"),)] = results((LOSSES * 0.5, 80))
    assert board.baseline == board.single == board.fitted == (Member("large"),)
