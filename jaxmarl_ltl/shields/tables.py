"""Controllers inside the compiled step: one search for the state, then two lookups."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxmarl_ltl._core.batching import lookup
from jaxmarl_ltl.envs import Outcome
from jaxmarl_ltl.games.masks import Masks, MaskSource
from jaxmarl_ltl.models.game_model import start_labels
from jaxmarl_ltl.models.state_index import find_key
from jaxmarl_ltl.shields.controller import Controller
from jaxmarl_ltl.shields.exact import View
from jaxmarl_ltl.shields.views import view_of

Memory = Int[Array, "controllers"]


class TableMasks(MaskSource):
    """Every profile has the same number of controllers, which cover the agents in order."""

    def __init__(
        self,
        views: Sequence[View],
        keys: np.ndarray,
        profiles: Sequence[Sequence[Controller]],
    ) -> None:
        self._env, self._keys = views[0].env, keys
        self._tables = [_Table(rivals, len(keys)) for rivals in zip(*profiles, strict=True)]
        self._views = [view_of(views, controller.agents[0]) for controller in profiles[0]]

    def begin(self, env_state: Any, profile: Int[Array, ""]) -> tuple[Memory, Masks]:
        labels = start_labels(self._env, env_state)
        blank = jnp.zeros(len(self._tables), jnp.int32)
        return self._arrive(blank, profile, env_state, labels, jnp.bool_(False))

    def follow(
        self, memory: Memory, env_state: Any, outcome: Outcome, profile: Int[Array, ""]
    ) -> tuple[Memory, Masks]:
        memory, masks = self._arrive(memory, profile, env_state, outcome.labels, outcome.terminated)
        # The step limit can end an episode in a way that no table lists. Nothing can fail later.
        over = outcome.done & ~masks.winning
        return memory, jax.tree.map(lambda allowed: allowed | over, masks)

    def features(self, memory: Memory) -> Float[Array, "features"]:
        """A memory that never changes after the start is not worth showing."""
        widths = [table.memories - 1 if table.memories > 2 else 0 for table in self._tables]
        return jnp.hstack([jax.nn.one_hot(memory[i] - 1, n) for i, n in enumerate(widths)])

    def _arrive(self, memory: Memory, profile: Array, *situation: Any) -> tuple[Memory, Masks]:
        places = {view: self._find(view.key(*situation)) for view in dict.fromkeys(self._views)}
        memories, each, joint, known = zip(
            *(
                table.read(profile, memory[i], places[view])
                for i, (table, view) in enumerate(zip(self._tables, self._views, strict=True))
            ),
            strict=True,
        )
        return jnp.stack(memories), Masks(jnp.concatenate(each), joint[0], jnp.stack(known).all())

    def _find(self, key: Array) -> Int[Array, ""]:
        """An unknown state gets the number after the last."""
        place = find_key(jnp.asarray(self._keys), key)
        return jnp.where((lookup(self._keys, place) == key).all(), place, len(self._keys))


class _Table:
    """One controller from each profile. Mask 0 is empty, and stands wherever there is no entry."""

    def __init__(self, rivals: Sequence[Controller], states: int) -> None:
        self.memories, self._states = max(c.memories for c in rivals), states + 1
        cells = np.zeros((len(rivals), self.memories, self._states, 2), np.int32)
        first_masks = np.cumsum([1, *(len(c.each) for c in rivals)])
        for own, controller, first in zip(cells, rivals, first_masks, strict=False):
            memory, state, next_memory, mask = controller.entries.T
            own[memory, state] = np.column_stack([next_memory, first + mask])
        self._cells = cells.reshape(-1, 2)

        def stacked(*masks: np.ndarray) -> np.ndarray:
            return np.concatenate([np.zeros_like(masks[0][:1]), *masks])

        self._each, self._joint = jax.tree.map(stacked, *((c.each, c.joint) for c in rivals))

    def read(
        self, profile: Array, memory: Array, state: Array
    ) -> tuple[Array, Array, Array | None, Bool[Array, ""]]:
        row = profile * self.memories + memory
        next_memory, mask = lookup(self._cells, row * self._states + state)
        joint = None if self._joint is None else lookup(self._joint, mask)
        return next_memory, lookup(self._each, mask), joint, mask > 0
