"""How the cars move, and what makes a gap risky."""

from dataclasses import dataclass

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxmarl_ltl.envs.car_platoon.state import FRONT, REAR, CarPlatoonState, LeadAction

BRAKE, COAST, ACCELERATE = range(3)

_THRUST = 2  # the change of velocity in one step, however long that is
_FAST = 2  # the difference of velocities at which a gap closes or opens fast
_LEADER_CRUISES_UP_TO = 10
_WIDEST_NEAR_ZONE, _WIDEST_FAR_ZONE = 10, 20


@dataclass(frozen=True)
class Road:
    """The limits of a platoon, and the rules that follow from them."""

    min_velocity: float
    max_velocity: float
    min_distance: float
    max_distance: float
    t_act: float

    def leader_weights(self, state: CarPlatoonState) -> Int[Array, "actions"]:
        """The leader's actions are drawn in these proportions."""
        velocity = state.velocities[0]
        brake = (velocity > self.min_velocity) * (1 + (velocity > _LEADER_CRUISES_UP_TO))
        accelerate = (velocity < self.max_velocity) * (1 + (velocity < 0))
        return jnp.array([brake, 1, accelerate], jnp.int32)

    def advance(
        self, state: CarPlatoonState, actions: Int[Array, "agents"], lead_action: LeadAction
    ) -> CarPlatoonState:
        every_action = jnp.append(lead_action, actions)
        thrust = _THRUST * jnp.where(every_action == BRAKE, -1, every_action == ACCELERATE)
        velocities = jnp.where(state.damaged, 0, self._limited(state.velocities + thrust))
        gaps = self._next_gaps(state, velocities[FRONT], velocities[REAR])
        crashed = self.crashed(gaps)
        damaged = state.damaged | jnp.append(crashed, False) | jnp.append(False, crashed)

        must_brake = self.tight(state.gaps) | self.closing(state)
        risky = must_brake | ~self.room_to_accelerate(state)
        risky_behind = jnp.append(risky[1:], False)
        return CarPlatoonState(
            velocities=jnp.where(damaged, 0, velocities),
            gaps=jnp.where(crashed, self.min_distance, gaps),
            damaged=damaged,
            follow_breach=(actions == ACCELERATE) & risky,
            lead_breach=(actions == BRAKE) & risky_behind & ~must_brake,
            step=state.step + 1,
        )

    def crashed(self, gaps: Float[Array, "agents"]) -> Bool[Array, "agents"]:
        return gaps <= self.min_distance

    def too_far(self, gaps: Float[Array, "agents"]) -> Bool[Array, "agents"]:
        return gaps >= self.max_distance

    def safe(self, gaps: Float[Array, "agents"]) -> Bool[Array, "agents"]:
        return ~self.crashed(gaps) & ~self.too_far(gaps)

    def tight(self, gaps: Float[Array, "agents"]) -> Bool[Array, "agents"]:
        return gaps <= self.min_distance + self._zone(_WIDEST_NEAR_ZONE)

    def loose(self, gaps: Float[Array, "agents"]) -> Bool[Array, "agents"]:
        return gaps >= self.max_distance - self._zone(_WIDEST_FAR_ZONE)

    def closing(self, state: CarPlatoonState) -> Bool[Array, "agents"]:
        return state.velocities[REAR] - state.velocities[FRONT] >= _FAST

    def opening(self, state: CarPlatoonState) -> Bool[Array, "agents"]:
        return state.velocities[FRONT] - state.velocities[REAR] >= _FAST

    def room_to_accelerate(self, state: CarPlatoonState) -> Bool[Array, "agents"]:
        """Whether the gap stays safe if the front car coasts and the rear one accelerates."""
        faster = self._limited(state.velocities[REAR] + _THRUST)
        intact = ~state.damaged[FRONT] & ~state.damaged[REAR]
        return intact & self.safe(self._next_gaps(state, state.velocities[FRONT], faster))

    def _next_gaps(
        self, state: CarPlatoonState, front: Float[Array, "agents"], rear: Float[Array, "agents"]
    ) -> Float[Array, "agents"]:
        """The gaps after a step that ends with these velocities before and behind them."""
        old_rate = state.velocities[FRONT] - state.velocities[REAR]
        return state.gaps + self.t_act * (old_rate + (front - rear)) / 2

    def _limited(self, velocities: ArrayLike) -> Array:
        return jnp.clip(velocities, self.min_velocity, self.max_velocity)

    def _zone(self, widest: float) -> float:
        return min(widest, (self.max_distance - self.min_distance) / 10)
