"""Time every public function on a small input and on a large one, and list the slowest first.

python scripts/bench_functions.py [--sizes small] [--functions holds alpha_rank]

A time includes any compilation, and leaves out making the arguments. The functions that a command
only passes its options to are timed by `bench_commands.py`.
"""

import contextlib
import operator
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax
import numpy as np
import tyro

import jaxmarl_ltl as jl
from jaxmarl_ltl import models

T = TypeVar("T")
Size = Literal["small", "large"]

BY_COMMANDS = {
    *("train", "sweep", "run_study", "run_coins_experiments", "write_report", "evaluate"),
    *("estimate_probability", "nash_conv", "solve", "cross_play_runs", "reference.compare"),
    *("models.check_game", "cache_compilations", "using_devices"),
}


@dataclass
class Inputs:
    """The arguments of one size. Files are written to the working folder."""

    size: Size

    def __call__(self, small: T, large: T) -> T:
        return small if self.size == "small" else large

    @property
    def task(self) -> str:
        return self("stag_hunt", "territory/claim_4")

    @property
    def formula(self) -> str:
        return self("!crash U goal", " & ".join(f"F(a{i} & F(b{i} & X c{i}))" for i in range(4)))

    @cached_property
    def game(self) -> jl.Game:
        return jl.make(self.task)

    @property
    def profile(self) -> list[jl.Policy]:
        return [jl.uniform_policy()] * self.game.num_agents

    @cached_property
    def run(self) -> jl.Run:
        return jl.train(self.task, steps=40_000, seeds=self(1, 4), episodes=100, out="run")

    @cached_property
    def exact_game(self) -> jl.Game:
        return jl.make(self("stag_hunt", "pursuit/capture_2"))

    @cached_property
    def model(self) -> models.ExplicitModel:
        return models.enumerate_env(self.exact_game.env)

    @property
    def label(self) -> str:
        return self.exact_game.automata[0].atoms[0]

    @property
    def scores(self) -> dict[str, list[float]]:
        table = np.random.default_rng(0).random(self((4, 5), (100, 100)))
        return {f"task {i}": row.tolist() for i, row in enumerate(table)}

    @property
    def trace(self) -> list[set[str]]:
        draws = np.random.default_rng(0).integers(4, size=self(10, 100_000))
        return [{f"{'abc'[step % 3]}{i}"} for step, i in enumerate(draws)]

    @property
    def cells(self) -> np.ndarray:
        return np.random.default_rng(0).integers(50, size=(self(2, 1000), 2))

    def chain(self) -> Path:
        """A walk on a line, as a PRISM file."""
        text = f"""mdp
        module walk
            x: [0..{(end := self(10, 100_000))}] init {end // 2};
            [] x>0 & x<{end} -> 0.6: (x'=x+1) + 0.4: (x'=x-1);
            [] x>0 & x<{end} -> 0.5: (x'=x+1) + 0.5: (x'=0);
        endmodule
        label "end" = x={end};"""
        return _written("walk.prism", text)

    def model_file(self) -> str:
        models.write_drn(self.model, "model.drn")
        return "model.drn"

    def machine_file(self) -> Path:
        edges = (
            f'{{ from = "u{i}", when = "a{i % 8}", to = "u{i + 1}", reward = 1 }},'
            for i in range(self(2, 500))
        )
        return _written("machine.toml", "\n".join(["edges = [", *edges, "]"]))

    def automaton_file(self) -> Path:
        return _written("formula.hoa", _command("automaton", self.formula, "--format", "hoa"))

    def shield_file(self) -> str:
        _command("shield", self("flatland", "rware"), "--out", "saved.shield")
        return "saved.shield"


class Keywords(dict):
    """The arguments that are given by name, which come last."""


def _written(name: str, text: str) -> Path:
    (path := Path(name)).write_text(text, encoding="utf-8")
    return path


def _command(*arguments: str) -> str:
    command = [sys.executable, "-m", "jaxmarl_ltl", *arguments]
    return subprocess.run(command, capture_output=True, check=True, encoding="utf-8").stdout


def _port_and_original(x: Inputs) -> tuple[Any, ...]:
    port = jl.make_env("stag_hunt")

    def to_state(env: Any) -> Any:
        choices = [["hare", "stag"].index(choice) for choice in env.world.choices] or [-1, -1]
        return port.reset(None).replace(choices=np.int32(choices), step=env.world.step)

    return port, jl.reference.make_reference(port), to_state, Keywords(steps=x(100, 20_000))


