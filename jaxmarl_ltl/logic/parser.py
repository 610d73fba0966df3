"""Text to formula, by operator precedence."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jaxmarl_ltl.errors import FormulaError, suggest
from jaxmarl_ltl.logic.formula import Formula, Op
from jaxmarl_ltl.logic.limits import MAX_ATOMS, MAX_NESTING, MAX_TEXT_BYTES

_SPELLINGS = {
    Op.TRUE: "true True TRUE ⊤ 1",
    Op.FALSE: "false False FALSE ⊥ 0",
    Op.LAST: "last Last LAST",
    Op.NOT: "! ~ ¬",
    Op.NEXT: "X X[!] ○",
    Op.WEAK_NEXT: "WX",
    Op.EVENTUALLY: "F <> ◇ ◊",
    Op.ALWAYS: "G [] □",
    Op.RELEASE: "R",
    Op.UNTIL: "U",
    Op.WEAK_UNTIL: "W",
    Op.AND: "& && ∧",
    Op.OR: "| || ∨",
    Op.IMPLIES: "-> => →",
    Op.IFF: "<-> <=> ↔",
}
_OPERATORS = {text: op for op, texts in _SPELLINGS.items() for text in texts.split()}
# These have no node of their own, and are written out in others.
_XOR, _STRONG_RELEASE = "xor", "M"
_DERIVED = {"xor": _XOR, "^": _XOR, "⊕": _XOR, "M": _STRONG_RELEASE}
_UNLESS_ATOMS = {"tt": Op.TRUE, "ff": Op.FALSE}
_IN_WORDS = {
    "not": "!",
    "next": "X",
    "eventually": "F",
    "always": "G",
    "release": "R",
    "until": "U",
    "and": "&",
    "or": "|",
    "implies": "->",
}

_CONSTANTS = {Op.TRUE, Op.FALSE, Op.LAST}
_PREFIXES = {Op.NOT, Op.NEXT, Op.WEAK_NEXT, Op.EVENTUALLY, Op.ALWAYS}
# Higher binds tighter. `&` and `|` form flat chains; the others group to the right.
_INFIXES: dict[str, float] = {
    Op.RELEASE: 7,
    **dict.fromkeys([Op.UNTIL, Op.WEAK_UNTIL, _STRONG_RELEASE], 6),
    Op.AND: 5,
    _XOR: 4,
    Op.OR: 3,
    Op.IMPLIES: 2,
    Op.IFF: 1,
}
Precedence = Mapping[str, float]
_OURS: Precedence = {**_INFIXES, **dict.fromkeys(_PREFIXES, 8)}
_OTHER_TOOLS: Mapping[str, Precedence] = {
    "Spot": {**_OURS, Op.RELEASE: 6, Op.IFF: 2},
    "PRISM": {
        **_OURS,
        **dict.fromkeys(_PREFIXES - {Op.NOT}, 0.5),
        **dict.fromkeys([Op.UNTIL, Op.WEAK_UNTIL, Op.RELEASE], 0),
        Op.IFF: 2.5,
    },
}

_SYMBOLS = sorted((text for text in _OPERATORS if not text.isalnum()), key=len, reverse=True)
_PREFIX_LETTER = r"X\[!\]|WX|[XFG]"
_TOKEN = re.compile(
    rf"(?P<prefixes>(?:X\[!\])+|(?:{_PREFIX_LETTER})+(?!\w))"
    rf"|{'|'.join(map(re.escape, _SYMBOLS))}|\w+|\S"
)
ATOM_NAME = re.compile(r"[a-z][a-z0-9_]*")
_END = (
    "Tools disagree on 'end': it is the last step in some, for which write 'last', and the place "
    "after that in others, so that 'WX end' is 'last' and 'end' itself 'false'."
)


def parse_formula(text: str, atoms: Sequence[str] | None = None) -> Formula:
    """Read a formula. If `atoms` is given, any other atom is an error.

    A text that Spot would group otherwise is refused, and so is `end` unless it is among `atoms`.
    """
    if not isinstance(text, str):
        raise FormulaError(f"A formula must be text, not {text!r}.")
    size = len(text.encode(errors="replace"))
    if size > MAX_TEXT_BYTES:
        raise FormulaError(f"The formula has {size:,} bytes; the limit is {MAX_TEXT_BYTES:,}.")
    formula = _Parser(text, atoms).parse()
    if atoms is None and "end" in formula.atoms:
        raise FormulaError(f"{_END} If it is an atom of yours, name the atoms.")
    check_grouping(text, atoms, "Spot")
    return formula


def check_grouping(text: str, atoms: Sequence[str] | None, tool: str) -> None:
    """Refuse a formula that the tool groups otherwise than we do."""
    ours, theirs = (_Parser(text, atoms, table).parse() for table in (_OURS, _OTHER_TOOLS[tool]))
    if ours != theirs:
        raise FormulaError(
            f"Tools group this formula in different ways: as {theirs.grouped()} in {tool}, and "
            f"as {ours.grouped()} here. Write the one that you mean."
        )


def reread(text: str, atoms: Sequence[str] | None = None) -> Formula:
    """A formula that has been accepted before, and may come from a stored file."""
    return _Parser(text, atoms if atoms is not None else re.findall(r"\w+", text)).parse()


@dataclass
class _Pending:
    """An operator that still waits for operands, or an open parenthesis if `op` is None."""

    op: str | None
    position: int
    arity: int = 1


class _Parser:
    """The shunting-yard algorithm, whose explicit stacks no input can overflow."""

    def __init__(
        self, text: str, valid_atoms: Sequence[str] | None, precedence: Precedence = _OURS
    ) -> None:
        self.text, self.precedence = text, precedence
        self.valid_atoms = valid_atoms
        self.in_spots_convention = "X[!]" in text  # where a plain X is weak
        self.seen_atoms: set[str] = set()
        self.operands: list[Formula] = []
        self.pending: list[_Pending] = []
        self.open_parentheses = 0

    def parse(self) -> Formula:
        wants_operand = True
        for token, position in self._tokens():
            read = self._read_operand if wants_operand else self._read_operator
            wants_operand = read(token, position)
        if wants_operand:
            raise self._error("The formula ends where an operand should be", len(self.text))
        self._apply_above(-1)
        if self.pending:
            raise self._error("Unclosed '('", self.pending[-1].position)
        return self.operands[0]

    def _tokens(self) -> Iterator[tuple[str, int]]:
        for match in _TOKEN.finditer(self.text):
            if match["prefixes"]:  # `GF a` is two operators, while `GOAL` is one word
                for letter in re.finditer(_PREFIX_LETTER, match[0]):
                    yield letter[0], match.start() + letter.start()
            else:
                yield match[0], match.start()

    def _read_operand(self, token: str, position: int) -> bool:
        """Take a token at the start of an operand. Returns whether one is still wanted."""
        op = _OPERATORS.get(token)
        if token in _UNLESS_ATOMS and token not in (self.valid_atoms or ()):
            op = _UNLESS_ATOMS[token]
        if token == "X" and self.in_spots_convention:
            op = Op.WEAK_NEXT
        if token == "(":
            self.open_parentheses += 1
            self._check_nesting(self.open_parentheses, position)
        if token == "(" or op in _PREFIXES:
            self.pending.append(_Pending(op, position))
            return True
        if op in _CONSTANTS:
            self.operands.append(Formula(op))
        elif op is None and token != ")":
            self.operands.append(self._atom(token, position))
        else:
            raise self._error(f"Expected an operand but found '{token}'", position)
        return False

    def _read_operator(self, token: str, position: int) -> bool:
        """Take a token after a complete operand. Returns whether another is now wanted."""
        if token == ")":
            self._apply_above(-1)
            if not self.pending:
                raise self._error("Unmatched ')'", position)
            self.pending.pop()
            self.open_parentheses -= 1
            return False
        op = _OPERATORS.get(token) or _DERIVED.get(token, "")
        if op not in _INFIXES:
            hint = _operator_hint(token) or _operator_hint(self.operands[-1].name)
            hint = hint or f"Operators between operands are {' '.join(_INFIXES)}."
            raise self._error(f"Expected an operator but found '{token}'", position, hint)
        self._apply_above(self.precedence[op])
        if op in (Op.AND, Op.OR) and self.pending and self.pending[-1].op is op:
            self.pending[-1].arity += 1
        else:
            self.pending.append(_Pending(op, position, arity=2))
        return True

    def _apply_above(self, precedence: float) -> None:
        """Build every pending operator that binds tighter, back to the open parenthesis."""
        while self.pending and (op := self.pending[-1].op) and self.precedence[op] > precedence:
            top = self.pending.pop()
            formula = _built(op, tuple(self.operands[-top.arity :]))
            self._check_nesting(formula.depth, top.position)
            self.operands[-top.arity :] = [formula]

    def _atom(self, name: str, position: int) -> Formula:
        if not ATOM_NAME.fullmatch(name):
            raise self._error(f"Cannot read '{name}'", position, self._atom_hint(name))
        if self.valid_atoms is not None and name not in self.valid_atoms:
            raise self._error(f"Unknown atom '{name}'", position, self._atom_hint(name))
        self.seen_atoms.add(name)
        if len(self.seen_atoms) > MAX_ATOMS:
            raise self._error(f"The formula passes the limit of {MAX_ATOMS} atoms", position)
        return Formula(Op.ATOM, name=name)

    def _atom_hint(self, word: str) -> str:
        if hint := _operator_hint(word):
            return hint
        if word == "end":
            return _END
        if word == "{":
            return "Did you mean '{agent}'? It is the only placeholder, and only games fill it in."
        if self.valid_atoms is not None and re.match(r"\w", word):
            return suggest(word, self.valid_atoms)
        if glued := re.fullmatch(rf"(WX|[XFG])({ATOM_NAME.pattern})", word):
            return f"Did you mean '{word.lower()}' or '{glued[1]} {glued[2]}'?"
        if ATOM_NAME.fullmatch(word.lower()):
            return f"Atoms are in lower case. Did you mean '{word.lower()}'?"
        return f"Atoms match {ATOM_NAME.pattern}."

    def _check_nesting(self, depth: int, position: int) -> None:
        if depth > MAX_NESTING:
            raise self._error(f"The formula passes the nesting limit of {MAX_NESTING}", position)

    def _error(self, cause: str, position: int, hint: str = "") -> FormulaError:
        start = max(0, position - 50)
        excerpt = re.sub(r"\s", " ", self.text[start : position + 45])
        headline = f"{cause} at position {position + 1}. {hint}".rstrip()
        return FormulaError(f"{headline}\n  {excerpt}\n  {' ' * (position - start)}^")


def _built(op: str, operands: tuple[Formula, ...]) -> Formula:
    if op == _XOR:
        return Formula(Op.NOT, (Formula(Op.IFF, operands),))
    if op == _STRONG_RELEASE:
        negated = tuple(Formula(Op.NOT, (operand,)) for operand in operands)
        return Formula(Op.NOT, (Formula(Op.WEAK_UNTIL, negated),))
    return Formula(Op(op), operands)


def _operator_hint(word: str) -> str:
    """Point to the operator that a word such as `and` or `u` stands for, if any."""
    meant = _IN_WORDS.get(word.lower()) or _OPERATORS.get(word.upper())
    return f"Did you mean '{meant}' for '{word}'?" if meant and word not in _OPERATORS else ""
