"""Arguments that several commands share."""

import tomllib
from dataclasses import dataclass
from typing import Annotated, Any

import tyro

from jaxmarl_ltl.errors import UserError
from jaxmarl_ltl.experiments.task import Task
from jaxmarl_ltl.experiments.task_files import load_task


def parse_value(text: str) -> Any:
    """A TOML value if the text is one, and otherwise the text, so that words need no quotes."""
    try:
        return tomllib.loads(f"value = {text.lower() if text.isalpha() else text}")["value"]
    except tomllib.TOMLDecodeError:
        try:
            return float(text)  # `.5` and `05`, which TOML lacks
        except ValueError:
            return text


# Checked where it is used, so that `1e6` counts and mistakes read the same as in a task file.
Number = Annotated[
    Any,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="N",
        instance_from_str=lambda texts: parse_value(texts[0]),
        is_instance=lambda _: True,
        str_from_instance=lambda number: [str(number)],
    ),
]


@dataclass(frozen=True, kw_only=True)
class Output:
    json: bool = False
    """Print one JSON object instead of text."""


@dataclass(frozen=True, kw_only=True)
class TaskOptions(Output):
    preset: Annotated[str | None, tyro.conf.arg(metavar="NAME")] = None
    """One of the task's presets, such as 'published'."""

    formula: Annotated[tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="F")] = ()
    """Replace the objective: once per agent, or once for all, with {agent} for the name."""

    set: Annotated[
        tyro.conf.UseAppendAction[tuple[str, ...]], tyro.conf.arg(metavar="KEY=VALUE")
    ] = ()
    """Override any setting of the task file."""

    def load(self, task: str, **flags: Any) -> Task:
        """The task with these options, and with any flags that are not None."""
        overrides = {}
        for assignment in self.set:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not equals:
                raise UserError(f"--set takes KEY=VALUE, not '{assignment}'.")
            overrides[key] = parse_value(text)
        flags["formula"] = self.formula or None
        return load_task(
            task, self.preset, overrides | {k: v for k, v in flags.items() if v is not None}
        )
