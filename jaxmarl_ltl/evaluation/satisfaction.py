"""How often each objective held, and what that proves."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from jaxmarl_ltl._settings import Between, Count, Settings
from jaxmarl_ltl.evaluation.bounds import Bound, Interval, interval
from jaxmarl_ltl.games import SpecPair


@dataclass(frozen=True)
class EvaluationSettings(Settings):
    """`error_level` is the chance that an interval, or a whole certificate, is wrong."""

    episodes: Count = 10_000
    bound: Bound = "clopper_pearson"
    error_level: Annotated[float, Between(1e-12, 0.5)] = 0.05


@dataclass(frozen=True)
class Certificate:
    """Bounds on all agents that hold together, set against their thresholds."""

    bounds: tuple[float, ...]  # lower, or for `<=` and `<` objectives upper
    margins: tuple[float, ...]  # by which each bound clears its threshold
    passed: tuple[bool, ...]

    @property
    def certified(self) -> bool:
        return all(self.passed)


@dataclass(frozen=True)
class Satisfaction:
    """The verdicts of one profile of policies.

    `patterns` counts episodes by their verdicts: "10" means that only the first agent's held.
    """

    specs: tuple[SpecPair, ...]
    patterns: Mapping[str, int]
    settings: EvaluationSettings

    @property
    def episodes(self) -> int:
        return sum(self.patterns.values())

    @property
    def successes(self) -> tuple[int, ...]:
        return tuple(
            sum(count for pattern, count in self.patterns.items() if pattern[agent] == "1")
            for agent in range(len(self.specs))
        )

    @property
    def satisfaction(self) -> tuple[float, ...]:
        """Each agent's share of satisfying episodes."""
        return tuple(count / self.episodes for count in self.successes)

    @property
    def intervals(self) -> tuple[Interval, ...]:
        """A two-sided confidence interval for each agent by itself."""
        return self._intervals(self.settings.error_level / 2)

    def certificate(self, profiles: int = 1) -> Certificate:
        """Test all thresholds at once, as one of `profiles` tests that must all be right."""
        tail = self.settings.error_level / (len(self.specs) * profiles)
        if self.settings.bound == "hoeffding":
            tail /= 2  # as published: two-sided, although a threshold needs only one side
        bounds, margins, passed = [], [], []
        for spec, (lower, upper) in zip(self.specs, self._intervals(tail), strict=True):
            margin = lower - spec.threshold if spec.maximises else spec.threshold - upper
            bounds.append(lower if spec.maximises else upper)
            margins.append(margin)
            passed.append(margin >= 0 if spec.comparator.endswith("=") else margin > 0)
        return Certificate(tuple(bounds), tuple(margins), tuple(passed))

    def to_json(self) -> dict[str, Any]:
        certificate = self.certificate()
        all_lower = all(spec.maximises for spec in self.specs)
        return {
            "satisfaction": list(self.satisfaction),
            "intervals": [list(bounds) for bounds in self.intervals],
            "patterns": dict(self.patterns),
            "certificate": {
                "certified": certificate.certified,
                "passed": list(certificate.passed),
                "bounds": list(certificate.bounds),
                "margins": list(certificate.margins),
                "smallest_margin": min(certificate.margins),
                "smallest_lower_bound": min(certificate.bounds) if all_lower else None,
            },
        }

    def _intervals(self, tail: float) -> tuple[Interval, ...]:
        return tuple(interval(k, self.episodes, tail, self.settings.bound) for k in self.successes)
