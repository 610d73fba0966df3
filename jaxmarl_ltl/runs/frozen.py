"""Frozen policies as a run stores them, so that it does not depend on where they came from.

A policy of another run is kept as a copy of that run's manifest and of one seed's parameters. Of a
user's own policy, the arrays are kept, and its functions are named. Like any code of a user's, they
are looked up among what the program has imported. Nothing is read until a policy is played.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import platform
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxmarl_ltl._core import storage
from jaxmarl_ltl._core.batching import as_numbers
from jaxmarl_ltl._core.user_code import code_digest, is_users, source_digest
from jaxmarl_ltl.envs.fingerprints import abstract_key
from jaxmarl_ltl.equilibria.strategy import Strategy
from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.games.game import Game
from jaxmarl_ltl.games.policy import Policy, first_carry, uniform_policy
from jaxmarl_ltl.games.scripts import scripted_profile
from jaxmarl_ltl.runs.strategy_files import read_strategy, write_strategy
from jaxmarl_ltl.tasks.parts import describe, look_up, spelled
from jaxmarl_ltl.tasks.seats import Frozen

SOURCE = "source.json"  # the manifest of a copy, which is not to be taken for a run
_ARRAYS, _STRATEGY = "arrays.msgpack", "strategy.npz"
_FUNCTIONS = ("apply", "distribution", "observe", "mediator")

RunPlan = Any  # it cannot be named here, since a plan's seats hold these policies
_GIVEN: dict[str, Policy] = {}  # by digest


class Origin(NamedTuple):
    """Where in a run some policies are. Without an `agent`, each seat takes its namesake's."""

    plan: RunPlan
    params: PyTree | Strategy  # of one seed
    seed: int
    env_steps: int
    agent: int | None


@dataclass(frozen=True)
class BuiltIn:
    """Uniform play or the environment's script, which is that `agent`'s or else the seat's own."""

    kind: str
    agent: int | None = None

    @property
    def label(self) -> str:
        return self.kind

    @property
    def identity(self) -> str:
        return self.kind if self.agent is None else f"{self.kind} {self.agent}"

    def policy(self, game: Game, agent: int) -> Policy:
        if self.kind == "uniform":
            return uniform_policy()
        return scripted_profile(game)[game.agent_index(agent if self.agent is None else self.agent)]

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Trained:
    """A policy of the run that was in `folder`. `contents` gives that run's plan and parameters."""

    algorithm: str
    folder: str
    seed: int
    env_steps: int
    agent: int | None
    digest: str
    checksum: str  # of the parameters
    contents: Callable[[], tuple[RunPlan, PyTree]] = dataclasses.field(compare=False, repr=False)

    @classmethod
    def of(cls, origin: Origin) -> "Trained":
        plan, params, seed, env_steps, agent = origin
        checksum = _checksum(params)
        digest = digest_of(plan, params)
        place = str(plan.path.absolute()), seed, env_steps, agent
        return cls(plan.algorithm, *place, digest, checksum, lambda: (plan, params))

    @property
    def label(self) -> str:
        return f"frozen {self.algorithm} of {Path(self.folder).name}:{self.seed}"

    @property
    def identity(self) -> str:
        agent = "" if self.agent is None else f" {self.agent}"
        return f"frozen {self.algorithm}#{self.digest}{agent}"

    def policy(self, game: Game, agent: int) -> Policy:
        plan, params = self.contents()
        own = game.agents[agent] if self.agent is None else self.agent
        return plan.policy(params, plan.game.agent_index(own))

    def to_json(self) -> dict[str, Any]:
        return {"kind": "run"} | {k: x for k, x in vars(self).items() if k != "contents"}


@dataclass(frozen=True)
class Own:
    """A user's policy. `code` and `source` are digests of its `functions`, which are described.

    It `is_plain` if those functions and its arrays are all that it consists of.
    """

    functions: Mapping[str, Any]
    correlated: bool
    is_plain: bool
    code: str
    source: str
    python: str
    checksum: str  # of its parameters and its first memory
    folder: Path | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, policy: Policy) -> "Own":
        functions = _functions(policy)
        own = cls(
            {name: describe(function) for name, function in functions.items()},
            policy.correlated,
            not (policy.game or policy.members),
            code_digest(functions),
            source_digest(functions.values()),
            _python(),
            _checksum(_arrays(policy)),
        )
        _GIVEN[own.digest] = policy
        return own

    @property
    def label(self) -> str:
        return self.functions["apply"]["name"]

    @property
    def digest(self) -> str:
        names = [spelled(function) for function in self.functions.values()]
        return storage.fingerprint([names, self.code, self.checksum, self.correlated])[:12]

    @property
    def identity(self) -> str:
        return f"{self.label}#{self.digest}"

    def policy(self, game: Game, agent: int) -> Policy:
        return self.found

    @functools.cached_property
    def found(self) -> Policy:
        if self.digest in _GIVEN:
            return _GIVEN[self.digest]
        policy = next(filter(self._has_code_of, self._candidates()), None)
        if policy is None:
            raise UserError(
                f"its policy {self.label} has changed since the run was trained. Restore it, or "
                "to play the learned policies against the new one, use evaluate_policies."
            )
        assert self.folder is not None
        stored = _read(self.folder / _ARRAYS, self.checksum, lambda: _arrays(policy))
        return dataclasses.replace(policy, params=stored[0], init_carry=stored[1])

    def to_json(self) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(self) if field.compare)
        return {"kind": "own"} | {name: getattr(self, name) for name in names}

    def _has_code_of(self, policy: Policy) -> bool:
        """Another version of Python has other bytecode, so there the source decides."""
        functions = _functions(policy)
        if policy.correlated != self.correlated or functions.keys() != self.functions.keys():
            return False
        if self.python == _python():
            return code_digest(functions) == self.code
        is_named_alike = {name: describe(x) for name, x in functions.items()} == self.functions
        return is_named_alike and source_digest(functions.values()) == self.source

    def _candidates(self) -> Iterator[Policy]:
        """The policies at the top of the imported modules, then one made of the named functions."""
        modules = [module for name, module in list(sys.modules.items()) if is_users(name)]
        for value in [x for module in modules for x in getattr(module, "__dict__", {}).values()]:
            members = value if type(value) in (list, tuple) else [value]
            for policy in (x for x in members if type(x) is Policy):
                if describe(policy.apply)["name"] == self.label:
                    yield policy
        if not self.is_plain:
            raise UserError(
                f"its policy {self.label} has a game of its own, which a run cannot store. Define "
                "that Policy at the top of a module, and import the module."
            )
        functions = {name: look_up(own, "policy") for name, own in self.functions.items()}
        yield Policy(**functions, correlated=self.correlated)


