import functools

import jax
import numpy as np


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def assert_same(actual, expected):
    """Equal trees, in shapes and dtypes too."""
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


def label_rows(env, steps):
    """The labels of recorded steps. An atom that the environment lacks is an error."""
    columns = {atom: column for column, atom in enumerate(env.atoms)}
    rows = np.zeros((len(steps), len(columns)), bool)
    for row, step in zip(rows, steps, strict=True):
        row[[columns[atom] for atom in step["labels"]]] = True
    return rows
