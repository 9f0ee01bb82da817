"""Letting a kernel read a weight where it is stored.

XLA copies whatever it computes for a custom call, even a scan's layer or a transpose. So the
interpreter notes which tracers are only such views, and a matmul then takes what they are views
of. A note lasts as long as its tracer, and a missing note costs only the copy.
"""

import math
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxmx.models.interpreter.packed import is_packed
from jaxmx.primitives.dot_general import Side


class _Layer(NamedTuple):
    """One layer or several, with the stack and the index that `Side` describes."""

    stack: jax.Array
    number: jax.Array


class _Transposed(NamedTuple):
    source: jax.Array
    order: tuple[int, ...]


class _Widened(NamedTuple):
    source: jax.Array


_Note = _Layer | _Transposed | _Widened
_notes: dict[int, _Note] = {}


def _note(value: Any, note: _Note) -> None:
    if isinstance(value, jax.core.Tracer) and id(value) not in _notes:
        _notes[id(value)] = note
        weakref.finalize(value, _notes.pop, id(value), None)


def note_layers(layers: Any, stacks: Any, index: jax.Array) -> None:
    for layer, stack in zip(*map(jax.tree.leaves, (layers, stacks)), strict=True):
        _note(layer, _Layer(stack, index))


def is_noted(value: Any) -> bool:
    """A note does not pass into a function that takes the value as an argument."""
    return any(id(leaf) in _notes for leaf in jax.tree.leaves(value))


def note_view(equation: JaxprEqn, source: Any, result: Any) -> None:
    """Take note of an equation's result, if it only shows `source` another way."""
    name, params = equation.primitive.name, equation.params
    if name == "squeeze" or (
        name == "reshape" and not (params["dimensions"] or params["sharding"])
    ):
        _note_reshape(source, result)
    elif is_packed(source) or result is source:
        return
    elif name == "transpose":
        _note(result, _Transposed(source, params["permutation"]))
    elif name == "convert_element_type" and _is_widening(source, result):
        _note(result, _Widened(source))


def _is_widening(source: Any, result: Any) -> bool:
    """A kernel widens bf16 itself. A cast the other way must stay: it rounds the gradient too."""
    return (jax.typeof(source).dtype, result.dtype) == (jnp.bfloat16, jnp.float32)


def _note_reshape(source: Any, result: Any) -> None:
    if is_packed(source) and source.tensor.scales.shape[-1] != result.tensor.scales.shape[-1]:
        return  # the rows were cut up, which moves the codes
    for before, after in zip(*map(jax.tree.leaves, (source, result)), strict=True):
        if isinstance(note := _notes.get(id(before)), _Layer):
            _note(after, note)


def as_stored(x: Any, side: Side) -> tuple[Any, Side]:
    """A dot's operand, from before the transposes and widenings that a kernel can do without."""
    given = x
    while isinstance(note := _notes.get(id(x)), _Transposed | _Widened):
        earlier = side if isinstance(note, _Widened) else side.before_transpose(note.order)
        if earlier is None:
            break
        x, side = note.source, earlier
    keep_wide(given)
    return x, side


def keep_wide(x: Any) -> None:
    """From here on, read a widened array as f32, so that its uses' gradients add up in f32."""
    while isinstance(note := _notes.get(id(x)), _Transposed):
        x = note.source
    if isinstance(note, _Widened):
        del _notes[id(x)]


def stacks_of(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """The arrays' stacks and then their index, or nothing unless they are all one layer."""
    notes = [note for x in arrays if isinstance(note := _notes.get(id(x)), _Layer)]
    if len(notes) < len(arrays) or any(note.number is not notes[0].number for note in notes):
        return []
    number, rows = notes[0].number, arrays[-1].shape
    lead = next((i for i in range(len(rows) + 1) if math.prod(rows[:i]) == number.size), None)
    if lead is None:  # a reshape has merged the layers with their rows
        return []
    stacks = (
        lax.reshape(note.stack, (*note.stack.shape[: 1 + bool(number.ndim)], *x.shape[lead:]))
        for note, x in zip(notes, arrays, strict=True)
    )
    return [*stacks, number]
