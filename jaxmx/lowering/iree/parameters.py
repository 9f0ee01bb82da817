"""Turning a linked module's weight arguments into IREE's parameters. This loads IREE's compiler."""

import re
from typing import Any

from iree.compiler import ir

from jaxmx.lowering.iree.linking import PARAMETER, SIGNATURE
from jaxmx.lowering.iree.operations import create


def bind_parameters(text: str, scope: str, notes: dict[str, str], locations: bool = False) -> str:
    """Have each entry read its weights from `scope`, and carry `notes` for the runtime to read."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(text)
        weights = _Weights(module, scope)
        for function in list(module.body.operations):
            if SIGNATURE in function.attributes:
                _bind(function, weights)
                reflected = {name: ir.StringAttr.get(note) for name, note in notes.items()}
                reflected[SIGNATURE] = function.attributes[SIGNATURE]
                function.attributes["iree.reflection"] = ir.DictAttr.get(reflected)
        return str(module.operation.get_asm(enable_debug_info=locations))


class _Weights:
    """One global for each key, which all entries share."""

    def __init__(self, module: Any, scope: str) -> None:
        self._module, self._scope = module, scope
        self._symbols: dict[str, str] = {}

    def load(self, key: str, type: Any) -> Any:
        if 0 in type.shape:
            return create("stablehlo.constant", type, value=ir.Attribute.parse(f"dense<> : {type}"))
        # IREE's importer does not convert a global's type, and would pack one of booleans.
        element = str(type.element_type)
        signless = "i8" if element == "i1" else re.sub("^ui", "i", element)
        stored = ir.RankedTensorType.get(type.shape, ir.Type.parse(signless))
        symbol = ir.FlatSymbolRefAttr.get(self._declare(key, stored))
        value = create("util.global.load", stored, **{"global": symbol})
        if stored == type:
            return value
        return create(
            f"stablehlo.{'convert' if element == 'i1' else 'bitcast_convert'}", type, value
        )

    def _declare(self, key: str, type: Any) -> str:
        if key not in self._symbols:
            self._symbols[key] = symbol = f"_weight{len(self._symbols)}"
            name = "::".join(str(ir.StringAttr.get(part)) for part in (self._scope, key))
            source = f"util.global private @{symbol} = #flow.parameter.named<{name}> : {type}"
            declaration = ir.Module.parse(source)
            self._module.body.append(declaration.body.operations[0])
        return self._symbols[key]


def _bind(function: Any, weights: _Weights) -> None:
    block = function.regions[0].blocks[0]
    if "arg_attrs" not in function.attributes:
        return
    marks = enumerate(function.attributes["arg_attrs"])
    keys = {place: mark[PARAMETER].value for place, mark in marks if PARAMETER in mark}
    with ir.InsertionPoint.at_block_begin(block):
        for place, key in keys.items():
            argument = block.arguments[place]
            argument.replace_all_uses_with(weights.load(key, argument.type))
    for place in reversed(keys):
        block.erase_argument(place)
    del function.attributes["arg_attrs"]
    results = function.attributes["function_type"].value.results
    inputs = [argument.type for argument in block.arguments]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, results))
