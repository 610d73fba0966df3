"""The `jaxmarl-ltl` command."""

from jaxmarl_ltl.cli.dispatch import main

__all__ = ["main"]
