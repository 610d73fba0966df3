"""Objectives and safety formulas for any PettingZoo game, judged by the direct semantics."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from jaxmarl_ltl._core.settings import Count, convert
from jaxmarl_ltl.errors import UserError, located, suggest
from jaxmarl_ltl.games.specs import SpecPair, one_per_agent
from jaxmarl_ltl.logic import PrefixCheck, holds, parse_formula, specialise
from jaxmarl_ltl.logic.semantics import Letter, true_atoms


@dataclass(frozen=True)
class Transition:
    """What a labelling function may read about one step. The dictionaries are the game's own."""

    env: ParallelEnv
    actions: Mapping[Any, Any]
    observations: Mapping[Any, Any]
    rewards: Mapping[Any, float]
    infos: Mapping[Any, Any]
    step: int  # counted from 1; a reset is 0, with no actions or rewards
    timeout: bool  # the horizon is reached, or the game truncated
    terminal: bool  # the episode ends, for any reason


class TemporalWrapper(BaseParallelWrapper):
    """Labels each step, and pays each agent its verdict on the last: 1 if it got what it wanted.

    `labeller` maps a `Transition` to the true atoms, or to a truth value for each. Give `atoms`
    to have misspelt ones refused, in formulas and in labels alike. The episode ends for everyone
    once any agent terminates or is truncated, or after `horizon` steps. Observations pass through.
    `infos` gain `labels`, `native_reward` and on the last step `satisfied`.

    With `safety` templates they gain `violation` too, which is true once in an unsafe episode.
    Without `specs`, the game's own rewards stand. `labels_start` makes the reset a letter; with
    "safety", for the safety formulas alone.
    """

    def __init__(
        self,
        env: ParallelEnv,
        labeller: Callable[[Transition], Letter],
        specs: Sequence[SpecPair] = (),
        *,
        safety: Sequence[str] = (),
        labels_start: bool | Literal["safety"] = False,
        atoms: Collection[str] | None = None,
        horizon: int | None = None,
    ) -> None:
        if not isinstance(env, ParallelEnv):
            raise UserError(
                f"Expected a PettingZoo ParallelEnv, not {type(env).__name__}. Convert a "
                "turn-based one with pettingzoo.utils.aec_to_parallel."
            )
        super().__init__(env)
        names = [str(agent) for agent in env.possible_agents]
        ordered = one_per_agent(specs, names) if specs or not safety else ()
        self.specs = dict(zip(env.possible_agents, ordered, strict=False))
        self.trace: list[frozenset[str]] = []
        self.agents: list[Any] = []
        self._labeller, self._horizon = labeller, convert("horizon", horizon, Count | None)
        self._atoms = None if atoms is None else tuple(atoms)
        self._formulas = {}
        for agent, spec in self.specs.items():
            with located(f"In the objective of {agent}"):
                self._formulas[agent] = parse_formula(spec.formula, self._atoms)
        with located("In the safety formula"):
            self._safety = [parse_formula(f, self._atoms) for f in specialise(safety, names)]
        self._labels_start, self._checks, self.violated = labels_start, list[PrefixCheck](), False

    def verdicts(self) -> dict[Any, bool]:
        """Whether each agent's formula holds on the trace so far."""
        return {agent: holds(formula, self.trace) for agent, formula in self._formulas.items()}

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        observations, infos = self.env.reset(seed=seed, options=options)
        self.trace, self.agents = [], list(self.env.agents)
        self._checks, self.violated = list(map(PrefixCheck, self._safety)), False
        if self._labels_start:
            added = self._read(Transition(self.env, {}, observations, {}, infos, 0, False, False))
            infos = {agent: {**infos.get(agent, {}), **added} for agent in self.agents}
            self.trace = [] if self._labels_start == "safety" else self.trace
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> tuple[dict, dict, dict, dict, dict]:
        if not self.agents:
            raise UserError("No episode is in progress. Call reset() first.")
        observations, native, terminations, truncations, infos = self.env.step(actions)
        step = len(self.trace) + 1 - (self._labels_start is True)
        timeout = step == self._horizon or any(truncations.values())
        terminated = any(terminations.values()) or not (timeout or self.env.agents)
        done = terminated or timeout
        seen = Transition(self.env, actions, observations, native, infos, step, timeout, done)
        read = self._read(seen)

        playing = list(dict.fromkeys([*self.agents, *self.env.agents]))
        self.agents = [] if done else list(self.env.agents)
        verdicts = self.verdicts() if done else {}
        rewards, infos = dict.fromkeys(playing, 0.0), dict(infos)
        for agent in playing:
            added = read | {"native_reward": native.get(agent, 0.0)}
            if not self.specs:
                rewards[agent] = added["native_reward"]
            elif done:
                added["satisfied"] = verdicts[agent]
                rewards[agent] = float(verdicts[agent] == self.specs[agent].maximises)
            infos[agent] = {**infos.get(agent, {}), **added}
        truncations = dict.fromkeys(playing, done and not terminated)
        return observations, rewards, dict.fromkeys(playing, terminated), truncations, infos

    def _read(self, seen: Transition) -> dict[str, Any]:
        """Add a letter to the trace, and give what every agent's `infos` gain."""
        self.trace.append(letter := self._checked(true_atoms(self._labeller(seen))))
        if not self._safety:
            return {"labels": letter}
        violation = not self.violated and any(check.read(letter) for check in self._checks)
        self.violated |= violation
        return {"labels": letter, "violation": violation}

    def _checked(self, letter: frozenset[str]) -> frozenset[str]:
        if self._atoms is not None and (unknown := letter.difference(self._atoms)):
            atom = min(unknown)
            raise UserError(
                f"The labeller gave the unknown atom '{atom}'. {suggest(atom, self._atoms)}"
            )
        return letter
