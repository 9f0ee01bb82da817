"""IREE runs on one device; many devices are jax.jit's job."""

from typing import Any

from jaxmx.errors import JaxmxValueError


def refuse_sharded(array: Any) -> None:
    if (count := array.sharding.num_devices) > 1:
        raise JaxmxValueError(
            f"an argument of shape {array.shape} is sharded over {count} devices, but jaxmx.jit "
            "runs on one; use jax.jit for sharded arrays"
        )
