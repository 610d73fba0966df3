"""Gradient steps for a team whose members may be frozen, or may share their parameters."""

import dataclasses
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, ArrayLike, Bool, Float, PyTree

from jaxmarl_ltl._core.batching import mean_over_slices, take, with_dtype_of
from jaxmarl_ltl._core.settings import Between, NonNegative
from jaxmarl_ltl.games.rollout import Figures
from jaxmarl_ltl.networks.torsos import with_ranges_of

Positive = Annotated[float, Between(1e-12)]
OptaxOptimiser: TypeAlias = optax.GradientTransformation | optax.MultiSteps
BySample = Float[Array, "steps streams agents"]
Loss = Callable[[PyTree, Any], tuple[BySample, dict[str, BySample]]]
"""Maps parameters and a batch to what is to be minimised on average, and to figures to report."""

_NARROWEST = 16  # a matrix with a shorter side is a head, whose rows Muon should not move alike
_ADAM_RMS = 0.2  # the usual size of Adam's steps, so that a learning rate means much the same


@dataclass(frozen=True)
class UpdateRule:
    """Adam or Muon, with its schedule."""

    traced: ClassVar = ("learning_rate",)

    epsilon: float = 1e-8  # Adam's
    _: KW_ONLY
    update_rule: Literal["adam", "muon"] = "adam"
    """The optimiser. Muon makes each step of a hidden layer's weights orthogonal."""
    learning_rate: NonNegative = 2e-3
    """The optimiser's step size at the start of training."""
    anneal: bool = True
    """The learning rate falls linearly, and reaches zero at the end of training."""
    weight_decay: NonNegative = 0.0
    """At each step, weights shrink by this number times the learning rate."""

    @property
    def is_elementwise(self) -> bool:
        return self.update_rule == "adam"

    @property
    def transformation(self) -> optax.GradientTransformation:
        """It gives the direction of a step, which `step_size` then multiplies."""
        rule = optax.scale_by_adam(eps=self.epsilon) if self.is_elementwise else scale_by_muon()
        decay = self.weight_decay
        return optax.chain(rule, optax.add_decayed_weights(decay)) if decay else rule

    def step_size(self, spent: ArrayLike) -> Float[Array, ""]:
        """Minus the learning rate, once that share of the budget is spent."""
        return -jnp.float32(self.learning_rate * (1 - spent if self.anneal else 1))


@dataclass(frozen=True)
class GivenRule:
    """A user's optimiser, which has its own rate and may tell the layers apart."""

    optimiser: OptaxOptimiser

    is_elementwise: ClassVar = False

    @property
    def transformation(self) -> optax.GradientTransformation:
        given = self.optimiser
        if isinstance(given, optax.MultiSteps):
            return optax.GradientTransformationExtraArgs(given.init, given.update)
        is_lookahead = given.update.__module__ == optax.lookahead.__module__
        return _keeping_slow_weights(given) if is_lookahead else given

    def step_size(self, spent: ArrayLike) -> int:
        return 1


def _keeping_slow_weights(lookahead: optax.GradientTransformation) -> optax.GradientTransformation:
    """Lookahead works on pairs of fast and slow weights. Here the slow ones are in its state."""

    def init(params: PyTree) -> optax.OptState:
        return lookahead.init(optax.LookaheadParams(params, params)), params

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, optax.OptState]:
        steps: Any
        steps, moved = lookahead.update(grads, state[0], optax.LookaheadParams(params, state[1]))
        return steps.fast, (moved, optax.apply_updates(state[1], steps.slow))

    return optax.GradientTransformation(init, update)


