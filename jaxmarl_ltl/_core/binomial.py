"""The exact confidence bound on a probability."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv


def clopper_pearson(successes: ArrayLike, trials: ArrayLike, tail: float) -> np.ndarray:
    """The lower bound, which fails with probability at most `tail`."""
    hits, failures = np.asarray(successes), np.subtract(trials, successes)
    return np.where(hits > 0, betaincinv(np.maximum(hits, 1), failures + 1, tail), 0)
