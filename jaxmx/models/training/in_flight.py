"""A dot that quantizes its operands as it runs, with straight-through gradients."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxmx import jaxprs
from jaxmx.models.interpreter import in_place
from jaxmx.models.interpreter.contraction import Sides, as_matrices, contract, in_step
from jaxmx.models.interpreter.packed import Packed, is_packed
from jaxmx.primitives.dot_general import Side, dot_general
from jaxmx.primitives.quantize import fake_quantize, quantize


class Quantizer(NamedTuple):
    format: str | None
    rule: str

    def __call__(self, x: jax.Array, axis: int) -> Any:
        if self.format is None:
            return x
        return quantize(lax.stop_gradient(x), self.format, axis, self.rule)


class Plan(NamedTuple):
    sides: Sides
    quantizers: tuple[Quantizer, ...]  # one an operand; a packed operand's has no format
    gradients: Quantizer
    pair: int  # which of the contracted axes the blocks run along

    def axis(self, place: int) -> int:
        return self.sides[place].contracted[self.pair]


def quantized_dot(plan: Plan, operands: Sequence[Any]) -> jax.Array:
    dot = _with_plain_backward if plan.gradients.format is None else _with_quantized_backward
    stacks = [in_place.stacks_of(jax.tree.leaves(x)) if is_packed(x) else [] for x in operands]
    return dot(plan, tuple(operands), stacks)


def _note_again(operands: Sequence[Any], stacks: Sequence[Any]) -> None:
    """A custom derivative traces its arguments afresh, so their stacks come in beside them."""
    for x, arrays in zip(operands, stacks, strict=True):
        if arrays:
            in_place.note_layers(x, arrays[:-1], arrays[-1])


def _forward(plan: Plan, operands: Sequence[Any], stacks: Sequence[Any]) -> jax.Array:
    _note_again(operands, stacks)
    entered = [
        x if quantizer.format is None else Packed(quantizer(x, plan.axis(place)))
        for place, (x, quantizer) in enumerate(zip(operands, plan.quantizers, strict=True))
    ]
    if all(isinstance(x, Packed) for x in entered) and not in_step(entered, plan.sides):
        place = int(plan.quantizers[0].format is None)
        entered[place] = entered[place].decode()
    return contract(entered, plan.sides)


_with_plain_backward = jax.custom_jvp(_forward, nondiff_argnums=(0,))


@functools.partial(_with_plain_backward.defjvp, symbolic_zeros=True)
def _straight_through(plan: Plan, arguments: Sequence[Any], all_tangents: Sequence[Any]) -> Any:
    """The derivative of the dot, at the values that the forward pass saw."""
    (operands, stacks), (tangents, _) = arguments, all_tangents
    result = _with_plain_backward(plan, operands, stacks)
    _note_again(operands, stacks)
    terms = []
    for place, tangent in enumerate(tangents):
        if not isinstance(tangent, SymbolicZero | Packed):
            other, (format, rule) = operands[1 - place], plan.quantizers[1 - place]
            if format is not None:
                other = fake_quantize(other, format, plan.axis(1 - place), rule)
            terms.append(contract((other, tangent) if place else (tangent, other), plan.sides))
    return result, sum(terms[1:], terms[0]) if terms else lax.full_like(result, 0)


def _forward_pass(plan: Plan, operands: Sequence[Any], stacks: Sequence[Any]) -> Any:
    return _with_quantized_backward(plan, operands, stacks), operands


def _backward_pass(plan: Plan, operands: Sequence[Any], cotangent: jax.Array) -> Any:
    """Two more MX dots, each quantizing afresh along the axis that it contracts."""
    dense = [_decoded(x) if is_packed(x) else x for x in operands]
    a, b = map(as_matrices, dense, plan.sides)
    cotangent = cotangent.reshape(len(a), a.shape[1], b.shape[1])
    gradients: list[Any] = [None, None]
    for place, other in enumerate((b, a)):
        if not isinstance(operands[place], Packed):
            axis = 2 - place
            gradient = dot_general(
                plan.gradients(cotangent, axis),
                plan.quantizers[1 - place](other, 1),
                (((axis,), (1,)), ((0,), (0,))),
            )
            gradients[place] = _from_matrices(gradient, dense[place], plan.sides[place])
    return tuple(gradients), None


def _decoded(x: Packed) -> jax.Array:
    with jaxprs.because(f"{x.name or 'a weight'}: a quantized gradient multiplies it"):
        return x.decode()


def _from_matrices(matrices: jax.Array, like: jax.Array, side: Side) -> jax.Array:
    order = [*side.batch, *side.free(like.ndim), *side.contracted]
    ordered = matrices.reshape([like.shape[axis] for axis in order])
    return ordered.transpose(np.argsort(order).tolist()).astype(like.dtype)


_with_quantized_backward = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_with_quantized_backward.defvjp(_forward_pass, _backward_pass)
