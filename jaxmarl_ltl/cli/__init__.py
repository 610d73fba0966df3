"""The `jaxmarl-ltl` command."""

from collections.abc import Sequence

from jaxmarl_ltl.cli import process


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Without `arguments`, it owns the process."""
    with process.starting(owned=arguments is None):
        from jaxmarl_ltl.cli import dispatch
    return dispatch.main(arguments)
