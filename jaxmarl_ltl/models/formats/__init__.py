"""Reading and writing model files."""

import os
from pathlib import Path

from jaxmarl_ltl.errors import UserError, located
from jaxmarl_ltl.models.formats import archive, drn, storm
from jaxmarl_ltl.models.model import ExplicitModel

SUFFIXES = (".drn", ".jani", ".nm", ".pm", ".prism", ".npz")


def load_model(path: str | os.PathLike[str], constants: str = "") -> ExplicitModel:
    """Read a DRN, PRISM or JANI file. The last two need stormpy, and take `constants` as "N=3"."""
    file = Path(path).expanduser()
    suffix = file.suffix.lower()
    with located(file):
        if suffix not in SUFFIXES:
            raise UserError(f"a model file's name ends in one of {', '.join(SUFFIXES[:-1])}.")
        try:
            if constants and suffix == ".drn":
                raise UserError("a DRN file has no constants to set.")
            if suffix in (".drn", ".npz"):
                return drn.read(file) if suffix == ".drn" else archive.read(file)
            file.open("rb").close()  # Storm's own complaint about a missing file is obscure
            return storm.build(file, constants)
        except OSError as error:
            raise UserError(f"cannot read the model: {error.strerror}.") from None
