"""What becomes of each donated argument.

A result that is the argument with slices updated stays in its memory. Any other result may be
written over the argument, where that is safe.
"""

import collections
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
from jax.extend import core

from jaxmx import jaxprs
from jaxmx.jax_private.versions import scan_counts
from jaxmx.lowering.iree.workarounds.registry import workaround_pass

_UPDATES = ("dynamic_update_slice", "scatter", "reshape")
_ELEMENTWISE_NAMES = (
    "abs add and broadcast_in_dim convert_element_type div eq ge gt integer_pow le lt max min mul "
    "ne neg not or rsqrt select_n sqrt square sub xor"
)
_ELEMENTWISE = frozenset(_ELEMENTWISE_NAMES.split())


class Alias(NamedTuple):
    """The donated argument that a result stands in for.

    `update` lets IREE change its slices in place, `overwrite` puts the result in its memory, and
    `release` only deletes it.
    """

    argument: int
    how: Literal["update", "overwrite", "release"]


# For each public function of a module, by the places of its results.
Aliases = dict[str, dict[int, Alias]]


def plan(closed: core.ClosedJaxpr, donated: Sequence[int]) -> dict[int, Alias]:
    """Pair results with donated arguments. An argument that no result matches is left alone."""
    if not donated:
        return {}
    jaxpr: Any = closed.jaxpr
    free = {jaxpr.invars[place]: place for place in donated}
    loops, origins = _SoleReaders(jaxpr), _origins(jaxpr, {})
    aliases = {}
    for place, (result, origin) in enumerate(zip(jaxpr.outvars, origins, strict=True)):
        if not result.aval.size or jax.dtypes.issubdtype(result.aval.dtype, jax.dtypes.extended):
            continue
        candidates: list[tuple[Any, Any]] = (
            [(argument, "overwrite") for argument in _safe_to_overwrite(result, loops)]
            if origin is None
            else [(jaxpr.invars[origin], "update")]
        )
        for argument, how in candidates:
            if argument in free and _kind(argument) == _kind(result):
                aliases[place] = Alias(free.pop(argument), how)
                break
    waiting = collections.defaultdict(list)
    for argument, place in free.items():
        waiting[_kind(argument)].append(place)
    for place, result in enumerate(jaxpr.outvars):
        if place not in aliases and waiting[_kind(result)]:
            aliases[place] = Alias(waiting[_kind(result)].pop(), "release")
    return aliases


@workaround_pass(*_ELEMENTWISE_NAMES.split(), without=lambda result, loops: loops.arguments)
def _safe_to_overwrite(result: Any, loops: "_SoleReaders") -> list[Any]:
    """IREE writes a result over an argument even if something has yet to read that argument. So
    the argument's only reader must be the elementwise loop that makes the result."""
    return loops.arguments_of(result)


def _kind(atom: Any) -> Any:
    return atom.aval.shape, atom.aval.dtype


def _origins(jaxpr: Any, known: dict[int, list[int | None]]) -> list[int | None]:
    """For each result, the argument that it is an updated version of."""
    if id(jaxpr) in known:
        return known[id(jaxpr)]
    origins: dict[int, int | None] = {id(v): place for place, v in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        if equation.primitive.name.startswith(_UPDATES):
            origins[id(equation.outvars[0])] = origins.get(id(equation.invars[0]))
        elif equation.primitive.name in ("scan", "while"):
            for result, start in _updated_state(equation, known):
                origins[id(result)] = origins.get(id(start))
        elif (body := jaxprs.called_jaxpr(equation)) is not None:
            places = _origins(getattr(body, "jaxpr", body), known)
            for result, place in zip(equation.outvars, places, strict=True):
                if place is not None:
                    origins[id(result)] = origins.get(id(equation.invars[place]))
    known[id(jaxpr)] = [origins.get(id(result)) for result in jaxpr.outvars]
    return known[id(jaxpr)]


def _updated_state(loop: core.JaxprEqn, known: dict[int, list[int | None]]) -> list[Any]:
    """Each result of a loop whose steps only update it, with the operand that it starts as."""
    if loop.primitive.name == "scan":
        body, (first, count) = loop.params["jaxpr"], scan_counts(loop)
        starts = loop.invars[first : first + count]
    else:
        body, first = loop.params["body_jaxpr"], loop.params["body_nconsts"]
        starts = loop.invars[loop.params["cond_nconsts"] + first :]
    origins = _origins(getattr(body, "jaxpr", body), known)
    return [(loop.outvars[i], x) for i, x in enumerate(starts) if origins[i] == first + i]


class _SoleReaders:
    def __init__(self, jaxpr: Any) -> None:
        self.arguments = jaxpr.invars
        self._producers = {id(v): equation for equation in jaxpr.eqns for v in equation.outvars}
        self._uses = collections.Counter(id(v) for e in jaxpr.eqns for v in e.invars)
        self._uses.update(map(id, jaxpr.outvars))

    def arguments_of(self, result: Any) -> list[Any]:
        """If one elementwise loop makes `result` from arguments, those that nothing else reads."""
        reads: collections.Counter[Any] = collections.Counter()
        pending = [result] if result.aval.size > 1 else []
        while pending:
            atom = pending.pop()
            if atom.aval.size == 1:
                continue
            if (equation := self._producers.get(id(atom))) is None:
                reads[atom] += 1
            elif equation.primitive.name in _ELEMENTWISE and self._uses[id(atom)] == 1:
                pending += equation.invars
            else:
                return []
        return [atom for atom, count in reads.items() if count == self._uses[id(atom)]]
