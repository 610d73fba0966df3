"""Speed against the number of environments."""

from collections.abc import Sequence

from matplotlib.figure import Figure

from jaxmarl_ltl.bench.speeds import YARDSTICK, Measurement

_COLUMNS = 4


def scaling_figure(measurements: Sequence[Measurement], basis: str, title: str) -> Figure:
    """A panel for each task, and a line for each stage."""
    timed = [m for m in measurements if m.speed and m.stage != YARDSTICK]
    names, stages = (list(dict.fromkeys(getattr(m, k) for m in timed)) for k in ("name", "stage"))
    columns, rows = min(len(names), _COLUMNS) or 1, -(-len(names) // _COLUMNS) or 1
    figure = Figure(figsize=(3.4 * columns + 1.4, 3 * rows + 0.4), layout="constrained")
    panels = figure.subplots(rows, columns, sharey=True, squeeze=False).ravel()
    lines = {}
    for panel, name in zip(panels, names, strict=False):
        for number, stage in enumerate(stages):
            if own := [m.speed for m in timed if m.speed and (m.name, m.stage) == (name, stage)]:
                points = sorted((speed.envs, getattr(speed, basis)) for speed in own)
                [lines[stage]] = panel.loglog(*zip(*points, strict=True), "o-", color=f"C{number}")
        panel.set_title(name, fontsize=10, parse_math=False)
        panel.set_xlabel("environments")
        panel.grid(alpha=0.3)
    for panel in panels[len(names) :]:
        panel.set_visible(False)
    figure.supylabel(basis.replace("_", " ").replace("cpu ", "CPU-"), fontsize=10)
    figure.suptitle(title, fontsize=10)
    figure.legend(lines.values(), lines.keys(), loc="outside right center", frameon=False)
    return figure
