"""Writes the manual's reference pages from the code. Run it after changing what they show.

python scripts/write_reference.py
"""

import dataclasses
import functools
import inspect
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import griffe
import tyro

import jaxmarl_ltl as jl
from jaxmarl_ltl import logic
from jaxmarl_ltl._core.storage import read_toml
from jaxmarl_ltl.cli.dispatch import COMMANDS, PROGRAM, command_named
from jaxmarl_ltl.envs import optional
from jaxmarl_ltl.envs.meanings import explain_atoms
from jaxmarl_ltl.envs.registry import ALL_ENVIRONMENTS
from jaxmarl_ltl.learners import algorithms
from jaxmarl_ltl.learners.settings import TRAINING_AIDS
from jaxmarl_ltl.studies.runner import shipped_studies
from jaxmarl_ltl.tasks import defaults
from jaxmarl_ltl.tasks.files import aliases, load_task, read_task_file, shipped_tasks
from jaxmarl_ltl.tasks.task import SECTIONS

FOLDER = Path(__file__).parents[1] / "docs" / "reference"
GENERATED = "<!-- This page is written by scripts/write_reference.py. -->"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def code(texts: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{text}`" for text in texts)


def assignments(values: dict[str, Any]) -> str:
    return code(f"{name}={as_typed(value)}" for name, value in values.items())


def as_typed(value: object) -> str:
    """A value as it is written after `--set`."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


@functools.cache
def _source(module: str) -> griffe.Module:
    path = Path(inspect.getfile(sys.modules[module]))
    return griffe.visit(module, path, path.read_text("utf-8"))


def field_docstring(kind: type, name: str) -> str:
    """The text that follows a field, in the class, in one of its bases or in one of its parts."""
    for owner in (*kind.__mro__, *getattr(kind, "part_types", ())):
        if owner.__module__.startswith(jl.__name__):
            field = _source(owner.__module__)[owner.__name__].members.get(name)
            if field and field.docstring:
                return " ".join(field.docstring.value.split())
    raise ValueError(f"{kind.__name__}.{name} needs a docstring on the line after it.")


# The API. A name goes on the first page that lists it, or that lists a package in which it lives.

TOPICS = {
    "equilibria": ("Equilibria", "solve nash_conv NashReport cross_play_runs equilibria"),
    "evaluation": ("Evaluation", "evaluate evaluate_runs Row evaluation"),
    "formulas": ("Formulas and automata", "load_reward_machine logic"),
    "shields": ("Shields", "load_shield Abstraction envs.local_models shields"),
    "games": ("Games and policies", "make games"),
    "gridworlds": ("Gridworlds", "envs.grid"),
    "adapters": ("Other libraries", "FromJaxMARL adapters reference"),
    "environments": ("Environments", "envs _core.spaces"),
    "learners": ("Learners", "make_learner learners"),
    "studies": ("Studies and reports", "studies viz"),
    "models": ("Explicit models", "models"),
    "errors": ("Errors and warnings", "errors"),
    "controllers": ("Controllers", "controllers"),
    "training": ("Training and runs", ""),
}


def public_names() -> Iterator[tuple[str, object]]:
    """Functions come before classes, since they are where a reader starts."""
    for module in (jl, optional, jl.grid, jl.models, jl.reference):
        things = {name: getattr(module, name) for name in sorted(module.__all__, key=str.swapcase)}
        named = ((f"{module.__name__}.{name}", x) for name, x in things.items())
        yield from ((name, x) for name, x in named if not inspect.ismodule(x))
    for thing in (logic.is_bad_prefix, logic.specialise, logic.PrefixCheck):
        yield f"{logic.__name__}.{thing.__name__}", thing


def topic_of(thing: Any) -> str:
    for topic, (_, words) in TOPICS.items():
        packages = tuple(f"{jl.__name__}.{word}" for word in words.split())
        if thing.__name__ in words.split() or thing.__module__.startswith(packages):
            return topic
    return "training"


def api_pages() -> Iterator[tuple[str, list[str]]]:
    index = [
        "# Python API",
        "These are the public names, after `import jaxmarl_ltl as jl`. Anything else may change "
        "between releases. The built site and Python's `help` have their full descriptions.",
    ]
    for topic in sorted(TOPICS, key=lambda topic: (topic != "training", TOPICS[topic])):
        own = {name: x for name, x in public_names() if topic_of(x) == topic}
        title, lines = TOPICS[topic][0], []
        for name, thing in own.items():
            if not (docstring := _source(thing.__module__)[thing.__name__].docstring):
                raise ValueError(f"{name} needs a docstring.")
            summary = " ".join(docstring.value.split("\n\n")[0].split())
            lines += [f"- [`{name.replace(jl.__name__, 'jl')}`]({topic}.md#{name}): {summary}"]
        index += [f"## {title}", "\n".join(lines)]
        yield f"api/{topic}.md", [f"# {title}", *(f"::: {name}" for name in own)]
    yield "api/index.md", index


# Settings


def default_of(section: str, kind: type, name: str) -> str:
    """In a task with objectives, and also in one without them if that differs."""
    usual = getattr(kind, name, None)
    tables = defaults.FORMULA_DEFAULTS, defaults.SAFETY_DEFAULTS
    values = (x.get(section, {}).get(name, usual) for x in tables)
    first, second = ("none" if x in (None, ()) else f"`{as_typed(x)}`" for x in values)
    return first if first == second else f"{first} ({second} without objectives)"


def setting(name: str, kinds: dict[str, type]) -> str:
    kind = next(iter(kinds.values()))
    found = {section: default_of(section, kind, name) for section, kind in kinds.items()}
    alike = set(found.values())
    default = " and ".join(
        alike if len(alike) == 1 else (f"{x} in `[{k}]`" for k, x in found.items())
    )
    hint = get_type_hints(kind)[name]
    choices = [as_typed(x) for x in get_args(hint) if x is not None and get_origin(hint) is Literal]
    return (
        f"- **`{name}`**: {field_docstring(kind, name)}"
        + f" The choices are {code(choices)}." * bool(choices)
        + f" The default is {default}." * (default != "none")
    )


def settings_page() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Give a setting in a [task file](../how-to/write-a-task-file.md) under its section, on the "
        "command line as `--set key=value`, or in Python as a keyword. A shipped task or an "
        "[algorithm](algorithms.md) may have its own defaults in place of these."
    )
    learners = {section: algorithms.SECTIONS[section] for section in ("ppo", "q")}
    shared = [x for x in learners["ppo"].names() if x in learners["q"].names()]
    for section, kind in SECTIONS.items():
        yield f"## `[{section}]`"
        yield "\n".join(setting(name, {section: kind}) for name in kind.names())
        if section == "training":
            yield "These reach every algorithm from here, or one family from `[ppo]` or `[q]`."
            yield "\n".join(setting(name, learners) for name in shared if name in TRAINING_AIDS)
    yield "## `[seats]`"
    yield (
        "Each key is a pattern of agents' names, and its value is an algorithm or a frozen policy. "
        "A [guide](../how-to/mix-algorithms-and-fixed-partners.md) lists the values. To override "
        "one, write `seats.PATTERN` or `seats.PATTERN.SETTING`."
    )
    yield "## Both `[ppo]` and `[q]`"
    yield "\n".join(setting(name, learners) for name in shared if name not in TRAINING_AIDS)
    for section, kind in algorithms.SECTIONS.items():
        yield f"## `[{section}]`"
        yield "\n".join(setting(x, {section: kind}) for x in kind.names() if x not in shared)
    yield "## Settings that a sweep trains side by side"
    traced = dict.fromkeys(name for kind in learners.values() for name in kind.traced)
    yield f"Runs that differ only in these share one compiled program: {code(traced)}."
    yield "## Defaults under guidance"
    yield (
        "If a formula of your own needs [guidance](../explanation/learning.md#guidance), the "
        f"budget is at least {defaults.GUIDED_STEPS:,} steps, and the learner gets these settings. "
        "They never replace a value that you, the algorithm or a shipped task has chosen."
    )
    yield "\n".join(f"- `[{k}]`: {assignments(x)}" for k, x in defaults.GUIDED_DEFAULTS.items())


# Commands, algorithms and tasks


def option(command: type, field: dataclasses.Field) -> str:
    marks = get_args(field.type)
    value = next((x.metavar for x in reversed(marks) if getattr(x, "metavar", None)), "VALUE")
    usage = f"--{field.name.strip('_').replace('_', '-')}" + f" {value}" * (field.type is not bool)
    usage = value if tyro.conf.Positional in marks else usage
    has_default = type(field.default) in (int, float, str) and field.default != ""
    text = re.sub(r"(?<![`\w])--[a-z-]+", r"`\g<0>`", field_docstring(command, field.name))
    return f"- **`{usage}`**: {text}" + f" The default is `{field.default}`." * has_default


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield (
        f"Run a command as `{PROGRAM} COMMAND`. Each one takes `--help`. A mistake in the input "
        "prints a message and exits with status 2."
    )
    for name in COMMANDS:
        command = command_named(name)
        yield f"## {name}"
        yield re.sub(r"(?<![`\w])--[a-z-]+", r"`\g<0>`", inspect.getdoc(command))
        order = [x for owner in command.__mro__ for x in inspect.get_annotations(owner)]
        fields = sorted(
            dataclasses.fields(command),
            key=lambda x: (tyro.conf.Positional not in get_args(x.type), order.index(x.name)),
        )
        yield "\n".join(option(command, field) for field in fields)


