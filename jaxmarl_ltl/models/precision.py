"""How far a probability may be from the true one, given that its inputs were float32."""

import math

import numpy as np

_FLOAT32 = 2.0**-22  # relative; four roundings of 2^-24 each, as in a product or a softmax


def precision_of(probabilities: np.ndarray) -> float:
    """Their relative error. Halves, quarters and the like have none."""
    return _FLOAT32 * bool((probabilities * 2.0**12 % 1).any())


def rounding_slack(values: np.ndarray, precision: float, steps: int) -> np.ndarray:
    """The most that these probabilities move if each step's are off by that relative error.

    Every path's chance changes by a bounded factor, which suits values near 0 and 1. Elsewhere
    the errors of the steps add up as squares: the two distributions of paths are within a
    Hellinger angle of `precision` × √steps / 2, which bounds the change of arcsin √value. Both
    hold under every policy, and so for an optimum too.
    """
    values = values.clip(0, 1)
    spread, factor = precision * math.sqrt(steps), math.expm1(min(precision * steps, 700))
    by_angle = spread * np.sqrt(values * (1 - values)) + spread**2
    return np.minimum(np.minimum(values, 1 - values) * factor, by_angle)
