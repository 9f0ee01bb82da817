"""From an export's linked program to its module for one target."""

from collections.abc import Callable

from jaxmx.lowering.iree.compiling import compile_module
from jaxmx.targets import Target

SCOPE = "model"
# On a compiled function: what it was compiled for.
TARGET = "jaxmx.target"

_FLAGS = (
    # IREE would otherwise keep a second, rearranged copy of a weight from the time of loading.
    "--iree-opt-const-expr-hoisting=false",
)


def compile_linked(
    program: str, target: Target, with_locations: Callable[[], str] | None = None
) -> bytes:
    from jaxmx.lowering.iree.parameters import bind_parameters

    notes = {TARGET: describe_target(target)}

    def located() -> str:
        return bind_parameters(with_locations() if with_locations else program, SCOPE, notes, True)

    bound = bind_parameters(program, SCOPE, notes)
    return compile_module(bound, target, with_locations=located, extra_flags=_FLAGS)


def describe_target(target: Target) -> str:
    return " ".join([target.level or target.name, *sorted(target.features)])
