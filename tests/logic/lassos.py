"""What a formula means on an infinite word that ends in a loop, straight from the definitions."""

from jaxmarl_ltl.logic.formula import Op


def holds_on_lasso(formula, stem, loop):
    word = [*stem, *loop]
    positions = range(len(word))
    # From each position: it, then all later ones, then the loop again.
    futures = [[*positions[i:], *positions[len(stem) :]] for i in positions]

    def at(i, f, operands):
        now = [values[i] for values in operands]
        match f.op, operands:
            case Op.ATOM, _:
                return f.name in word[i]
            case Op.TRUE | Op.FALSE, _:
                return f.op is Op.TRUE
            case Op.NOT, _:
                return not now[0]
            case Op.AND | Op.OR, _:
                return all(now) if f.op is Op.AND else any(now)
            case Op.IMPLIES | Op.IFF, _:
                return now[0] <= now[1] if f.op is Op.IMPLIES else now[0] == now[1]
            case Op.NEXT | Op.WEAK_NEXT, [p]:
                return p[futures[i][1]]
            case Op.ALWAYS | Op.EVENTUALLY, [p]:
                return (all if f.op is Op.ALWAYS else any)(p[j] for j in futures[i])
            case Op.UNTIL | Op.WEAK_UNTIL, [p, q]:
                return next((q[j] for j in futures[i] if q[j] or not p[j]), f.op is Op.WEAK_UNTIL)
            case Op.RELEASE, [p, q]:
                return next((q[j] for j in futures[i] if p[j] or not q[j]), True)
        raise AssertionError(f)

    return formula.fold(lambda f, operands: [at(i, f, operands) for i in positions])[0]
