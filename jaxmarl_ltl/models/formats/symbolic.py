"""PRISM and JANI files and their properties, which Storm parses and builds."""

import codecs
import contextlib
import re
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jaxmarl_ltl._core.optional import import_extra
from jaxmarl_ltl.errors import UserError, located, suggest
from jaxmarl_ltl.models.formats.storm import StormpyFormatter
from jaxmarl_ltl.models.model import ExplicitModel
from jaxmarl_ltl.models.sparse import ModelError

_PRINTED = re.compile(
    r"\): Obtain (.*?) of the '(.*)'-states with values described by '(.*)'", re.S
)
_FILTERS = {
    **{"the values": "values", "the minumum": "min", "the minimum": "min", "the maximum": "max"},
    **{"the average": "avg", "the sum": "sum", "the number of": "count"},
    **{"whether there exists a state in": "exists", "whether for all states in": "forall"},
}
# PRISM lets a line's end stand for the semicolon between two properties, and Storm does not.
_NEXT_PROPERTY = r'"[^"]*"\s*:|filter|const |[PRST](?:min|max|[={<>])'
_UNENDED = re.compile(rf"([\])])(?=[ \t]*(?://.*)?\n(?:\s*//.*\n)*\s*(?:{_NEXT_PROPERTY}))")
_OUT_OF_BOUNDS = "out_of_bounds"


@dataclass(frozen=True, eq=False)
class Question:
    """A model, with a property as Storm prints it: a `filter` of a `formula` over some `states`."""

    model: ExplicitModel
    filter: str
    states: str
    formula: str
    expressions: Collection[str] = ()  # the labels that stand for conditions on variables
    state_rewards: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def text(self) -> str:
        if (self.filter, self.states) == ("values", '"init"'):
            return self.formula
        return f"filter({self.filter}, {self.formula}, {self.states})"


def build(path: Path, constants: str) -> ExplicitModel:
    with _storm() as stormpy:
        source = _instantiated(stormpy, _parsed(stormpy, path)[0], constants, [])[0]
        options = stormpy.BuilderOptions()
        for part in ("all_labels", "all_reward_models", "choice_labels", "state_valuations"):
            getattr(options, f"set_build_{part}")()
        return _built(stormpy, source, options).explicit


def build_for(path: Path, constants: str, property: str, properties: Path | None) -> Question:
    """With just the labels and the rewards that the property needs."""
    with _storm() as stormpy:
        source, named = _parsed(stormpy, path)
        chosen = _chosen(stormpy, property, properties, source, named)
        source, [chosen] = _instantiated(stormpy, source, constants, [chosen])
        summary, states, formula = _parts(chosen)
        # With two formulas Storm builds the whole model, and does not stop at the target.
        needed = [x.get_raw_formula() for x in (chosen, stormpy.parse_property(states, source))]
        options = stormpy.BuilderOptions(needed)
        built = _built(stormpy, source, options)
        expressions = (
            built.explicit.labels.keys() - options.get_label_names() - {"init", "deadlock"}
        )
        return Question(
            built.explicit, summary, states, formula, expressions, built.state_rewards()
        )


def ask(model: ExplicitModel, property: str, properties: Path | None) -> Question:
    """Of a model without variables. Storm's parser takes only some names, so others get aliases."""
    aliases: dict[str, str] = {}

    def alias(match: re.Match[str]) -> str:
        if re.fullmatch(r"[A-Za-z_]\w*", match[1], re.ASCII):
            return match[0]
        return aliases.setdefault(match[0], f'"_alias_{len(aliases)}"')

    with _storm() as stormpy:
        parts = _parts(_chosen(stormpy, re.sub('"([^"]*)"', alias, property), properties, None, []))
    names = {short: name for name, short in aliases.items()}
    summary, states, formula = (
        re.sub('"[^"]*"', lambda m: names.get(m[0], m[0]), x) for x in parts
    )
    return Question(model, summary, states, formula)


def _parsed(stormpy: Any, path: Path) -> tuple[Any, list[Any]]:
    with tempfile.TemporaryDirectory() as folder:  # Storm reads no byte-order mark
        (copy := Path(folder, "model")).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        if path.suffix.lower() == ".jani":
            return stormpy.parse_jani_model(copy)
        return stormpy.parse_prism_program(copy, prism_compatibility=True), []


def _chosen(
    stormpy: Any, property: str, file: Path | None, source: Any, named: Sequence[Any]
) -> Any:
    if file is not None:
        with located(file), _storm():
            try:
                text = file.read_text(encoding="utf-8-sig", errors="replace")
            except OSError as error:
                raise UserError(f"cannot read the properties: {error.strerror}.") from None
            named = [*named, *stormpy.parse_properties(_UNENDED.sub(r"\1;", text), source)]
    by_name = {own.get_name(): own for own in named}
    if (name := property.strip().strip('"')) in by_name:
        return by_name[name]
    if re.fullmatch(r"[\w-]*", property.strip()) and (by_name or source is None):
        raise UserError(f"there is no property named '{name}'. {suggest(name, by_name)}")
    parsed = stormpy.parse_properties(property, source)
    if len(parsed) != 1:
        raise UserError(f"ask one property at a time, not {len(parsed)}.")
    return parsed[0]


def _parts(property: Any) -> tuple[str, str, str]:
    match = _PRINTED.search(str(property))
    assert match, property
    return _FILTERS.get(match[1], match[1].removeprefix("the ")), match[2], match[3]


def _instantiated(stormpy: Any, source: Any, constants: str, asked: list[Any]) -> tuple[Any, Any]:
    source, asked = stormpy.instantiate_constants(source, constants, asked)
    missing = [constant.name for constant in source.constants if not constant.defined]
    missing += [constant.name for own in asked for constant in own.get_undefined_constants()]
    if missing:
        listed = ",".join(f"{name}=…" for name in dict.fromkeys(missing))
        raise UserError(f"the model has undefined constants. Set `constants` to {listed}")
    return source, asked


def _built(stormpy: Any, source: Any, options: Any) -> StormpyFormatter:
    options.set_add_out_of_bounds_state()  # or a variable that leaves its range would wrap around
    builder = stormpy.build_model
    try:
        model = builder(source, options=options)
    except RuntimeError as error:
        if "interval" not in str(error):
            raise
        model = (builder := stormpy.build_model[stormpy.Interval])(source, options=options)
    if _OUT_OF_BOUNDS in model.labeling.get_labels() and any(
        True for _ in model.labeling.get_states(_OUT_OF_BOUNDS)
    ):
        strict = stormpy.BuilderOptions()
        strict.set_exploration_checks()
        builder(source, options=strict)  # which names the update and the variable, if it is one
    return StormpyFormatter(model)


@contextlib.contextmanager
def _storm() -> Iterator[Any]:
    """Storm would also print each error, on standard output."""
    stormpy = import_extra("stormpy", "storm", "reading PRISM and JANI")
    tools = stormpy.developer
    level = tools.get_log_level()
    tools.set_log_level(tools.LogLevel.OFF)
    try:
        yield stormpy
    except (RuntimeError, UnicodeDecodeError, stormpy.exceptions.StormError) as error:
        message = re.sub(r"^\w+Exception: ", "", str(error)).strip()
        message = re.sub(r"Parsing error at (\d+):(\d+):\s*", r"line \1, column \2: ", message)
        raise ModelError(message) from None
    finally:
        tools.set_log_level(level)
