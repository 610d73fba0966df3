"""A run's satisfaction, seed by seed, beside random play."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxmarl_ltl.evaluation import Satisfaction, evaluate_policies
from jaxmarl_ltl.evaluation.satisfaction import EvaluationSettings
from jaxmarl_ltl.games import Game, Policy, SpecPair, uniform_policy


@dataclass(frozen=True)
class Evaluation:
    """Every profile played the same episodes, which `evaluation_seed` chose."""

    seeds: Mapping[int, Satisfaction]  # by training seed
    random_play: Satisfaction
    evaluation_seed: int

    @classmethod
    def measure(
        cls,
        game: Game,
        profiles: Mapping[int, Sequence[Policy]],
        settings: EvaluationSettings,
        seed: int = 0,
    ) -> "Evaluation":
        uniform = [uniform_policy()] * game.num_agents
        *trained, random_play = evaluate_policies(
            game, [*profiles.values(), uniform], seed=seed, **dataclasses.asdict(settings)
        )
        return cls(dict(zip(profiles, trained, strict=True)), random_play, seed)

    @classmethod
    def from_json(cls, report: Mapping[str, Any], specs: Sequence[SpecPair]) -> "Evaluation":
        settings = EvaluationSettings(report["episodes"], report["bound"], report["error_level"])

        def read(entry: Mapping[str, Any]) -> Satisfaction:
            return Satisfaction(tuple(specs), entry["patterns"], settings)

        seeds = {entry["seed"]: read(entry) for entry in report["seeds"]}
        return cls(seeds, read(report["random_play"]), report["evaluation_seed"])

    def summary(self) -> dict[str, Any]:
        """Across seeds. `certified_together` counts certificates that hold all at once."""
        results = list(self.seeds.values())
        by_agent = list(zip(*(result.satisfaction for result in results), strict=True))
        return {
            "mean": [statistics.fmean(values) for values in by_agent],
            "worst": [
                min(values) if spec.maximises else max(values)
                for spec, values in zip(self.random_play.specs, by_agent, strict=False)
            ],
            "certified": sum(result.certificate().certified for result in results),
            "certified_together": sum(r.certificate(len(results)).certified for r in results),
        }

    def to_json(self) -> dict[str, Any]:
        objectives = [
            {"agent": s.agent_id, "formula": s.formula}
            | {"comparator": s.comparator, "threshold": s.threshold}
            for s in self.random_play.specs
        ]
        return {
            "objectives": objectives,
            **dataclasses.asdict(self.random_play.settings),
            "evaluation_seed": self.evaluation_seed,
            "seeds": [{"seed": seed, **result.to_json()} for seed, result in self.seeds.items()],
            "random_play": self.random_play.to_json(),
            "summary": self.summary(),
        }
