"""The agents' objectives, as monitors. A safety task has none."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.machines import Machines
from jaxmarl_ltl.games.options import GameOptions
from jaxmarl_ltl.games.specs import SpecPair
from jaxmarl_ltl.logic.monitors import Monitors, MonitorState


@dataclass(frozen=True, eq=False)
class Objectives:
    """A state has every agent's monitor. With a `seat`, results are for that agent alone.

    With `machines`, a monitor is the product of a formula's automaton and a reward machine.
    """

    specs: Sequence[SpecPair]
    monitors: Monitors
    options: GameOptions
    num_agents: int
    machines: Machines | None = None
    seat: Int[ArrayLike, ""] | None = None

    def own(self, stacked: Array, axis: int = -1) -> Array:
        """Of an array with an entry for every agent, the players' part."""
        if self.seat is None:
            return stacked
        return jax.lax.dynamic_slice_in_dim(stacked, self.seat, 1, axis % stacked.ndim)

    def settled(self, state: MonitorState) -> Bool[Array, "players"]:
        """For whom neither the verdict nor a reward machine's pay depends on what comes."""
        return self.own((self.machines or self.monitors).settled(state))

    @property
    def settled_states(self) -> list[tuple[bool, ...]]:
        """The same, by agent and state."""
        if self.machines:
            return [product.settled for product in self.machines.products]
        return [automaton.sinks for automaton in self.monitors.automata]

    def formula_states(self, state: MonitorState) -> MonitorState:
        """Where each formula's own automaton is."""
        return self.machines.formula_states(state) if self.machines else state

    def winning(self, state: MonitorState) -> Float[Array, "players"]:
        """1 for those who would like the trace to end now."""
        wanted = np.array([spec.maximises for spec in self.specs])
        return self.own(self.monitors.accepting(state) == wanted).astype(jnp.float32)

    def features(self, state: MonitorState) -> Float[Array, "players features"]:
        """For each its own monitor, and if asked the others' after it."""
        count, options = self.num_agents, self.options
        shown = min(len(self.specs), count if options.all_monitors else 1)
        own_first = np.arange(count)[:, None] + np.arange(shown * options.temporally_extended)
        encoded = options.encoded(self.monitors, state)
        return self.own(encoded[own_first % count].reshape(count, -1), axis=0)

    def require(self, purpose: str) -> None:
        if not self.specs:
            raise UserError(
                f"{purpose} needs an objective for each agent, and a safety task has none. Give "
                "it a 'formula'."
            )
