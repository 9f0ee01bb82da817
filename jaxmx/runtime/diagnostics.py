"""IREE's pages of diagnostics as one short error."""

from jaxmx.errors import CompileError
from jaxmx.lowering.targets import Target


def explain(diagnostics: str, target: Target) -> CompileError:
    first = next((line for line in diagnostics.splitlines() if "error" in line), diagnostics)
    return CompileError(f"IREE cannot compile this function for {target.name}: {first[:600]}")
