"""The plots of a report."""

import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxmarl_ltl.equilibria.crossplay import CrossPlay
from jaxmarl_ltl.evaluation.diagnosis import Diagnosis
from jaxmarl_ltl.studies.results import SeedResult, TaskResults, Variant

STYLE: Any = {
    "text.parse_math": False,  # a name may have dollar signs
    "text.usetex": False,
    "pdf.fonttype": 42,  # which publishers ask for
    "svg.hashsalt": "report",
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.3,
    "legend.frameon": False,
}
_WIDTH, _COLUMNS, _GREY = 10.0, 4, "#666666"
_MOST_ANNOTATED = 8


def learning_curves(task: TaskResults) -> Figure:
    """A line for the mean over seeds, in a band from the least to the most."""
    game = task.game
    panels = [(spec.agent_id, "satisfaction", spec.agent_id) for spec in game.specs]
    panels += [("team return", "return", None)] * (not game.specs)
    panels += [("violations so far", "violations", game.agents[0])] * bool(game.safety)
    figure, grid = _panels(len(panels), 2.7, 0.2 * len(task.variants) / _COLUMNS)
    for axes, (title, column, agent) in zip(grid, panels, strict=True):
        for number, variant in enumerate(task.variants):
            steps, values = _on_common_steps([_curve(own, column, agent) for own in variant.seeds])
            look = _look(number)
            axes.plot(steps, values.mean(axis=0), marker="o" * (len(steps) < 3), **look)
            axes.lines[-1].set_label(_short(variant))
            band = values.min(axis=0), values.max(axis=0)
            axes.fill_between(steps, *band, color=look["color"], alpha=0.15, linewidth=0)
        if column == "satisfaction":
            axes.set(ylim=(-0.03, 1.03), ylabel="satisfaction")
        axes.set(title=title, xlabel="environment steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid()
    _legend(figure, grid[:1])
    return figure


def satisfaction(task: TaskResults) -> Figure:
    """Each agent's satisfaction, with NashConv beside it if any was measured."""
    variants, specs = task.variants, task.game.specs
    searched = any(own.exploitability for variant in variants for own in variant.seeds)
    figure, grid = _panels(len(specs) + searched, 0.9 + 0.3 * len(variants), 0, sharey=True)
    for i, (axes, spec) in enumerate(zip(grid, specs, strict=False)):
        for row, variant in enumerate(variants):
            _bar(axes, row, [own.result.satisfaction[i] for own in variant.seeds])
            threshold = variant.run.game.specs[i].threshold
            random = np.mean([own.random_play.satisfaction[i] for own in variant.seeds])
            span = row - 0.5, row + 0.5
            axes.vlines(threshold, *span, color="black", label="threshold", linewidth=1.2)
            axes.vlines(random, *span, color=_GREY, label="random play", linestyle="dotted")
        axes.set(title=spec.agent_id, xlabel="satisfaction", xlim=(-0.03, 1.03))
    if searched:
        _draw_nashconv(grid[-1], variants)
    grid[0].set_yticks(range(len(variants)), list(map(_short, variants)))
    grid[0].set_ylim(len(variants) - 0.5, -0.5)
    _legend(figure, grid)
    return figure


def return_against_violations(task: TaskResults) -> Figure:
    """A point for each seed. In a temporal game, the mean satisfaction stands for the return."""
    figure, grid = _panels(2, 3.0, 0.2 * len(task.variants) / _COLUMNS, sharey=True)
    for number, variant in enumerate(task.variants):
        results = [own.result for own in variant.seeds]
        scores = [result.score for result in results]
        look = {"color": _look(number)["color"], "marker": "os^DvP"[number % 6], "alpha": 0.8}
        violations = [own.training_violations or 0 for own in variant.seeds]
        grid[0].scatter(violations, scores, label=_short(variant), **look)
        grid[1].scatter([r.violations / r.episodes for r in results], scores, **look)
    grid[0].set(xlabel="unsafe episodes in training", xlim=_from_zero(grid[0]))
    grid[0].set_ylabel(f"mean {results[0].score_name}")
    grid[1].set(xlabel="unsafe share of evaluation episodes", xlim=(-0.03, 1.03))
    for axes in grid:
        axes.grid()
    _legend(figure, grid)
    return figure


def states_reached(diagnosis: Diagnosis) -> Figure:
    """For an automaton that is too large to draw."""
    figure, [axes] = _panels(1, 2.2, 0.2)
    failed = np.array(diagnosis.unfinished)
    for loss in diagnosis.losses:
        failed[loss.state] += loss.episodes
    edges = np.arange(len(failed) + 1) - 0.5
    axes.stairs(diagnosis.reached, edges, fill=True, color=_GREY, alpha=0.5, label="reached")
    axes.stairs(
        failed / diagnosis.episodes, edges, fill=True, color="tab:red", label="failed there"
    )
    axes.set(xlabel="state of the automaton", ylabel="share of episodes", ylim=(0, 1.03))
    _legend(figure, [axes])
    return figure


def cross_play(table: CrossPlay, agents: Sequence[str]) -> Figure:
    """An agent's own choice against the next agent's, averaged over any further seats."""
    count = len(table.names[0])
    figure, grid = _panels(len(agents), 2.4 + 0.2 * count, 0, columns=2)
    for seat, axes in enumerate(grid):
        pair = (0, 1) if len(agents) == 2 else (seat, (seat + 1) % len(agents))
        shares = np.moveaxis(table.satisfaction[seat], pair[: len(agents)], (0, 1)[: len(agents)])
        shares = shares.reshape(count, count if len(agents) > 1 else 1, -1).mean(axis=2)
        image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        names = [textwrap.shorten(name, 40, placeholder=" …") for name in table.names[0]]
        axes.set_yticks(range(count), names)
        axes.set_xticks(range(shares.shape[1]), names[: shares.shape[1]], rotation=30, ha="right")
        axes.set(title=f"satisfaction of {agents[seat]}")
        axes.set(ylabel=agents[pair[0]], xlabel=agents[pair[1]])
        for (row, column), share in np.ndenumerate(shares if count <= _MOST_ANNOTATED else []):
            ink = "white" if share > 0.6 else "black"
            axes.text(column, row, f"{share:.2f}", ha="center", va="center", color=ink)
    figure.colorbar(image, ax=grid, fraction=0.03)
    return figure


def _panels(
    count: int, height: float, legend: float, columns: int = _COLUMNS, **sharing: Any
) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure(figsize=(_WIDTH, rows * height + legend + 0.3), layout="constrained")
    grid = list(figure.subplots(rows, -(-count // rows), squeeze=False, **sharing).ravel())
    for spare in grid[count:]:
        spare.set_visible(False)
    return figure, grid[:count]


def _legend(figure: Figure, grid: Sequence[Axes]) -> None:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in grid)
    handles = {label: handle for own in pairs for handle, label in own}
    columns = max(1, min(len(handles), 120 // (6 + max(map(len, handles)))))
    figure.legend(handles.values(), handles.keys(), loc="outside lower center", ncols=columns)


def _look(number: int) -> dict[str, Any]:
    colour = matplotlib.colormaps["tab10"](number % 10)
    return {"color": colour, "linestyle": ("-", "--", ":")[number // 10 % 3]}


def _short(variant: Variant) -> str:
    return textwrap.fill(variant.label, 45, max_lines=2, placeholder=" …")


def _from_zero(axes: Axes) -> tuple[float, float]:
    most = max(axes.get_xlim()[1], 1)
    return -0.03 * most, most


def _bar(axes: Axes, row: int, values: Sequence[float], **look: Any) -> None:
    axes.barh(row, np.mean(values), 0.65, color=_look(row)["color"], alpha=0.55, **look)
    axes.plot(values, [row] * len(values), ".", color="black", markersize=4, label="a seed")


def _draw_nashconv(axes: Axes, variants: Sequence[Variant]) -> None:
    for row, variant in enumerate(variants):
        found = [own.exploitability for own in variant.seeds if own.exploitability]
        if not found:
            axes.text(0, row, " not measured", va="center", color=_GREY)
            continue
        learned = any(own.method != "exact" for own in found)
        _bar(axes, row, [own.nashconv for own in found], hatch="////" * learned)
        if learned:
            upper = np.mean([own.upper for own in found])
            label = "upper bound of an inexact (hatched) NashConv"
            axes.plot(upper, row, "<", color=_GREY, label=label)
    axes.set(title="NashConv", xlabel="total gain from deviating", xlim=_from_zero(axes))


def _curve(own: SeedResult, column: str, agent: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Of one agent, or summed over all. Points at which no episode ended are left out."""
    agents = own.run.game.agents
    values = own.curves[column].reshape(-1, len(agents)).astype(float)
    values = values.sum(axis=1) if agent is None else values[:, agents.index(agent)]
    values = np.nancumsum(values) if column == "violations" else values
    steps = own.curves["env_steps"][:: len(agents)]
    return steps[~np.isnan(values)], values[~np.isnan(values)]


def _on_common_steps(curves: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, ...]:
    if not (known := [curve for curve in curves if len(curve[0])]):
        return np.zeros(0), np.zeros((1, 0))
    steps = np.unique(np.concatenate([steps for steps, _ in known]))
    return steps, np.array([np.interp(steps, *curve) for curve in known])
