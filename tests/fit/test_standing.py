import numpy as np

from univ_ray.evaluation.target import Choice
from univ_ray.fit.candidates import Member, Tuning
from univ_ray.fit.hardware import Hardware
from univ_ray.fit.standing import Rating, Standing

RNG = np.random.default_rng(0)
LOSSES = RNG.exponential(size=400)
DOWNLOAD = (Member("m"),)


def rated(*targets):
    """Each target is its losses and its score."""

    def choices(own):
        return {f"t{n}": [Choice({}, {}, losses, score)] for n, (losses, score) in enumerate(own)}

    return Rating.of(choices(targets), choices([(LOSSES, 70)] * len(targets)))


def tuned(mix):
    return (Member("m", (Tuning(100, 1, 1e-4),), mix),)


def test_only_a_clear_and_harmless_gain_replaces_the_download():
    standing = Standing(DOWNLOAD, DOWNLOAD)
    standing.add(DOWNLOAD, rated((LOSSES, 70), (LOSSES, 70)))
    noise = RNG.normal(size=400)
    lucky = rated((LOSSES - 0.04 + noise - noise.mean(), 72), (LOSSES, 70))
    harmful = rated((LOSSES * 0.5, 85), (LOSSES * 1.1, 68))
    assert min(lucky.gain, harmful.gain) > 1.5
    assert harmful.harmed == ("t1",)
    standing.add(tuned(0.5), lucky)
    standing.add(tuned(0.9), harmful)
    assert standing.single == standing.fitted == DOWNLOAD
    assert standing.best_tuned == tuned(0.9)

    standing.add(tuned(0.7), rated((LOSSES * 0.8, 75), (LOSSES, 70)))
    fusion = (Member("m", layers=True), *tuned(0.7))
    standing.add(fusion, rated((LOSSES * 0.7, 77), (LOSSES, 70)))
    assert (standing.single, standing.fitted) == (tuned(0.7), fusion)


def test_the_default_model_grows_with_the_budget_and_the_hardware():
    laptop, gpu = Hardware(2, False, 6e10), Hardware(1, True, 5e12)
    assert laptop.default_model(4000, 300) == "facebook/dinov2-small@98"
    assert laptop.default_model(4000, 3600) == "facebook/dinov2-small"
    assert gpu.default_model(4000, 300) == "facebook/dinov2-base"
    assert gpu.default_model(10**7, 300) == "facebook/dinov2-small@98"
