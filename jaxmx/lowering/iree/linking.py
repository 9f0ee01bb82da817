"""Several programs as one StableHLO module, and that module as bytecode that outlives versions."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import mlir as portable_artifacts
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxmx.errors import JaxmxValueError

# On an argument: the key of the stored weight that it stands for.
PARAMETER = "jaxmx.parameter"
# On a function: the buffers that its caller gives and gets.
SIGNATURE = "jaxmx.signature"


class Function(NamedTuple):
    """StableHLO whose `main` takes a key's weight in place of each argument that has a key."""

    text: str
    keys: Sequence[str | None] = ()
    signature: str | None = None  # of an export's entry


def link(functions: Mapping[str, Function], *, locations: bool = False) -> str:
    """One module, with a public function of each name."""
    with mlir.make_ir_context(), ir.Location.unknown():
        linked = ir.Module.create()
        for name, function in functions.items():
            module = ir.Module.parse(function.text)
            if function.signature is not None:
                _annotate(ir.SymbolTable(module.operation)["main"], function)
            module.operation.walk(functools.partial(_rename, name))
            for operation in list(module.body.operations):
                linked.body.append(operation)
        return str(linked.operation.get_asm(enable_debug_info=locations))


def serialize(text: str) -> bytes:
    """StableHLO's portable artifact, in a version that somewhat older releases read too."""
    window = stablehlo.StablehloCompatibilityRequirement.WEEK_12
    version = stablehlo.get_version_from_compatibility_requirement(window)
    return portable_artifacts.serialize_portable_artifact(text, version)


def deserialize(bytecode: bytes) -> str:
    try:
        with mlir.make_ir_context():
            return str(portable_artifacts.deserialize_portable_artifact(bytecode))
    except (RuntimeError, ValueError) as error:
        raise JaxmxValueError(
            "its StableHLO is damaged, or newer than this JAX reads; upgrade jax"
        ) from error


def _annotate(main: Any, function: Function) -> None:
    marks = [{} if key is None else {PARAMETER: ir.StringAttr.get(key)} for key in function.keys]
    main.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    main.attributes[SIGNATURE] = ir.StringAttr.get(function.signature)


def _rename(entry: str, operation: Any) -> Any:
    """`main` takes the entry's name, and its helpers take that as a prefix."""

    def renamed(symbol: str) -> str:
        return entry if symbol == "main" else f"{entry}.{symbol}"

    attributes = operation.attributes
    if operation.name == "func.func":
        attributes["sym_name"] = ir.StringAttr.get(renamed(attributes["sym_name"].value))
    for name in ("callee", "decomposition"):
        if name in attributes:
            attributes[name] = ir.FlatSymbolRefAttr.get(renamed(attributes[name].value))
    return ir.WalkResult.ADVANCE
