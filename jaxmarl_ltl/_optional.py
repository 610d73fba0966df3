"""Packages that are not always installed."""

import importlib
import io
import sys
from types import ModuleType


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
