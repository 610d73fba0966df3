"""What is known of a solved profile: its values, its gap, and whether the thresholds hold."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxmarl_ltl.equilibria.induction import Solver
from jaxmarl_ltl.equilibria.nashconv import NashConv, success
from jaxmarl_ltl.errors import check_format
from jaxmarl_ltl.evaluation.bounds import Interval
from jaxmarl_ltl.games import SpecPair

FORMAT = 1
_ENOUGH = 1e-6


@dataclass(frozen=True)
class Equilibrium:
    """The exact figures of a solved run, each for all agents in order.

    `gap` is the sum of what each could gain by deviating alone. `holds` says whether each threshold
    is met, and is None where the satisfaction equals it to within rounding. `team` is the
    satisfaction under one play of a cooperating team, which has the greatest sum of successes.
    """

    concept: str
    select: str
    satisfaction: tuple[float, ...]
    gap: float
    holds: tuple[bool | None, ...]
    team: tuple[float, ...]

    @classmethod
    def of(cls, solver: Solver, checked: NashConv, team: tuple[float, ...]) -> "Equilibrium":
        pairs = list(zip(checked.specs, checked.gains, strict=True))
        gains = [success(s, own.deviation) - success(s, own.satisfaction) for s, own in pairs]
        holds = tuple(_holds(spec, own.satisfaction_bounds) for spec, own in pairs)
        gap = sum(max(gain, 0.0) for gain in gains)
        return cls(solver.concept, solver.select, checked.satisfaction, gap, holds, team)

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> "Equilibrium":
        check_format(fields["format"], FORMAT)
        satisfaction, team = (tuple(map(float, fields[k])) for k in ("satisfaction", "team"))
        gap, holds = float(fields["gap"]), tuple(fields["holds"])
        return cls(fields["concept"], fields["select"], satisfaction, gap, holds, team)

    @property
    def thresholds_hold(self) -> bool | None:
        """All of them. None if that turns on rounding."""
        return False if False in self.holds else all(self.holds) or None

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.gap <= _ENOUGH:
            return ()
        return (f"This is only near an equilibrium: deviations gain {self.gap:.2g} in all.",)

    def to_json(self) -> dict[str, Any]:
        derived = {"thresholds_hold": self.thresholds_hold, "warnings": self.warnings}
        return {"format": FORMAT, **dataclasses.asdict(self), **derived}


def _holds(spec: SpecPair, bounds: Interval) -> bool | None:
    surely, possibly = spec.margin(*bounds)[1], spec.margin(*bounds[::-1])[1]
    return surely if surely == possibly else None
