"""Telling embedding tables and their output matrices from layers, and from computed tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxmx.models.interpreter.flow import Flow
from jaxmx.models.interpreter.model import Model
from jaxmx.models.interpreter.sources import (
    LOOKUPS,
    PRODUCTS,
    SOURCES,
    Names,
    Source,
    factors,
    is_integer_type,
    is_matrix,
    join,
)

# What these take is an angle, or a mask or bias on its way into a softmax.
_END_ROWS = frozenset({"sin", "cos", "exp", "exp2"})


class Tables(NamedTuple):
    embeddings: set[str]  # they are tied, or their looked-up rows enter a layer or the result
    heads: set[str]  # they have an embedding's shape, and no layer comes after them


class _Trail(NamedTuple):
    source: Source
    rows: Names = frozenset()  # the tables whose looked-up rows this value still is, in part
    layers: Names = frozenset()  # the weights of the last layers behind it
    is_one_hot: bool = False


class _TrailFlow(Flow[_Trail]):
    def of_constant(self, atom: Any) -> _Trail:
        return _Trail(SOURCES.of_constant(atom))

    def join(self, facts: Sequence[_Trail]) -> _Trail:
        return _Trail(
            join([fact.source for fact in facts]),
            frozenset().union(*(fact.rows for fact in facts)),
            frozenset().union(*(fact.layers for fact in facts)),
            any(fact.is_one_hot for fact in facts),
        )

    def fit(self, fact: _Trail, aval: Any) -> _Trail:
        source = SOURCES.fit(fact.source, aval)
        if is_integer_type(aval):
            return _Trail(source, is_one_hot=fact.is_one_hot)
        return _Trail(source, fact.rows, fact.layers, fact.is_one_hot and source.is_integers)

    def of_result(self, equation: JaxprEqn, operands: list[_Trail]) -> _Trail:
        name, sources = equation.primitive.name, [operand.source for operand in operands]
        result = self.join(operands)._replace(source=SOURCES.of_result(equation, sources))
        if name in PRODUCTS:
            weights = _weights(equation, sources)
            if result.source.is_weight or not weights:
                return _Trail(result.source, layers=result.layers)
            if result.is_one_hot:
                return _Trail(result.source, rows=weights)
            return _Trail(result.source, layers=weights)
        if tables := _tables_of_rows(equation, sources):
            return result._replace(rows=tables)
        # One-hot rows come from a comparison, from `eye(n)[ids]` or from `zeros.at[ids].set(1)`.
        is_made_up = bool(sources) and sources[0].is_constant and not sources[0].captured
        if name == "eq" or (name in ("gather", "scatter") and is_made_up):
            return result._replace(is_one_hot=result.source.is_given)
        if name in ("mul", "div"):
            return result._replace(rows=_rows_of_product(equation, operands))
        return result._replace(rows=frozenset()) if name in _END_ROWS else result


def _weights(equation: JaxprEqn, operands: Sequence[Source]) -> Names:
    return frozenset().union(*(side.matrices for side in factors(equation, operands)))


def _tables_of_rows(equation: JaxprEqn, operands: Sequence[Source]) -> Names:
    """The leaves whose rows an equation looks up, other than to rearrange a weight."""
    takes_rows = equation.primitive.name in LOOKUPS and not is_matrix(
        equation.params["slice_sizes"]
    )
    return operands[0].matrices if takes_rows and not join(operands).is_weight else frozenset()


def _rows_of_product(equation: JaxprEqn, operands: list[_Trail]) -> Names:
    """Rows that multiply an activation, element by element, are coefficients and not features."""
    rows: Names = frozenset()
    for own, other, atom in zip(operands, operands[::-1], equation.invars[::-1], strict=True):
        is_one_for_each_row = getattr(atom.aval, "shape", ())[-1:] in ((), (1,))
        is_only_rows = other.rows and not other.layers
        is_activation = other.source.data and not (other.source.is_integers or is_only_rows)
        rows |= own.rows if is_one_for_each_row or not is_activation else own.rows & other.rows
    return rows


def find_tables(model: Model) -> Tables:
    embeddings: set[str] = set()
    looked_up: set[str] = set()
    multiplied: set[str] = set()
    inner: set[str] = set()

    def visit(equation: JaxprEqn, operands: list[_Trail]) -> None:
        sources = [operand.source for operand in operands]
        if equation.primitive.name in PRODUCTS:
            embeddings.update(*(operand.rows for operand in operands))
            if weights := _weights(equation, sources):
                multiplied.update(weights)
                inner.update(*(operand.layers for operand in operands))
        elif join(sources[1:]).is_given:
            looked_up.update(_tables_of_rows(equation, sources))

    results = _TrailFlow().outputs(model.jaxpr, list(map(_Trail, model.sources)), visit)
    leaves = model.leaves
    embeddings.update(*(result.rows for result in results))
    embeddings = {name for name in embeddings if not _is_computed(leaves[name])}
    embeddings |= looked_up & multiplied
    shapes = {leaves[name].shape[::step] for name in embeddings for step in (1, -1)}
    return Tables(embeddings, {name for name in leaves if leaves[name].shape in shapes} - inner)


def _has_values(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _is_computed(table: Any) -> bool:
    """Whether a table that is used just as an embedding is holds a mask, or sines and cosines."""
    if not _has_values(table) or not table.size:
        return False
    with jax.ensure_compile_time_eval():
        low, high = table.min(), table.max()
        has_angle_zero = ((table == 0) | (table == 1)).all(axis=-1).any()
        is_waves = has_angle_zero and 0.99 < max(-float(low), float(high)) <= 1
        return bool(low < high and (is_waves or ((table == low) | (table == high)).all()))


def is_mask(leaf: Any) -> bool:
    """In `x @ (w * mask)`, only their values tell the two apart."""
    with jax.ensure_compile_time_eval():
        return _has_values(leaf) and bool(leaf.max() == 1 and ((leaf == 0) | (leaf == 1)).all())
