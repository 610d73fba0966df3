"""A stored result also belongs to the code that lies outside the environment's step."""

import dataclasses
import functools
import importlib
import sys
from dataclasses import dataclass
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl import grid, models
from jaxmarl_ltl._core.user_code import code_digest
from jaxmarl_ltl.envs.fingerprints import Fingerprint, _digests_of_format_2
from jaxmarl_ltl.runs.driver import draft_run
from jaxmarl_ltl.runs.folders import parts_fingerprint
from jaxmarl_ltl.runs.saving import Recording
from jaxmarl_ltl.tasks.files import load_task

ROOM = """
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from bonuses import BONUS, toll

from jaxmarl_ltl import grid


@dataclass(frozen=True)
class Room(grid.Gridworld):
    layout = "0.G.1"
    tiles = {"G": "goal"}
    handcrafted_rewards = {"Bonus": BONUS}

    def rewards(self, before, after):
        return jax.pure_callback(toll, jnp.zeros(2), after.cells, vmap_method="sequential")

    def places(self, state):
        return {"{agent}_goal": self.plan.has("G")}

    def exploring_reset(self, key):
        return self.reset(key).replace(step=jnp.int32(3))
"""
BONUSES = """
import numpy as np

from jaxmarl_ltl.envs.optional import HandcraftedReward

BONUS = HandcraftedReward(lambda events, memory: (2.0 * events["{agent}_goal"], memory))


def toll(cells):
    return np.float32(-0.5) * cells.astype("float32")
"""
EDITS = {  # and the settings under which a run uses what is edited
    "reward": ("2.0 *", "3.0 *", {"reward_mode": "handcrafted", "handcrafted": "bonus"}),
    "places": ('has("G")', 'has(".")', {"vocabulary": ["{agent}_goal"]}),
    "exploring_reset": ("int32(3)", "int32(4)", {"exploring_starts": 0.5}),
    "callback": ("-0.5", "-0.25", {}),
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(old="", new=""):
        (folder := tmp_path / str(len(list(tmp_path.iterdir())))).mkdir()
        for name, text in ("room", ROOM), ("bonuses", BONUSES):
            (folder / f"{name}.py").write_text(text.replace(old, new))
            monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.syspath_prepend(folder)
        return importlib.import_module("room").Room()

    return load


def stored(tmp_path, **settings):
    task = load_task("room:Room", None, {"formula": "F {agent}_goal", **settings}, "ippo")
    return draft_run(task, "ippo", [0], tmp_path / "run", Recording()).rules


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_outdates_the_runs_that_used_it_and_no_others(load, tmp_path, edit):
    old, new, settings = EDITS[edit]
    unused = Fingerprint.of(load()).using([])
    used = stored(tmp_path, **settings)
    rules, view = _digests_of_format_2(load())
    released = {"rules": rules, "view": view, "tools": "", "source": used.pieces["rules"].source}
    assert used.matches(Fingerprint.of(load("def toll", "# A comment.\ndef toll")))

    edited = Fingerprint.of(env := load(old, new))

    assert not used.matches(edited)
    assert not dataclasses.replace(used, tools="other").matches(edited)
    assert unused.matches(edited) == (edit != "callback")
    assert Fingerprint.from_json(released, env).matches(edited)


def test_the_digest_of_a_callback_follows_all_that_it_can_reach():
    def written(rate=1, table=(1, 2), weight=1.0, offset=0):
        scope = {"__name__": "notebook", "functools": functools, "table": list(table)}
        exec(f"@functools.cache\ndef helper(x): return table[x] + {offset}", scope)
        helper, weights = scope["helper"], np.full(2, weight)

        class Model:
            def predict(self, x):
                return self.rate * helper(x) * weights

        (model := Model()).rate = rate
        return code_digest(functools.partial(lambda x: model.predict(x)))

    edits = {}, {"rate": 2}, {"table": (2, 1)}, {"weight": 0.5}, {"offset": 1}
    assert len({written(**edit) for edit in edits}) == len(edits)
    assert written() == written()


def test_a_cache_or_a_counter_that_a_callback_fills_is_no_change():
    scope = {"__name__": "notebook", "known": {}, "calls": 0}
    exec("def slow(x):\n global calls\n calls += 1\n return known.setdefault(x, x)", scope)
    before = code_digest(scope["slow"])
    scope["slow"](3)
    assert code_digest(scope["slow"]) == before


@dataclass(frozen=True)
class FromFile(grid.Gridworld):
    path: str = ""
    max_cycles: int = 3
    num_agents: int = 1
    tiles = {"G": "goal"}  # noqa: RUF012

    @property
    def layout(self):
        return Path(self.path).read_text()


@pytest.mark.long
def test_games_on_a_file_that_was_rewritten_each_keep_their_own_map(tmp_path):
    games = []
    for text in "0.G", "0#G":
        (file := tmp_path / "map.txt").write_text(text)
        games.append(jl.make(FromFile(path=str(file)), formula="F {agent}_goal"))

    def cell_after_a_step(game):
        state, _ = game.reset(key := jax.random.key(0))
        return int(game.step(key, state, np.array([grid.Direction.RIGHT]))[0].env.cells[0])

    assert [round(models.check_game(game, 0).value) for game in games] == [1, 0]
    assert list(map(cell_after_a_step, games)) == [1, 0]
    assert games[1].env == FromFile(path=str(file)) != games[0].env


class Torso(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(obs.view.ravel())


def test_the_matmul_precision_is_no_change_of_a_users_network():
    task = load_task("stag_hunt", None, {"network": f"{__name__}:Torso", "steps": 64}, "ippo")
    usual = parts_fingerprint(task, "ippo", game := task.make_game(), training=False)
    with jax.default_matmul_precision("highest"):
        assert parts_fingerprint(task, "ippo", game, training=False) == usual
