"""Teaching JAX a new type of array."""

from typing import Any

from jax._src import array, core, dtypes
from jax._src.interpreters import pxla


def accept_as_array(kind: type) -> None:
    """Let JAX take a type with `aval` and `__jax_array__` wherever it takes an array."""

    def place(values: Any, *placement: Any) -> Any:
        arrays = [value.__jax_array__() for value in values]
        return pxla.shard_arg_handlers[array.ArrayImpl](arrays, *placement)

    core.pytype_aval_mappings[kind] = lambda value: value.aval
    dtypes.register_canonicalize_value_handler(kind, lambda value: value.__jax_array__())
    pxla.shard_arg_handlers[kind] = place