def algorithms_page() -> Iterator[str]:
    yield "# Algorithms"
    yield (
        "[Learning from a formula](../explanation/learning.md#choosing-an-algorithm) says how to "
        "choose one. A trained PPO policy samples its actions, and a trained Q-learner is greedy."
    )
    lines = []
    for name, row in algorithms.ALGORITHMS.items():
        own = {key: x for section in row.defaults.values() for key, x in section.items()}
        sections = code((f"[{section}]" for section in row.sections), " and ")
        changes = f" Its own defaults are {assignments(own)}." * bool(own)
        lines += [f"- **`{name}`**: {row.summary}. Its settings are in {sections}.{changes}"]
    yield "\n".join(lines)


def tasks_page() -> Iterator[str]:
    yield "# Tasks"
    yield (
        "A task is an environment with formulas and settings for training. An environment's name "
        "stands for its default task. Most tasks have the preset `published`, which restores the "
        "settings of the [original experiments](../explanation/origins.md). Many have the "
        "preset `large_batch`, which [suits a GPU](../how-to/run-on-a-cluster.md#use-a-gpu)."
    )
    for env in ALL_ENVIRONMENTS:
        own = {k: path for k, path in shipped_tasks().items() if k.startswith(f"{env}/")}
        yield f"## {env}"
        yield (
            f"The default task is `{aliases()[env]}`. "
            f"The environment's [page](environments/{env}.md) has the rules and formulas."
        )
        yield "\n".join(f"- `{k}`: {read_task_file(path).description}." for k, path in own.items())
    yield "## Studies"
    yield "Run one with `jaxmarl-ltl study NAME`. All but `quick` are work for a cluster."
    studies = shipped_studies().items()
    yield "\n".join(f"- `{name}`: {read_toml(path)['description']}." for name, path in studies)


