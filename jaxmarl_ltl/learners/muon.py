"""Muon, which makes each step of a weight matrix orthogonal.

Under Adam, the few directions that common states share take most of a step. Here rare states learn
as fast, and those are where a deviator would lead the play.
"""

from typing import Any

import jax
import optax

_NARROWEST = 16  # a matrix with a shorter side is a head, whose rows should not move alike
_ADAM_RMS = 0.2  # the usual size of Adam's steps, so that a learning rate means much the same


def scale_by_muon() -> optax.GradientTransformation:
    """Biases and heads get Adam. As with `scale_by_adam`, the caller adds rate and sign."""
    return optax.contrib.muon(
        learning_rate=-1.0,
        beta=0.9,
        nesterov=False,
        consistent_rms=_ADAM_RMS,
        muon_weight_dimension_numbers=_wide_matrices,
    )


def _wide_matrices(params: Any) -> Any:
    axes = optax.contrib.MuonDimensionNumbers()
    return jax.tree.map(
        lambda x: axes if x.ndim == 2 and min(x.shape) >= _NARROWEST else None, params
    )