ARGUMENTS: dict[str, Callable[[Inputs], tuple[Any, ...]]] = {
    "alpha_rank": lambda x: (np.random.default_rng(0).random(x((2, 3, 3), (3, 12, 12, 12))),),
    "check_env": lambda x: (x.game.env,),
    "compare": _port_and_original,
    "compile_formula": lambda x: (x.formula,),
    "compile_safety": lambda x: (
        x("G !crash", " & ".join(f"G(a{i} -> F[0,3] b{i})" for i in range(5))),
    ),
    "counterexamples": lambda x: (x.game, x.profile, Keywords(count=x(1, 10), agent=0)),
    "cross_play": lambda x: (x.game, [dict.fromkeys("ab", own) for own in x.profile]),
    "evaluate_policies": lambda x: (x.game, [x.profile]),
    "evaluate_runs": lambda x: ([x.run],),
    "holds": lambda x: (x.formula, x.trace),
    "interquartile_mean": lambda x: (x.scores,),
    "load_automaton": lambda x: (x.automaton_file(),),
    "load_controller": lambda x: (x.run.controller().save("controller.zip"),),
    "load_reward_machine": lambda x: (x.machine_file(),),
    "load_run": lambda x: (x.run.path,),
    "load_shield": lambda x: (x.shield_file(),),
    "make": lambda x: (x("stag_hunt/handshake", "smax/27m_vs_30m"),),
    "make_coins_env": lambda x: (x(None, "coins"),),
    "make_env": lambda x: (x("stag_hunt", "chemistry"),),
    "make_learner": lambda x: (x("stag_hunt/handshake", "chemistry/food_then_xy"),),
    "make_territory_env": lambda x: (x(None, "territory/claim_4"),),
    "one_of": lambda x: ([f"F(a{i} & F b{i})" for i in range(x(2, 1000))],),
    "parse_formula": lambda x: (" | ".join([x.formula] * x(1, 50)),),
    "performance_profile": lambda x: (x.scores, np.linspace(0, 1, x(5, 1000))),
    "probability_of_improvement": lambda x: (x.scores, x.scores),
    "to_jaxmarl": lambda x: (x.game,),
    "to_pettingzoo": lambda x: (x.game,),
    "uniform_policy": lambda x: (),
    "witnesses": lambda x: (x.game, x.profile, f"F {x.game.env.atoms[0]}", x(1, 10)),
    "grid.collided": lambda x: (x.cells, x.cells[::-1]),
    "grid.sharing": lambda x: (x.cells,),
    "models.check": lambda x: (x.model, f"F({x.label} & X !{x.label})"),
    "models.check_property": lambda x: (x.chain(), 'Pmax=? [F "end"]'),
    "models.enumerate_env": lambda x: (
        jl.make(x("stag_hunt/handshake", "pursuit/gap_strategy_2")).env,
    ),
    "models.estimate_intervals": lambda x: (
        np.random.default_rng(0).integers((count := x(3, 300), 4, count), size=(count * 3000, 3)),
        *(count, 4),
    ),
    "models.expected_reward": lambda x: (
        x.model,
        next(iter(x.model.rewards)),
        Keywords(horizon=100),
    ),
    "models.game_product": lambda x: (x.exact_game,),
    "models.load_model": lambda x: (x.model_file(),),
    "models.minimax": lambda x: (x.exact_game,),
    "models.reach_probability": lambda x: (x.model, x.label),
    "models.sample_transitions": lambda x: (x.model, 10),
    "models.with_monitors": lambda x: (x.model, {"goal": x.exact_game.automata[0]}),
    "models.write_drn": lambda x: (x.model, "written.drn"),
    "reference.make_reference": lambda x: (x.game,),
    "reference.scripted_profile": lambda x: (x.game,),
}


def cpu_seconds(name: str, inputs: Inputs) -> float:
    function, arguments = operator.attrgetter(name)(jl), list(ARGUMENTS[name](inputs))
    keywords = arguments.pop() if arguments and isinstance(arguments[-1], Keywords) else {}
    start = time.process_time()
    jax.block_until_ready(function(*arguments, **keywords))
    return time.process_time() - start


def main(
    functions: tuple[str, ...] = tuple(ARGUMENTS), sizes: tuple[Size, ...] = ("small", "large")
) -> None:
    timings = {}
    for inputs in map(Inputs, sizes):
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            for name in functions:
                timings[name, inputs.size] = seconds = cpu_seconds(name, inputs)
                print(f"{seconds:10.3f}  {name}, {inputs.size}", file=sys.stderr)
    print("CPU-seconds")
    for (name, size), seconds in sorted(timings.items(), key=lambda item: -item[1]):
        print(f"{seconds:10.3f}  {name}, {size}")


if __name__ == "__main__":
    tyro.cli(main)