@dataclass(frozen=True)
class Optimiser:
    """Clips each agent's gradient to `max_grad_norm`, and moves the agent by the rule.

    Every array has the agent axis first. With `share_parameters` the agents' copies of the
    networks get the same gradient, so one agent can still be frozen while others learn.
    """

    traced: ClassVar = ("max_grad_norm",)

    rule: UpdateRule | GivenRule
    _: KW_ONLY
    share_parameters: bool
    max_grad_norm: Positive = 0.5
    """Each agent's gradient is clipped to this norm."""

    def init(self, params: PyTree) -> optax.OptState:
        return jax.vmap(self._chain.init)(params)

    def run(
        self,
        state: Any,
        loss: Loss,
        draw: Callable[[Any], Any],
        choices: Any,
        spent: Float[Array, ""],
        learns: Bool[Array, "agents"],
    ) -> tuple[Any, Figures]:
        """Take a gradient step for each of the stacked `choices`, on the batch that `draw` makes.

        The steps move the state's `params` and `optimiser`. That share of the budget is `spent`.
        """
        scale = self.rule.step_size(spent)
        pack, unpack = self._packing(state.params)
        # Row i says which agents move with agent i.
        groups = jnp.eye(len(learns), dtype=bool) | (learns & self.share_parameters)

        first = learns.argmax()

        names: list[str] = []  # the figures travel as one array, which takes fewer kernels

        def means(params: PyTree, batch: Any) -> tuple[Float[Array, "agents"], Array]:
            losses, figures = loss(params, batch)
            names[:] = figures
            return losses.mean(axis=(0, 1)), jnp.stack([*figures.values()]).mean(axis=(1, 2))

        def total(params: PyTree, batch: Any) -> tuple[Array, Array]:
            losses, figures = means(params, batch)
            return losses.sum(), figures  # the agents' losses share no parameter

        def descend(carry: tuple[PyTree, PyTree], choice: Any) -> tuple[PyTree, Array]:
            params, batch = unpack(carry[0]), draw(choice)

            def gradient(batch: Any) -> tuple[PyTree, Array]:
                grads, figures = jax.grad(total, has_aux=True)(params, batch)
                return pack(grads), figures

            def losses_at(params: PyTree) -> Float[Array, "agents"]:
                return mean_over_slices(lambda part: means(params, part)[0], batch)

            def move(own: PyTree, optimiser: PyTree, grads: PyTree, group: Array) -> PyTree:
                update = partial(self._chain.update, grads, optimiser, own)
                if isinstance(self.rule, GivenRule):
                    update = partial(_told_of_loss, update, losses_at, params, grads, group)
                return update()

            grads, figures = mean_over_slices(gradient, batch)
            if not self.share_parameters:
                steps, moved = jax.vmap(move)(*carry, grads, groups)
            else:  # all who learn have the same gradient, so one step serves them all
                own, optimiser = take(carry, first)
                steps, moved = move(own, optimiser, _mean_of(grads, learns), groups[first])
            new = jax.tree.map(lambda x, step: x + scale * step, carry[0], steps), moved
            return jax.tree.map(_like, new, carry), figures

        def unless_frozen(new: Array, old: Array) -> Array:
            return jax.vmap(jnp.where)(learns, new, old)

        with jax.named_scope("descent"):
            start = state.params, state.optimiser
            moved, each = jax.lax.scan(descend, pack(start), choices)
            params, optimiser = jax.tree.map(unless_frozen, unpack(moved), start)
        params = with_ranges_of(state.params, params, learns)  # which must not decay
        state = dataclasses.replace(state, params=params, optimiser=optimiser)
        return state, dict(zip(names, each.mean(axis=0), strict=True))

    def _packing(self, params: PyTree) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
        """Functions that pack each agent's parameters into one vector, and that unpack them.

        They also pack the optimiser's moments. Adam then takes a few kernels in all, where it
        would take several for each layer.
        """
        if not self.rule.is_elementwise:
            return (lambda tree: tree), (lambda tree: tree)
        ravel = jax.vmap(lambda tree: ravel_pytree(tree)[0])
        unravel = jax.vmap(ravel_pytree(take(params, 0))[1])

        def is_network(x: Any) -> bool:
            return isinstance(x, dict)

        def pack(tree: Any) -> Any:
            return jax.tree.map(
                lambda x: ravel(x) if is_network(x) else x, tree, is_leaf=is_network
            )

        return pack, lambda tree: jax.tree.map(lambda x: unravel(x) if x.ndim == 2 else x, tree)

    @property
    def _chain(self) -> optax.GradientTransformationExtraArgs:
        clip = optax.clip_by_global_norm(self.max_grad_norm)
        return optax.chain(clip, self.rule.transformation)


def _told_of_loss(
    update: Callable[..., tuple[PyTree, optax.OptState]],
    losses_at: Callable[[PyTree], Array],
    params: PyTree,
    grad: PyTree,
    group: Bool[Array, "agents"],
) -> tuple[PyTree, optax.OptState]:
    """Update one agent, which moves with its `group`, and give Optax what it needs of the loss.

    Under jit, what an optimiser does not use is never computed.
    """
    now = losses_at(params)
    value = now.mean(where=group)

    def value_fn(own: PyTree) -> Float[Array, ""]:
        choose = jax.vmap(jnp.where, (0, None, 0))
        changes = losses_at(jax.tree.map(partial(choose, group), own, params)) - now
        # Under VDN an agent's parameters change every agent's loss, and `grad` counts all of them.
        return value + changes.sum() / group.sum()

    # Optax has three ways to ask for the loss. Some optimisers refuse the keywords of the others,
    # and a chain does not say which it takes, so each way is tried in turn.
    errors = []
    for keywords in (
        {"value": value, "grad": grad, "value_fn": value_fn},
        {"obj_fn": value_fn},
        {"grad_fn": lambda own, _: jax.grad(value_fn)(own)},
        {},
    ):
        try:
            return update(**keywords)
        except (TypeError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _mean_of(grads: PyTree, learns: Bool[Array, "agents"]) -> PyTree:
    weights = learns / jnp.maximum(learns.sum(dtype=jnp.float32), 1)
    return jax.tree.map(lambda g: jnp.tensordot(weights, g, 1), grads)


def _like(x: Array, like: Array) -> Array:
    return jnp.broadcast_to(with_dtype_of(x, like), like.shape)


def scale_by_muon() -> optax.GradientTransformation:
    """Muon, which makes each step of a weight matrix orthogonal. Biases and heads get Adam.

    Under Adam, the few directions that common states share take most of a step. Here rare states
    learn as fast, and those are where a deviator would lead the play. As with `scale_by_adam`, the
    caller adds the rate and the sign.
    """
    return optax.contrib.muon(
        learning_rate=-1.0,
        beta=0.9,
        nesterov=False,
        consistent_rms=_ADAM_RMS,
        muon_weight_dimension_numbers=_wide_matrices,
    )


def _wide_matrices(params: PyTree) -> PyTree:
    axes = optax.contrib.MuonDimensionNumbers()
    return jax.tree.map(
        lambda x: axes if x.ndim == 2 and min(x.shape) >= _NARROWEST else None, params
    )
