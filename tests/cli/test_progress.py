"""What a log says while a run trains."""

from types import SimpleNamespace

import numpy as np
import pytest

from jaxmarl_ltl.cli.display import ProgressBar
from jaxmarl_ltl.training.loop import CurvePoint

NO_EPISODE = [np.nan, np.nan]


@pytest.mark.parametrize(
    ("safety", "points", "ending"),
    [
        (False, [[[0.1, 0.9], [0.3, 0.7]]], "steps, satisfaction 0.200 0.800"),
        (False, [[[0.1, 0.9], NO_EPISODE]], "steps, satisfaction 0.100 0.900"),
        (False, [[[0.1, 0.9]], [NO_EPISODE]], "2 steps, satisfaction 0.100 0.900"),
        (False, [[[0.2] + [0.7] * 9]], "steps, satisfaction 0.650, from 0.200 to 0.700"),
        (False, [[NO_EPISODE]], "1 steps"),
        (True, [[[1.0, 2.0], [3.0, 5.0], NO_EPISODE]], "steps, team return 5.500"),
    ],
)
def test_a_line_averages_over_seeds_and_over_agents_only_in_a_large_team(
    capsys, safety, points, ending
):
    bar = ProgressBar()
    game = SimpleNamespace(specs=() if safety else ["an objective"])
    learner = SimpleNamespace(budget=SimpleNamespace(steps_per_update=1))
    plan = {"env_steps": len(points), "batch_growth": 1, "seeds": (0,)}
    plan["task"] = SimpleNamespace(large_batch={})
    bar.began(SimpleNamespace(game=game, learner=learner, **plan))
    for steps, values in enumerate(map(np.array, points), start=1):
        bar.trained(CurvePoint(steps, {"satisfaction": values, "return": values}))
    assert capsys.readouterr().err.strip().endswith(ending)
