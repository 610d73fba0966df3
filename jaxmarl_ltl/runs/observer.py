"""Hearing how work is going."""

from jaxmarl_ltl.runs.plan import Plan
from jaxmarl_ltl.training.loop import CurvePoint


class Observer:
    """Hears how a run is going. This one stays silent."""

    def stage(self, name: str) -> None:
        """Compiling, resuming or evaluating has begun, or training has been stopped."""

    def began(self, plan: Plan) -> None:
        """The points that follow are this run's, with those of any that train beside it."""

    def trained(self, point: CurvePoint) -> None:
        """The learning curve has a new point."""

    def searched(self, steps: int, budget: int) -> None:
        """Each deviation has trained for this many steps."""
