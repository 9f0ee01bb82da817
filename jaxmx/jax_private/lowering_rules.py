"""Reading and replacing the rules that turn primitives into StableHLO."""

from typing import Any

from jax._src.interpreters import mlir


def lowered_primitives() -> dict[Any, bool]:
    """Every primitive that lowers for the CPU, and whether the CPU has its own rule for it."""
    special = mlir._platform_specific_lowerings["cpu"]
    return {primitive: primitive in special for primitive in (*mlir._lowerings, *special)}


def generic_lowering(primitive: Any) -> Any:
    """JAX's rule for platforms that have none of their own, or else the CPU's."""
    special = mlir._platform_specific_lowerings["cpu"]
    return (mlir._lowerings.get(primitive) or special[primitive]).rule


def lower_with_rules(traced: Any, rules: dict[Any, Any]) -> Any:
    """Lower for the CPU, with these rules in place of the registered ones."""
    parameters = mlir.LoweringParameters(override_lowering_rules=tuple(rules.items()))  # type: ignore[arg-type]
    return traced.lower(lowering_platforms=("cpu",), _private_parameters=parameters)
