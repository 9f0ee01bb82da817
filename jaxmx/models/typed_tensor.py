"""An MXTensor that remembers the float type of the weight that it replaces."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmx.tensor import MXTensor


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class TypedTensor(MXTensor):
    dtype_name: str = "float32"

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(self.dtype_name)


jax.tree_util.register_dataclass(
    TypedTensor,
    ["codes", "scales", "factor_bits"],
    ["format", "axis_from_end", "padding", "dtype_name"],
)


def standing_for(t: MXTensor, dtype: Any) -> MXTensor:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if dtype == t.dtype:
        return t
    return TypedTensor(t.codes, t.scales, t.factor_bits, t.format, t.axis, t.padding, dtype.name)
