import numpy as np
from scipy import stats

from jaxops import bernoulli, dropout, gaussian_random, truncated_gaussian_random, uniform_random
from tests.primitives.record import Record


def _uniform_cdf(x, low, high):
    return np.clip((x - low) / (high - low), 0, 1)


def _two_point_cdf(x, chance_of_zero, other):
    return chance_of_zero * (x >= 0) + (1 - chance_of_zero) * (x >= other)


def _truncated_cdf(x, mean, std, a, b):
    return stats.truncnorm.cdf(x, (a - mean) / std, (b - mean) / std, mean, std)


RECORDS = [
    Record("gaussian_random", gaussian_random, stats.norm.cdf, 0.5, 2.0, kind="random"),
    Record(
        "truncated_gaussian_random",
        truncated_gaussian_random,
        _truncated_cdf,
        *(0.5, 2.0, -1.0, 3.0),
        kind="random",
    ),
    Record("uniform_random", uniform_random, _uniform_cdf, -0.5, 2.0, kind="random"),
    Record("bernoulli", bernoulli, lambda x, p: _two_point_cdf(x, 1 - p, 1), 0.375, kind="random"),
    Record(
        "dropout",
        lambda key, x: dropout(key, x, 0.25),
        lambda y, x: _two_point_cdf(y, 0.25, x / 0.75),
        1.5,
        kind="random",
    ),
]
