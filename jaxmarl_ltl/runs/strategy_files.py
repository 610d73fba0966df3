"""A solved run's strategy, as plain arrays."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from jaxmarl_ltl._core import storage
from jaxmarl_ltl.equilibria.strategy import Sight, Strategy
from jaxmarl_ltl.errors import check_format

FORMAT = 1
_TABLES = ("keys", "rows", "mixtures")


def write_strategy(path: Path, strategy: Strategy) -> None:
    arrays = {"format": FORMAT, "fields": np.array(strategy.sight.fields, str)}
    arrays |= {"shielded": strategy.sight.shielded, "mediated": strategy.mediated}
    arrays |= {name: getattr(strategy, name) for name in _TABLES}
    with storage.writing(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]


def read_strategy(path: Path) -> Strategy:
    with storage.reading(path), path.open("rb") as file:
        try:
            arrays = dict(np.load(file, allow_pickle=False))
        except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
            raise ValueError(error) from None
        check_format(arrays["format"].item(), FORMAT)
        sight = Sight(tuple(arrays["fields"].tolist()), bool(arrays["shielded"]))
        keys, rows, mixtures = (arrays[name] for name in _TABLES)
        return Strategy(sight, keys, rows, mixtures, bool(arrays["mediated"]))
