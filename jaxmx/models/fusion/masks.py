"""Which keys a score's formula hides, whatever their products are."""

from jaxmx.models.fusion.terms import ROUNDINGS, Term, apply, constant

# A score that is replaced by this or less is hidden. In bf16, the usual -10,000 is -9,984.
HIDING_SCORE = -9000.0
# One that only has a bias added might still outweigh the others, unless the bias is far lower.
HIDING_BIAS = -1e8

_ZERO = constant(0)


def hidden_keys(score: Term) -> Term | None:
    floor = _without_product(score)
    return None if floor == _ZERO else apply("le", floor, constant(HIDING_SCORE))


def _without_product(term: Term) -> Term:
    """What masks make of a score of zero. Any step but a choice, a bias or a scale undoes them."""
    places = [place for place, x in enumerate(term.arguments) if any(x.find("product"))]
    if term.operation == "product" or not places:
        return _ZERO if term.operation == "product" else term
    if term.operation == "select_n" and 0 not in places:
        condition, *cases = term.arguments
        return apply("select_n", condition, *map(_without_product, cases))
    inner = _without_product(term.arguments[places[0]])
    if term.operation in ROUNDINGS:
        return inner
    is_either_way = term.operation in ("add", "mul") and len(places) == 1
    if not is_either_way and not (term.operation in ("sub", "div") and places == [0]):
        return _ZERO
    other = term.arguments[1 - places[0]]
    if term.operation in ("mul", "div"):
        return _ZERO if inner == _ZERO else apply(term.operation, inner, other)
    bias = other if term.operation == "add" else apply("neg", other)
    counted = apply(
        "select_n", apply("le", bias, constant(HIDING_BIAS)), apply("max", bias, _ZERO), bias
    )
    return counted if inner == _ZERO else apply("add", inner, counted)
