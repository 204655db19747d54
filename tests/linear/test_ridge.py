import numpy as np
import pytest
import torch
from sklearn.kernel_ridge import KernelRidge

from univ_ray.linear.ridge import Judge, kernel_of

RNG = np.random.default_rng(0)
LABELS = np.arange(90) % 3
SIGNAL = torch.tensor(np.eye(3, 8)[LABELS] + 0.4 * RNG.normal(size=(90, 8)), dtype=torch.float32)
NOISE = torch.tensor(RNG.normal(size=(90, 20)), dtype=torch.float32)


@pytest.mark.parametrize("groups", [None, np.arange(90) // 10])
def test_left_out_scores_are_those_of_fitting_again_without_the_row_or_its_group(groups):
    kernel = kernel_of(SIGNAL)[0]
    found = Judge(LABELS, 3, groups).left_out_scores(kernel, 0.3).numpy()
    homes = np.arange(90) if groups is None else groups
    plain = kernel.double().numpy() + 1
    for home in np.unique(homes):
        out = homes == home
        ridge = KernelRidge(0.3, kernel="precomputed")
        ridge.fit(plain[~out][:, ~out], np.eye(3)[LABELS[~out]])
        assert np.allclose(found[out], ridge.predict(plain[out][:, ~out]), atol=2e-3)


@pytest.mark.parametrize("truth", [LABELS, np.eye(3, dtype=np.int8)[LABELS]])
def test_a_part_that_is_noise_loses_its_weight(truth):
    kernels = [kernel_of(100 * NOISE)[0], kernel_of(SIGNAL)[0]]
    judge, every = Judge(truth, 3, None), np.ones(90, bool)
    assert judge.weigh(kernels, np.ones(2), every)[1] > 0.85
    assert judge.judge(kernels[0], every).score < 50 < 85 < judge.judge(kernels[1], every).score
