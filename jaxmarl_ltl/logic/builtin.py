"""The built-in compiler: formula progression on decision diagrams.

A formula unfolds into a Boolean function of the current letter, of `more` (another step
follows) and of obligations ("this subformula holds on that step"). Variables are ordered in just
that way, so what remains of the diagram once the letter is read is the next state: its value
without `more` is the verdict, and unfolding its obligations gives its transitions.

On infinite words `more` is always true, and a state rejects if what it owes is `false`.
"""

from jaxmarl_ltl.logic.automaton import Automaton, Node
from jaxmarl_ltl.logic.bdd import FALSE, TRUE, Diagrams, recursion_room, reduce_pairwise
from jaxmarl_ltl.logic.formula import FIXED_POINTS, TEMPORAL, Formula, Op
from jaxmarl_ltl.logic.fragments import not_safety_error, open_promises
from jaxmarl_ltl.logic.limits import MAX_UNMINIMISED_STATES, TooLargeError


def translate(formula: Formula) -> Automaton:
    """An automaton that is right on non-empty traces and never returns to its start."""
    return _explore(formula, infinite=False)


def translate_safety(formula: Formula) -> Automaton:
    """An automaton that rejects, sooner or later, just the infinite words that break the formula.

    Raises `FormulaError` outside the syntactic safety fragment, where progression cannot tell.
    """
    if open_promises(formula):
        raise not_safety_error(formula, proven=False)
    return _explore(formula, infinite=True)


def _explore(formula: Formula, *, infinite: bool) -> Automaton:
    with recursion_room(2 * sum(1 for _ in formula.subformulas())):
        return _Progression(formula, infinite).explore()


class _Progression:
    def __init__(self, formula: Formula, infinite: bool) -> None:
        self.formula = formula
        self.infinite = infinite
        self.bdd = Diagrams()
        self.more_variable = len(formula.atoms)
        self.more = TRUE if infinite else self.bdd.node(self.more_variable)
        self.unfoldings: dict[int, int] = {}  # of each obligation variable
        self.progressed = {FALSE: FALSE, TRUE: TRUE}
        self.states: list[int] = []  # all but the start
        self.nodes: list[Node] = []
        self.references: dict[int, int] = {}

    def explore(self) -> Automaton:
        start, _ = self.formula.fold(self._unfold)
        accepting, roots = [self.infinite], [self._export(start)]
        for state in self.states:  # grows as `_export` meets new ones
            verdict, obligations = self.bdd.branches(state, self.more_variable)
            accepting.append(verdict != FALSE)
            roots.append(self._export(self._progress(obligations)))
        return Automaton(self.formula.atoms, tuple(accepting), tuple(roots), tuple(self.nodes))

    def _unfold(self, formula: Formula, operands: list[tuple[int, int]]) -> tuple[int, int]:
        """The formula on this step, and the formula as an obligation for the next."""
        now, owed = [value for value, _ in operands], [value for _, value in operands]
        if formula.op is not Op.ATOM and formula.op not in TEMPORAL:
            return self._connect(formula.op, now), self._connect(formula.op, owed)

        variable = self.more_variable + 1 + len(self.unfoldings)
        obligation = self.bdd.node(variable)
        if formula.op in FIXED_POINTS and formula.operands[-1].op in FIXED_POINTS:
            # q implies `p U q`, and `p R q` implies q. Building that in keeps a chain of n such
            # operators from yielding a state for each of its 2^n subsets.
            absorb = self.bdd.both if formula.op in (Op.ALWAYS, Op.RELEASE) else self.bdd.either
            obligation = absorb(obligation, owed[-1])
        self.unfoldings[variable] = self._expand(formula, now, owed, obligation)
        return self.unfoldings[variable], obligation

    def _connect(self, op: Op, operands: list[int]) -> int:
        bdd = self.bdd
        match op, operands:
            case Op.TRUE | Op.FALSE, _:
                return TRUE if op is Op.TRUE else FALSE
            case Op.NOT, [p]:
                return bdd.negate(p)
            case Op.AND | Op.OR, _:
                return reduce_pairwise(bdd.both if op is Op.AND else bdd.either, operands)
            case Op.IMPLIES, [p, q]:
                return bdd.choose(p, q, TRUE)
            case Op.IFF, [p, q]:
                return bdd.choose(p, q, bdd.negate(q))
        raise AssertionError(f"not a connective: {op}")

    def _expand(self, formula: Formula, now: list[int], owed: list[int], itself: int) -> int:
        """The one-step law of an atom or a temporal operator."""
        bdd = self.bdd
        strong = formula.op in (Op.NEXT, Op.EVENTUALLY, Op.UNTIL)
        carried = owed[0] if formula.op in (Op.NEXT, Op.WEAK_NEXT) else itself
        later = bdd.choose(self.more, carried, FALSE if strong else TRUE)
        match formula.op, now:
            case Op.ATOM, _:
                return bdd.node(self.formula.atoms.index(formula.name))
            case Op.LAST, _:
                return bdd.negate(self.more)
            case Op.NEXT | Op.WEAK_NEXT, _:
                return later
            case Op.EVENTUALLY, [p]:
                return bdd.either(p, later)
            case Op.ALWAYS, [p]:
                return bdd.both(p, later)
            case Op.UNTIL | Op.WEAK_UNTIL, [p, q]:
                return bdd.either(q, bdd.both(p, later))
            case Op.RELEASE, [p, q]:
                return bdd.both(q, bdd.either(p, later))
        raise AssertionError(f"malformed formula {formula}")

    def _progress(self, obligations: int) -> int:
        """Replace every obligation by its unfolding."""
        if obligations not in self.progressed:
            variable, low, high = self.bdd.nodes[obligations]
            self.progressed[obligations] = self.bdd.choose(
                self.unfoldings[variable], self._progress(high), self._progress(low)
            )
        return self.progressed[obligations]

    def _export(self, diagram: int) -> int:
        """Copy the part of a diagram that reads the letter; whatever lies below it is a state."""
        if diagram not in self.references:
            variable, low, high = self.bdd.nodes[diagram]
            if variable < self.more_variable:
                self.nodes.append((variable, self._export(low), self._export(high)))
                self.references[diagram] = len(self.nodes) - 1
            elif len(self.states) < MAX_UNMINIMISED_STATES:
                self.states.append(diagram)
                self.references[diagram] = ~len(self.states)
            else:
                raise TooLargeError(f"has over {len(self.states):,} states before minimisation")
        return self.references[diagram]