def read_frozen(
    fields: Mapping[str, Any], root: Path, read_plan: Callable[[Path, str], RunPlan]
) -> Frozen:
    """From what `to_json` gave, and the folder that `write_frozen` was given."""
    kind, rest = fields["kind"], {name: x for name, x in fields.items() if name != "kind"}
    if kind == "own":
        return Own(**rest, folder=_inside(root, Own(**rest).digest))
    if kind != "run":
        return BuiltIn(**fields)

    @functools.cache
    def contents() -> tuple[RunPlan, PyTree]:
        plan = read_plan(folder, SOURCE)
        if plan.parts and not plan.task.frozen and not plan.has_its_policy_code:
            raise UserError(f"the network or learner of {fields['folder']} has changed since.")
        if (folder / _STRATEGY).is_file():
            return plan, read_strategy(folder / _STRATEGY)

        def like() -> PyTree:
            return jax.eval_shape(plan.learner.init, abstract_key()).params

        return plan, _read(folder / _ARRAYS, fields["checksum"], like)

    folder = _inside(root, fields["digest"])
    return Trained(**rest, contents=contents)


def write_frozen(
    frozen: Frozen, agents: Sequence[int], root: Path, write_plan: Callable[[RunPlan, str], None]
) -> None:
    """Store in that folder whatever is needed to play the policy in those agents' seats."""
    if not isinstance(frozen, Own | Trained):
        return
    (folder := root / frozen.digest).mkdir(parents=True, exist_ok=True)
    if isinstance(frozen, Own):
        storage.write_bytes(folder / _ARRAYS, _packed(_arrays(frozen.found)))
        return
    plan, params = frozen.contents()
    if isinstance(params, Strategy):
        write_strategy(folder / _STRATEGY, params)
    else:
        storage.write_bytes(folder / _ARRAYS, _packed(params))
    write_plan(dataclasses.replace(plan, path=folder), SOURCE)
    needed = set(agents if frozen.agent is None else [frozen.agent])
    for seat in (seat for seat in plan.task.seats if needed.intersection(seat.agents)):
        for member in seat.pool:  # that seat was frozen there too
            write_frozen(member, sorted(needed.intersection(seat.agents)), root, write_plan)


def digest_of(plan: RunPlan, params: PyTree | Strategy) -> str:
    """It tells apart the policies of any runs, and does not change when a run is moved."""
    ignored = ("seeds", "evaluation.", "training.steps", "extended_from")
    settings = {key: x for key, x in plan.identity.items() if not key.startswith(ignored)}
    return storage.fingerprint([settings, _checksum(params)])[:12]


def _inside(root: Path, digest: str) -> Path:
    if not digest.isalnum():
        raise ValueError(f"'{digest}' is no digest")
    return root / digest


def _functions(policy: Policy) -> dict[str, Any]:
    return {name: own for name in _FUNCTIONS if (own := getattr(policy, name)) is not None}


def _arrays(policy: Policy) -> PyTree:
    return policy.params, first_carry(policy)


def _python() -> str:
    return ".".join(platform.python_version_tuple()[:2])


def _checksum(tree: PyTree | Strategy) -> str:
    arrays = (tree.keys, tree.rows, tree.mixtures) if isinstance(tree, Strategy) else tree
    return hashlib.sha256(_packed(arrays)).hexdigest()


def _packed(tree: PyTree) -> bytes:
    """The leaves, and the text of a tree that has their numbers in their places."""
    leaves, structure = jax.tree.flatten(tree)
    arrays = [np.asarray(as_numbers(x) if isinstance(x, jax.Array) else x) for x in leaves]
    layout = repr(jax.tree.unflatten(structure, range(len(leaves))))
    with contextlib.suppress(ValueError, SyntaxError):
        ast.literal_eval(layout)
        return flax.serialization.msgpack_serialize({"layout": layout, "leaves": arrays})
    return flax.serialization.msgpack_serialize({"layout": None, "leaves": arrays})


def _read(path: Path, checksum: str, like: Callable[[], PyTree]) -> PyTree:
    """A tree that has classes of a user's among its nodes gets the structure that `like` gives."""
    with storage.reading(path):
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != checksum:
            raise ValueError("it has changed since it was written")
        stored: Any = flax.serialization.msgpack_restore(content)
    layout = like() if stored["layout"] is None else ast.literal_eval(stored["layout"])
    places, structure = jax.tree.flatten(layout)
    if len(places) != len(stored["leaves"]):
        raise UserError(
            f"the parameters in {path} are held in a class of your own, which a run cannot store. "
            "Define that Policy at the top of a module, and import the module."
        )
    return jax.tree.unflatten(structure, map(jnp.asarray, stored["leaves"]))
