"""Choosing a command, reading its arguments, and reporting mistakes."""

import contextlib
import dataclasses
import importlib.metadata
import io
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Sequence
from typing import Any, get_args

import tyro

from jaxmarl_ltl._core.cache import cache_compilations
from jaxmarl_ltl.cli.display import tell
from jaxmarl_ltl.cli.options import Devices
from jaxmarl_ltl.errors import ObjectiveWarning, UserError, nearest, resolve_name
from jaxmarl_ltl.tasks.parts import import_module

PROGRAM = "jaxmarl-ltl"
COMMANDS = {  # a command's module is imported only if that command is used
    "list": "explain:ListNames",
    "run": "run:Train",
    "sweep": "run:Sweep",
    "study": "run:RunStudy",
    "report": "evaluate:Report",
    "evaluate": "evaluate:Evaluate",
    "estimate": "episodes:EstimateProbability",
    "nashconv": "equilibria:FindDeviations",
    "solve": "solve:Solve",
    "rank": "equilibria:Rank",
    "shield": "shield:SolveShield",
    "check": "check:Check",
    "export": "export:Export",
    "controller": "controller:SaveController",
    "render": "episodes:Render",
    "compare": "episodes:Compare",
    "automaton": "explain:ShowAutomaton",
    "bench": "bench:Bench",
}


def main(arguments: Sequence[str], caches: bool) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # an atom may have any name, in any locale
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ObjectiveWarning)
            warnings.showwarning = lambda message, *_, **__: tell(f"warning: {message}")
            if caches:
                cache_compilations()
            return _dispatch(list(arguments))
    except UserError as error:
        tell(f"error: {error}")
        return 2
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        tell(f"error: {error}")
        return 1


def command_named(name: str) -> Any:
    return pkgutil.resolve_name(f"{__package__}.{COMMANDS[name]}")


def _dispatch(arguments: list[str]) -> int:
    if not arguments or arguments[0] in ("-h", "--help", "help"):
        print(f"usage: {PROGRAM} COMMAND [--help] ...\n")
        for name in COMMANDS:
            print(f"  {name:<11}{command_named(name).__doc__.splitlines()[0]}")
    elif arguments[0] == "--version":
        print(PROGRAM, importlib.metadata.version(PROGRAM))
    else:
        name = resolve_name("command", arguments[0], COMMANDS)
        _check_options(command_named(name), arguments[1:])
        command = _parse(name, arguments[1:])
        with command.placed() if isinstance(command, Devices) else contextlib.nullcontext():
            for module in command.import_:
                import_module(module)
            return command() or 0
    return 0


def _parse(name: str, arguments: list[str]) -> Any:
    """The command with its arguments. Tyro's framed complaints become plain ones."""
    config = (tyro.conf.FlagCreatePairsOff,)
    try:
        with contextlib.redirect_stderr(io.StringIO()) as complaint:
            return tyro.cli(
                command_named(name), prog=f"{PROGRAM} {name}", args=arguments, config=config
            )
    except SystemExit as stop:
        if not stop.code:  # it printed the help
            raise
    lines = (
        re.sub(r"-{3,}|[─│╭╮╰╯]", "", line).strip() for line in complaint.getvalue().splitlines()
    )
    raise UserError("\n  ".join(list(filter(None, lines))[1:]))


def _check_options(command: Any, arguments: list[str]) -> None:
    fields = [
        f for f in dataclasses.fields(command) if tyro.conf.Positional not in get_args(f.type)
    ]
    valid = ["--help", *(f"--{field.name.strip('_').replace('_', '-')}" for field in fields)]
    for argument in arguments:
        if (option := re.match(r"--[\w-]+", argument)) and option[0].replace("_", "-") not in valid:
            names = [name.removeprefix("--") for name in valid]
            near = nearest(option[0].removeprefix("--"), names)
            hint = f"Did you mean '--{near}'?" if near else f"Choose from: {', '.join(valid)}."
            raise UserError(f"Unknown option '{option[0]}'. {hint}")
