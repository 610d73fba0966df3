"""`jaxmarl-ltl report`."""

import sys
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

import tyro

from jaxmarl_ltl.cli import display
from jaxmarl_ltl.cli.options import Output


@dataclass(frozen=True)
class Report(Output):
    """Write one HTML page on some runs, with its figures as PDF and tables as CSV and LaTeX.

    Runs that differ in their seeds alone are merged, whichever folders they are in.
    """

    folders: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="DIR")] = ()
    """Studies, runs, or folders with any of them below."""

    _: KW_ONLY

    out: Annotated[str | None, tyro.conf.arg(metavar="DIR")] = None
    """The report's folder, in place of `report` in the first. It replaces an earlier report."""

    stored_only: bool = False
    """Play nothing: show no replay, and no cross-play but a study's."""

    def __call__(self) -> None:
        from jaxmarl_ltl.viz.report.writer import write  # Matplotlib is slow to import

        def tell(text: str) -> None:
            print(text, file=sys.stderr)

        page, results = write(self.folders, self.out, not self.stored_only, tell)
        for gap in results.gaps:
            if gap.status == "unreadable":
                tell(f"warning: {gap.reason}")
        if self.json:
            seeds = {
                task.title: {v.label: [own.seed for own in v.seeds] for v in task.variants}
                for task in results.tasks
            }
            gaps = [gap._asdict() | {"path": str(gap.path)} for gap in results.gaps]
            display.print_json({"path": str(page), "tasks": seeds, "gaps": gaps})
        else:
            count = len(results.gaps)
            print(f"{page}" + f" (cells without a full result: {count})" * bool(count))
