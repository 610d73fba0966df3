"""What evaluating many checkpoints costs, beside evaluating one.

python scripts/bench_batch_evaluation.py
"""

import statistics
import time
from pathlib import Path

import jax
import tyro

import jaxmarl_ltl as jl


def main(
    task: str = "pursuit/capture_2",
    checkpoints: int = 100,
    episodes: int = 10_000,
    out: Path = Path("exports/batch_evaluation"),
) -> None:
    """Times are CPU-seconds, and include reading each checkpoint."""
    spacing = jl.make_learner(task).budget.steps_per_update
    saving = {"checkpoint_steps": spacing, "keep": checkpoints, "resume": True}
    run = jl.train(task, steps=checkpoints * spacing, out=out, episodes=1, **saving)

    compiled = []

    def listen(event: str, seconds: float, **details) -> None:
        if event.endswith("backend_compile_duration"):
            compiled.append(details["fun_name"])

    jax.clear_caches()
    jax.monitoring.register_event_duration_secs_listener(listen)
    count = len(jl.evaluate_runs([run], all_checkpoints=True, episodes=1))
    jax.monitoring.unregister_event_duration_listener(listen)
    print(
        f"{count} checkpoints compiled the evaluation {compiled.count('jit(play_some)')} time(s)."
    )

    def seconds_per_episode(evaluate) -> float:
        start = time.process_time()
        played = sum(result.episodes for result in evaluate(jl.load_run(out)))
        return (time.process_time() - start) / played

    def all_together(run):
        return [
            row.result for row in jl.evaluate_runs([run], all_checkpoints=True, episodes=episodes)
        ]

    def alone(steps):
        return lambda run: jl.evaluate_policies(
            run.game, [run.profile(checkpoint=steps)], episodes=episodes
        )

    # Episodes shorten with training, so "one" is a mean over checkpoints from all along it.
    one = statistics.fmean(seconds_per_episode(alone(s)) for s in run.checkpoint_steps[::5])
    many = seconds_per_episode(all_together)
    print(f"Microseconds an episode: {1e6 * one:.1f} for one, {1e6 * many:.1f} for all.")
    print(f"Ratio: {many / one:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
