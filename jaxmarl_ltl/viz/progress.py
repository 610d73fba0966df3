"""What a progress bar says while a run trains, wherever the bar is shown."""

from abc import ABC, abstractmethod

import numpy as np

from jaxmarl_ltl.runs.folders import RunPlan
from jaxmarl_ltl.runs.saving import Observer
from jaxmarl_ltl.training.loop import CurvePoint

_MOST_AGENTS = 8


class ProgressText(Observer, ABC):
    """Puts what it hears into a line of text, with the number of `steps` that are done."""

    steps, shows_return, latest = 0, False, ""

    @abstractmethod
    def show(self, text: str, *, is_milestone: bool) -> None:
        """Show the line. A milestone is a new stage, or another tenth of the budget."""

    def stage(self, name: str) -> None:
        self.show(name, is_milestone=True)

    def began(self, plan: RunPlan) -> None:
        super().began(plan)
        self.shows_return = not plan.game.specs
        self.steps, self.latest = 0, ""
        if (large := plan.task.large_batch) and plan.task.with_values(large) == plan.task:
            self.stage("The batch is that of the preset large_batch, to suit an accelerator")
        if plan.batch_growth > 1:
            self.stage(f"The batch is {plan.batch_growth} times the task's, to suit an accelerator")

    def trained(self, point: CurvePoint) -> None:
        # Each agent stands apart, as in a zero-sum game their mean never moves.
        name, values = "satisfaction", point.values["satisfaction"]
        if self.shows_return:
            name, values = "team return", point.values["return"].sum(axis=1, keepdims=True)
        if not np.isnan(values).all():  # long episodes do not end in every chunk
            self.latest = f", {name} {_briefly(np.nanmean(values, axis=0))}"
        self._advance(f"Training: {point.env_steps:,} steps{self.latest}", point.env_steps)

    def searched(self, steps: int, budget: int) -> None:
        self.total_steps = budget
        self._advance(f"Training deviations: {steps:,} steps each", steps)

    def _advance(self, text: str, steps: int) -> None:
        before, now = (10 * x // self.total_steps for x in (self.steps, steps))
        self.steps = steps
        self.show(text, is_milestone=self.is_large or now > before)


def _briefly(by_agent: np.ndarray) -> str:
    if len(by_agent) > _MOST_AGENTS:
        return f"{by_agent.mean():.3f}, from {by_agent.min():.3f} to {by_agent.max():.3f}"
    return " ".join(f"{own:.3f}" for own in by_agent)
