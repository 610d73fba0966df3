"""Packages that are not always installed."""

import importlib
import io
import sys
from types import ModuleType

from jaxmarl_ltl.errors import UserError


def import_jaxmarl() -> ModuleType | None:
    """JaxMARL prints when imported, after pointing both streams at Python's original ones."""
    streams = {name: getattr(sys, name) for name in ("stdout", "stderr", "__stdout__")}
    vars(sys).update(stdout=io.StringIO(), __stdout__=io.StringIO())
    try:
        return importlib.import_module("jaxmarl")
    except ImportError:
        return None
    finally:
        vars(sys).update(streams)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise UserError(
            f"{purpose} needs {module}, which is the '{extra}' extra. In a clone of jaxmarl_ltl, "
            f'run: pip install ".[{extra}]"'
        ) from None
