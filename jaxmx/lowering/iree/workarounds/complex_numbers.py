"""Functions of complex numbers, in terms of the real ones."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import lax

from jaxmx.lowering.iree.workarounds.refusals import refuse
from jaxmx.lowering.iree.workarounds.rules import Operation, lowering_rule, workaround

_REFUSED = (
    "acos acosh asin asinh atan atan2 atanh cos cosh expm1 log1p logistic pow rsqrt sin sinh "
    "tan tanh"
)


def _is_complex(op: Operation) -> bool:
    return op.takes(jnp.complexfloating)


@lowering_rule(*_REFUSED.split(), when=_is_complex)
def _refuse(op: Operation, *operands: jax.Array) -> NoReturn:
    refuse(op, f"{op.name} of complex numbers", "IREE has no accurate version")


@workaround("abs", when=_is_complex)
def _abs(op: Operation, z: jax.Array) -> jax.Array:
    return jnp.hypot(z.real, z.imag)


@workaround("div", when=_is_complex)
def _divide(op: Operation, a: jax.Array, b: jax.Array) -> jax.Array:
    """Scaled, so that the divisor's square cannot overflow."""
    scale = jnp.maximum(jnp.abs(b.real), jnp.abs(b.imag))
    c, d = jnp.where(scale == 0, 1, b.real / scale), jnp.where(scale == 0, 0, b.imag / scale)
    norm = c * c + d * d
    return lax.complex(
        (a.real * c + a.imag * d) / norm / scale, (a.imag * c - a.real * d) / norm / scale
    )


@workaround("exp", when=_is_complex)
def _exp(op: Operation, z: jax.Array) -> jax.Array:
    size = jnp.exp(z.real)
    return lax.complex(
        size * jnp.cos(z.imag), jnp.where(z.imag == 0, z.imag, size * jnp.sin(z.imag))
    )


@workaround("log", when=_is_complex)
def _log(op: Operation, z: jax.Array) -> jax.Array:
    return lax.complex(jnp.log(jnp.abs(z)), lax.atan2(z.imag, z.real))


@workaround("sqrt", when=_is_complex)
def _sqrt(op: Operation, z: jax.Array) -> jax.Array:
    larger = jnp.sqrt(jnp.abs(z) / 2 + jnp.abs(z.real) / 2)
    smaller = jnp.where(larger == 0, 0, jnp.abs(z.imag) / (2 * larger))
    is_right = z.real >= 0
    return lax.complex(
        jnp.where(is_right, larger, smaller),
        jnp.copysign(jnp.where(is_right, smaller, larger), z.imag),
    )


@workaround("conv_general_dilated", when=_is_complex)
def _convolve(op: Operation, x: jax.Array, w: jax.Array) -> jax.Array:
    real = jnp.finfo(op.results[0].dtype).dtype

    def convolve(x: jax.Array, w: jax.Array) -> jax.Array:
        return op.bind(x, w, preferred_element_type=real)

    return lax.complex(
        convolve(x.real, w.real) - convolve(x.imag, w.imag),
        convolve(x.real, w.imag) + convolve(x.imag, w.real),
    )


@workaround("cumsum", "reduce_sum", "reduce_window_sum", when=_is_complex)
def _by_parts(op: Operation, z: jax.Array) -> jax.Array:
    return lax.complex(op.bind(z.real), op.bind(z.imag))


@workaround(
    "scatter",
    "scatter-add",
    when=lambda op: _is_complex(op) and (op.name != "scatter" or op.params["update_jaxpr"] is None),
)
def _scatter_by_parts(
    op: Operation, z: jax.Array, indices: jax.Array, updates: jax.Array
) -> jax.Array:
    scatter = lax.scatter if op.name == "scatter" else lax.scatter_add
    numbers, mode = op.params["dimension_numbers"], op.params["mode"]
    return lax.complex(
        *(
            scatter(part(z), indices, part(updates), numbers, mode=mode)
            for part in (lax.real, lax.imag)
        )
    )
