"""Rewriting a PRISM property so that no label is negated."""

import re
from collections.abc import Collection
from typing import NamedTuple

from jaxmarl_ltl.errors import FormulaError, suggest

_BOUND = r"(?:\s*(?:[<>]=?|=)\s*[\w.]+|\[[^\]]*\])?"
_TOKEN = re.compile(
    rf'\s*("[^"]*"|<=>|=>|[()&|]|!(?!=)|[FGXURW]\b{_BOUND}|(?:(?!<=>|=>|\s[URW]\b)(?:!=|[^"()&|!]))+)'
)
_DUALS = {"&": "|", "|": "&", "F": "G", "G": "F", "X": "X", "U": "R", "R": "U"}
_LOOSEST_FIRST = ("URW", "=>", "<=>", "|", "&")


class _Text(NamedTuple):
    text: str
    operator: str = ""  # the outermost, unless it is inside parentheses


Forms = tuple[_Text, _Text]
"""A subformula and its negation."""


def without_negated_labels(text: str, labels: Collection[str]) -> str:
    """`text` is a whole property such as `Pmax=? [ G !"x" ]`, or only the part in brackets."""
    whole = re.fullmatch(r"(\s*[PRST][^\[]*\[\s*)(.*?)(\s*\]\s*)", text, re.DOTALL)
    head, body, tail = whole.groups() if whole else ("", text, "")
    parser = _Parser(body, labels)
    try:
        formula, _ = parser.binary(0)
    except RecursionError:
        raise FormulaError("The property is nested too deeply.") from None
    if parser.tokens:
        raise FormulaError(f"Unexpected '{parser.tokens[-1]}' in the property {text}")
    return head + formula.text + tail


class _Parser:
    """As in PRISM, temporal operators bind more loosely than the Boolean ones."""

    def __init__(self, body: str, labels: Collection[str]) -> None:
        self.labels = labels
        if _TOKEN.sub("", body).strip():
            raise FormulaError(f"A quotation mark is not closed in {body}")
        self.tokens = [token.strip() for token in _TOKEN.findall(body) if token.strip()][::-1]

    def binary(self, level: int) -> Forms:
        if level == len(_LOOSEST_FIRST):
            return self._unary()
        forms = self.binary(level + 1)
        wanted = rf"[URW]\b{_BOUND}" if level == 0 else re.escape(_LOOSEST_FIRST[level])
        while self.tokens and re.fullmatch(wanted, self.tokens[-1]):
            operator = self.tokens.pop()
            forms = _combine(operator, forms, self.binary(level + (operator != "=>")))
        return forms

    def _unary(self) -> Forms:
        if not self.tokens:
            raise FormulaError("The property ends where an operand should be.")
        token = self.tokens.pop()
        if token == "!":
            plain, negated = self._unary()
            return negated, plain
        if token == "(":
            plain, negated = self.binary(0)
            if not self.tokens or self.tokens.pop() != ")":
                raise FormulaError("A parenthesis is not closed in the property.")
            return _Text(f"({plain.text})"), _Text(f"({negated.text})")
        if re.fullmatch(rf"[FGX]\b{_BOUND}", token):
            plain, negated = self.binary(1)
            dual = _DUALS[token[0]] + token[1:]
            return _Text(f"{token} {plain.text}", "F"), _Text(f"{dual} {negated.text}", "F")
        if token.startswith('"'):
            return self._label(token[1:-1])
        if token in (")", "&", "|", "=>", "<=>"):
            raise FormulaError(f"Unexpected '{token}' in the property.")
        return _Text(token), _Text(f"!({token})")  # a condition on variables

    def _label(self, name: str) -> Forms:
        companion = name.startswith("not_") and name not in self.labels
        if (label := name.removeprefix("not_") if companion else name) not in self.labels:
            raise FormulaError(f"Unknown label '{name}'. {suggest(name, self.labels)}")
        plain, negated = _Text(f'"{label}"'), _Text(f'"not_{label}"')
        return (negated, plain) if companion else (plain, negated)


def _combine(operator: str, left: Forms, right: Forms) -> Forms:
    if operator == "=>":
        return _combine("|", (left[1], left[0]), right)
    if operator == "<=>":
        return _combine("&", _combine("=>", left, right), _combine("=>", right, left))
    if operator[0] == "W":
        never = _join("U" + operator[1:], right[1], _join("&", left[1], right[1]))
        return _join(operator, left[0], right[0]), never
    dual = _DUALS[operator[0]] + operator[1:]
    return _join(operator, left[0], right[0]), _join(dual, left[1], right[1])


def _join(operator: str, *operands: _Text) -> _Text:
    """Parentheses go only round what binds more loosely."""
    tighter = {"&": ("", "&")}.get(operator, ("", "&", "|"))
    texts = (x.text if x.operator in tighter else f"({x.text})" for x in operands)
    return _Text(f" {operator} ".join(texts), operator)