# The tables within the environments' pages, whose rules are written by hand


def atoms(name: str) -> str:
    rows = ([f"`{m.pattern}`", m.text] for m in explain_atoms(jl.make_env(name)))
    return table(["Atom", "True when"], rows)


def alphabets(name: str) -> str:
    env = jl.make_env(name)
    pairs = zip(env.agents, env.local_alphabets, strict=True)
    return table(["Agent", "Local alphabet"], ([f"`{agent}`", code(own)] for agent, own in pairs))


def tasks(name: str) -> str:
    lines = []
    for task_id in (x for x in shipped_tasks() if x.startswith(f"{name}/")):
        task = load_task(task_id)
        formulas = [f for f in task.objective.formula if f != "..."] or task.objective.safety
        names = [alias for alias, meant in aliases().items() if meant == task_id]
        also = f", and is also called {code(names)}" * bool(names)
        lines += [f"- `{task_id}` lasts {task.parameters.horizon:,} steps{also}."]
        lines += [f"    - `{' '.join(formula.split())}`" for formula in formulas]
    return "\n".join(lines)


def with_tables(page: Path) -> str:
    def block(match: re.Match) -> str:
        write = {f.__name__: f for f in (atoms, alphabets, tasks)}[match[2]]
        return f"{match[1]}\n\n{write(page.stem)}\n\n{match[3]}"

    pattern = r"(<!-- generated: (\w+) -->).*?(<!-- end -->)"
    return re.sub(pattern, block, page.read_text("utf-8"), flags=re.DOTALL)


def whole_pages() -> dict[Path, str]:
    """The text of each page that is generated from start to end."""
    writers = settings_page, commands_page, algorithms_page, tasks_page
    pages = dict(api_pages()) | {f.__name__.replace("_page", ".md"): f() for f in writers}
    return {FOLDER / name: "\n\n".join([*parts, GENERATED]) + "\n" for name, parts in pages.items()}


if __name__ == "__main__":
    environments = {page: with_tables(page) for page in FOLDER.glob("environments/*.md")}
    for path, text in (whole_pages() | environments).items():
        path.write_text(text, encoding="utf-8")
