"""What IREE cannot do at all. docs/jit.md lists the same."""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend import source_info_util

from jaxmx.errors import CompileError
from jaxmx.lowering.workarounds.rules import Operation, workaround

_REASONS = {
    "IREE cannot call LAPACK": (
        "cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu ormqr qr "
        "schur svd triangular_solve tridiagonal tridiagonal_solve"
    ),
    "IREE has no general Fourier transform": "fft",
    "a compiled module cannot call back into Python": (
        "pure_callback io_callback debug_callback debug_print inspect_sharding check"
    ),
    "a compiled module runs on one device": "shard_map custom_partitioning",
    "its numbers are XLA's own, unlike those of a threefry key": "rng_bit_generator rng_uniform",
    "it is compiled for XLA alone": "pallas_call call_exported",
}
_REASON_FOR = {name: reason for reason, names in _REASONS.items() for name in names.split()}


def refuse(what: str, reason: str) -> NoReturn:
    """Raise from inside a rule, naming the line that the operation came from."""
    where = source_info_util.summarize(source_info_util.current())
    raise CompileError(
        f"jaxmx.jit cannot compile {what}{f' at {where}' if where else ''}: {reason}; "
        "run that part under jax.jit"
    )


@workaround(*_REASON_FOR)
def _refuse_by_name(op: Operation, *operands: Any) -> NoReturn:
    refuse(op.name, _REASON_FOR[op.name])


def _makes_tiny_type(op: Operation) -> bool:
    dtype = op.results[0].dtype
    if jnp.issubdtype(dtype, jnp.floating):
        return jax.dtypes.itemsize_bits(dtype) < 16
    return jnp.issubdtype(dtype, jnp.integer) and jax.dtypes.itemsize_bits(dtype) < 8


@workaround("convert_element_type", "bitcast_convert_type", when=_makes_tiny_type)
def _refuse_tiny_type(op: Operation, x: jax.Array) -> NoReturn:
    reason = "IREE gets that type wrong, where jaxmx.quantize and fake_quantize do not need it"
    refuse(f"a cast to {op.results[0].dtype}", reason)
