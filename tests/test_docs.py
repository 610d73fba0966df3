"""The manual: its examples run and print what they show, and its reference is up to date.

CONTRIBUTING.md says how examples are written.
"""

import functools
import math
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmarl_ltl as jl
from jaxmarl_ltl._core.optional import import_jaxmarl
from jaxmarl_ltl.cli import dispatch
from jaxmarl_ltl.envs.registry import ENVIRONMENTS, JAXMARL_ENVIRONMENTS

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES = sorted({*ROOT.glob("*.md"), *MANUAL})
BLOCK = re.compile(r"(<!-- not run: .+? -->\n)?^```(\w+)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DECIMAL = re.compile(r"-?\d+\.\d+")

# A command of an `sh` block that names no budget gets a small one, which is the same
# on every page, so that pages share their compiled programs.
BRIEFLY = {
    "run": "--steps 20000 --episodes 100",
    "evaluate": "--episodes 100",
    "sweep": "--steps 20000 --episodes 100",
    "study": "--tasks stag_hunt --algorithms ippo --seeds 2 --set steps=20000",
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    blocks = BLOCK.findall(page.read_text("utf-8"))
    return [(language, code) for not_run, language, code in blocks if not not_run]


def commands(code):
    lines = [shlex.split(line, comments=True) for line in code.replace("\\\n", "").splitlines()]
    return [line for line in lines if line]


def made_by(target):
    """The last command of a target of the Makefile."""
    recipe = subprocess.check_output(["make", "-sn", "-o", "install", target], cwd=ROOT, text=True)
    program, *arguments = commands(recipe)[-1]
    return [Path(program).name, *arguments]


def is_about(shown, printed):
    """Whether two lines differ only in spacing, and a little in their decimal numbers."""
    shown_words, words = (DECIMAL.sub("#", line).split() for line in (shown, printed))
    pairs = zip(DECIMAL.findall(shown), DECIMAL.findall(printed), strict=True)
    return shown_words == words and all(
        math.isclose(float(a), float(b), rel_tol=0.03, abs_tol=0.03) for a, b in pairs
    )


def run_python(code, names):
    printed = []
    names["print"] = lambda *values: printed.append(" ".join(map(str, values)))
    exec(code, names)
    shown = [x.partition("  # ")[2] for x in code.splitlines() if x.startswith("print(")]
    assert len(printed) == len(shown), printed
    for said, line in zip(shown, printed, strict=True):
        roughly = said.removeprefix("about ")
        assert said in ("", line) or (roughly != said and is_about(roughly, line)), line


def run_commands(code, cli):
    for program, *arguments in commands(code):
        if program != "make":  # whose targets have a test of their own
            assert program == dispatch.PROGRAM
            budget = "" if "--steps" in arguments else BRIEFLY.get(arguments[0], "")
            assert cli(*arguments, *budget.split()).out


def run_session(code, cli):
    """Each command runs as it stands, and must print the lines below it in that order."""
    for command in re.split(r"^\$ ", code.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        line, *shown = command.splitlines()
        program, *arguments = shlex.split(line)
        assert program == dispatch.PROGRAM
        output = cli(*arguments).out
        rest = iter(output.splitlines())
        for wanted in (x for x in shown if x != "..."):
            assert any(is_about(wanted, x) for x in rest), f"{wanted}\nis not in\n{output}"


@pytest.mark.long
@pytest.mark.parametrize("page", [page for page in MANUAL if examples(page)], ids=name_of)
def test_examples_run_and_print_what_they_say(page, cli, tmp_path, monkeypatch):
    uses_jaxmarl = re.compile(r"import jaxmarl\n|smax|overcooked|mpe\b")
    if any(uses_jaxmarl.search(code) for _, code in examples(page)) and import_jaxmarl() is None:
        pytest.skip("needs JaxMARL")
    monkeypatch.syspath_prepend(tmp_path)
    module = type(sys)(page.stem.replace("-", "_"))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, code in examples(page):
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code, "utf-8")
        elif language == "python":
            run_python(code, vars(module))
        elif language == "sh":
            run_commands(code, cli)
        elif language == "console":
            run_session(code, cli)


@pytest.mark.parametrize(
    ("printed", "expected"),
    [("a  0.51 yes", True), ("a 0.6 yes", False), ("a 0.5 no", False), ("a 0.5 0.5 yes", False)],
)
def test_shown_output_may_differ_only_a_little_and_only_in_decimals(printed, expected):
    assert is_about("a 0.5 yes", printed) == expected


def test_the_two_commands_of_the_readme_train_a_task_and_run_the_tests():
    program, name, *arguments = made_by("demo")
    assert program == dispatch.PROGRAM
    assert dispatch._parse(name, arguments).resolved({}).specs
    assert made_by("test")[0] == "pytest"


def anchors(page):
    text = page.read_text("utf-8")
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return slugs + re.findall(r"^::: (.*)", text, re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere_and_commands_have_their_options(page):
    text = page.read_text("utf-8").replace("\\\n", "")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        assert not anchor or anchor in anchors(target)
    for name, rest in re.findall(r"jaxmarl-ltl ([a-z]+)([^`#\n]*)", text):
        dispatch._check_options(dispatch.command_named(name), rest.split())


def exists(name):
    *path, last = name.split(".")
    owner = functools.reduce(getattr, path, jl)
    if owner is jl.Environment:  # only an instance has the optional members
        owner = jl.make_env("stag_hunt")
    return hasattr(owner, last) or last in getattr(owner, "__dataclass_fields__", ())


def test_every_name_that_the_manual_shows_or_has_shown_exists():
    texts = (path.read_text("utf-8") for path in (ROOT / "tests/released_names.txt", *MANUAL))
    names = {name for text in texts for name in re.findall(r"\bjl\.([\w.]*\w)", text)}
    assert not sorted(name for name in names if not exists(name))


@pytest.fixture(scope="module")
def writer():
    return runpy.run_path(ROOT / "scripts/write_reference.py")


def test_the_reference_is_up_to_date_and_describes_every_name_and_setting(writer):
    pages = writer["whole_pages"]()
    stale = [name_of(page) for page, text in pages.items() if page.read_text("utf-8") != text]
    assert not stale, "run scripts/write_reference.py"


@pytest.mark.parametrize(
    "name",
    [*ENVIRONMENTS, *(pytest.param(x, marks=pytest.mark.long) for x in JAXMARL_ENVIRONMENTS)],
)
def test_the_page_of_each_environment_has_its_atoms_and_tasks(writer, name):
    if name in JAXMARL_ENVIRONMENTS and import_jaxmarl() is None:
        pytest.skip("needs JaxMARL")
    page = ROOT / f"docs/reference/environments/{name}.md"
    text = page.read_text("utf-8")
    assert "<!-- generated: atoms -->" in text
    assert writer["with_tables"](page) == text, "run scripts/write_reference.py"
