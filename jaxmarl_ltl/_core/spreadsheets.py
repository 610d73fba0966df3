"""CSV in which text stays text when a spreadsheet opens it."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

_CALCULATION = r"'*\s*(?![-+][\d.,]+(e[-+]?\d+)?\Z)[-+=@]"  # and not just a number


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Text that begins like a calculation gets an apostrophe, which `from_csv` takes off."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(_CALCULATION, cell) else cell

    csv.writer(text := io.StringIO()).writerows(map(inert, row) for row in rows)
    return text.getvalue()


def from_csv(text: str) -> list[list[str]]:
    rows = filter(any, csv.reader(io.StringIO(text, newline="")))
    return [[re.sub(f"^'(?={_CALCULATION})", "", cell) for cell in row] for row in rows]
