"""`jaxmarl-ltl render`."""

import io
import itertools
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Annotated

import tyro

from jaxmarl_ltl._settings import Between, Count, Seed, convert
from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Number, TaskOptions
from jaxmarl_ltl.errors import UserError, resolve_name
from jaxmarl_ltl.experiments import load_run, runs, storage
from jaxmarl_ltl.experiments.task_files import task_ids
from jaxmarl_ltl.games import Game, uniform_policy
from jaxmarl_ltl.viz.replay import Players, policy_players, record, scripted_players


@dataclass(frozen=True)
class Render(TaskOptions):
    """Draw an episode as a GIF, with each agent's true atoms and monitor status."""

    source: Annotated[tyro.conf.Positional[str], tyro.conf.arg(metavar="RUN|TASK")]
    """A run folder, whose policies play, or a task."""

    _: KW_ONLY

    out: Annotated[Path | None, tyro.conf.arg(metavar="FILE")] = None
    """The GIF. By default it is named after the task, and no existing file is replaced."""

    policy: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """Who plays a task: uniform (the default) or scripted."""

    steps: Number = 1000
    """Stop after this many steps, if the episode is still going."""

    seed: Number = 0
    """Chooses the episode."""

    run_seed: Number = None
    """Which of a run's seeds plays. By default, its first."""

    fps: Number = 6
    """Steps shown per second."""

    def __call__(self) -> None:
        from jaxmarl_ltl.viz.animation import write_gif  # Matplotlib is slow to import

        steps, seed = convert("steps", self.steps, Count), convert("seed", self.seed, Seed)
        speed = convert("fps", self.fps, Annotated[float, Between(0.1, 50)])
        name, game, players = self._saved_run() if self._names_a_run else self._task(seed)
        path = self._destination(name)

        replay, gif = record(game, players, seed, steps), io.BytesIO()
        write_gif(replay, name, gif, speed)
        try:
            storage.write_bytes(path, gif.getvalue())
        except OSError as error:
            raise UserError(f"Cannot write the GIF to {path}: {error.strerror}.") from None

        played, monitors = len(replay.moments) - 1, replay.moments[-1].monitors
        verdicts = [a.accepting[q] for a, q in zip(game.automata, monitors, strict=True)]
        if self.json:
            satisfied = verdicts if replay.finished else None
            display.print_json({"path": str(path), "steps": played, "satisfied": satisfied})
        elif replay.finished:
            print(f"{path}: {played} steps, {sum(verdicts)} of {len(verdicts)} formulas satisfied.")
        else:
            print(f"{path}: the first {played} steps. Raise --steps to see the end.")

    @property
    def _names_a_run(self) -> bool:
        """A task wins over a folder that merely has its name."""
        folder = Path(self.source).expanduser()
        if (folder / runs.MANIFEST).is_file():
            return True
        return folder.is_dir() and self.source.lower() not in map(str.lower, task_ids())

    def _saved_run(self) -> tuple[str, Game, Players]:
        if self.preset or self.formula or self.set or self.policy:
            raise UserError(
                "A saved run keeps its own task and policies, so --preset, --formula, --set and "
                "--policy do not apply."
            )
        run = load_run(self.source)
        run.check_rules()
        profile = run.profile(convert("run-seed", self.run_seed, Seed | None))
        return run.task.name, run.game, policy_players(run.game, profile)

    def _task(self, seed: int) -> tuple[str, Game, Players]:
        task = self.load(self.source)
        if self.run_seed is not None:
            raise UserError(f"--run-seed needs a run folder, and '{self.source}' is a task.")
        game = task.make_game()
        if resolve_name("policy", self.policy or "uniform", ["uniform", "scripted"]) == "scripted":
            return task.name, game, scripted_players(game, seed)
        return task.name, game, policy_players(game, [uniform_policy()] * game.num_agents)

    def _destination(self, task: str) -> Path:
        if self.out is None:
            stem = task.replace("/", "-")
            names = (
                Path(f"{stem}-{n}.gif" if n > 1 else f"{stem}.gif") for n in itertools.count(1)
            )
            return next(path for path in names if not path.exists())
        path = self.out.expanduser()
        if path.suffix.lower() != ".gif":
            raise UserError(f"--out must end in .gif, unlike '{path}'.")
        if not path.parent.is_dir():
            raise UserError(f"Cannot write the GIF to {path}: there is no folder {path.parent}.")
        return path
