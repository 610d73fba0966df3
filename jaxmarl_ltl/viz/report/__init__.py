"""A page to read, with its figures and tables as files for a paper."""

import os
from collections.abc import Sequence
from pathlib import Path


def write_report(
    folders: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    out: str | os.PathLike[str] | None = None,
    *,
    play: bool = True,
) -> Path:
    """Report on every run and study in or below the folders, and return the page's path.

    `out` is a folder, by default `report` in the first. Without `play`, only stored results are
    shown: no replay, and no cross-play but a study's.
    """
    from jaxmarl_ltl.viz.report.writer import write  # Matplotlib is slow to import

    listed = [folders] if isinstance(folders, str | os.PathLike) else folders
    return write(listed, out, play, lambda _: None)[0]
