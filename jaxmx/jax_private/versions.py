"""What differs between the versions of JAX that jaxmx supports."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn


def single_device_sharding(device: Any) -> Any:
    make = getattr(jax.sharding, "make_single_device_sharding", None)  # newer JAX
    return (make or jax.sharding.SingleDeviceSharding)(device)


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan are constants, and how many are carried."""
    if "ft_in" in equation.params:  # newer JAX
        constants, carry, _ = equation.params["ft_in"].unpack()
        return len(constants), len(carry)
    return equation.params["num_consts"], equation.params["num_carry"]
