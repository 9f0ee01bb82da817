"""Kernels on operands that XLA may shard.

Sizes on a device are known only once XLA has chosen the shardings. So the primitive goes in as a
custom call that says along which axes it can be split, and XLA later asks for one device's code.
JAX's `custom_partitioning` would put an address in the program, and so defeat the persistent cache.
"""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxmx.compiler.process import toolchain_digest
from jaxmx.formats import FORMATS, Format
from jaxmx.jax_private import partitioners
from jaxmx.lowering import calls
from jaxmx.lowering.xla import loading, splits
from jaxmx.primitives.dot_general import Side
from jaxmx.targets import get_target

TARGET_NAME = "jaxmx.partitioned"
_PRIMITIVES = {primitive.name: primitive for primitive in calls.RULES}


def lower(primitive: Primitive, context: Any, operands: Sequence[Any], params: Any) -> list[Any]:
    # An executable from JAX's cache is never partitioned here, but still needs the handler.
    loading.register()
    settings = {
        "primitive": primitive.name,
        "params": {name: _as_json(value) for name, value in params.items()},
        "devices": context.module_context.axis_context.num_devices,
        # JAX's cache sees the program before it has kernels, so this stands in for their names.
        "kernels": [toolchain_digest(), *get_target("cpu").flags],
    }
    types = [
        ir.RankedTensorType.get(x.shape, mlir.dtype_to_ir_type(x.dtype)) for x in context.avals_out
    ]
    call = stablehlo.CustomCallOp(
        types, operands, TARGET_NAME, backend_config=ir.StringAttr.get(json.dumps(settings))
    )
    work = splits.directions(primitive, context.avals_in, params)
    shapes = [aval.shape for aval in (*context.avals_in, *context.avals_out)]
    call.attributes["sdy.sharding_rule"] = ir.Attribute.parse(_sharding_rule(work, shapes))
    pairs = zip(call.results, context.avals_out, strict=True)
    return [partitioners.as_typed(context, result, aval) for result, aval in pairs]


def _as_json(value: Any) -> Any:
    if isinstance(value, Side):
        return {name: _as_json(field) for name, field in value._asdict().items()}
    return value.name if isinstance(value, Format) else value


def _from_json(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return Side(**{key: _from_json(key, field) for key, field in value.items()})
    if isinstance(value, list):
        return tuple(value)
    return FORMATS.get(value) if name == "format" else value


def _sharding_rule(work: splits.Directions, shapes: Sequence[splits.Shape]) -> str:
    """The directions as Shardy's factors, whose names must be i to z, then z_1 and so on."""
    letters: dict[Any, str] = {}
    sizes: dict[str, int] = {}
    whole = []

    def factor(key: Any, size: int) -> str:
        number = len(letters)
        letter = letters.setdefault(
            key, chr(ord("i") + number) if number < 18 else f"z_{number - 17}"
        )
        sizes[letter] = size
        return letter

    def factors(name: str | None, size: int) -> str:
        count = work.blocks.get(name, size) if name else 1
        text = factor(name, count) if name else ""
        if size > count or not name:
            whole.append(factor(object(), size // count))
            text += whole[-1]
        return text

    def mapping(place: int, axes: splits.Axes, shape: splits.Shape) -> str:
        if place in work.minor:
            return f"[{', '.join(factor(object(), size) for size in shape)}]"
        return f"[{', '.join(map(factors, axes, shape))}]"

    arrays = list(map(mapping, range(len(shapes)), (*work.operands, *work.results), shapes))
    operands, results = (
        ", ".join(x) for x in (arrays[: len(work.operands)], arrays[len(work.operands) :])
    )
    summed = [letter for name, letter in letters.items() if name in work.summed]
    kinds = {"reduction": summed, "need_replication": whole}
    listed = "".join(f" {kind}={{{', '.join(found)}}}" for kind, found in kinds.items() if found)
    sized = ", ".join(f"{letter}={size}" for letter, size in sizes.items())
    return f"#sdy.op_sharding_rule<({operands})->({results}) {{{sized}}}{listed}, custom>"


@functools.lru_cache(maxsize=256)
def _partition(
    text: bytes, operands: tuple[Any, ...], results: tuple[Any, ...]
) -> partitioners.Partitioned:
    """From `partitioners.Placed` arrays to one device's code, and where it wants them."""
    settings = json.loads(text)
    primitive, devices = _PRIMITIVES[settings["primitive"]], settings["devices"]
    params = {name: _from_json(name, value) for name, value in settings["params"].items()}
    work = splits.directions(primitive, [x.type for x in operands], params)
    arrays = (*operands, *results)
    split = splits.choose_split(work, [x.type.shape for x in arrays], [x.parts() for x in arrays])
    grids = [
        splits.devices_by_part([split.get(name or "") for name in axes], devices)
        for axes in (*work.operands, *work.results)
    ]
    shares = [
        jax.ShapeDtypeStruct(-(-np.array(x.type.shape, int) // grid.shape[:-1]), x.type.dtype)
        for x, grid in zip(operands, grids, strict=False)
    ]
    groups = splits.summing_groups(split, work.summed, devices)
    code = partitioners.lower_for_one_device(
        functools.partial(_run_share, primitive, params, groups), shares
    )
    return partitioners.Partitioned(code, grids[: len(operands)], grids[len(operands) :])


def _run_share(primitive: Primitive, params: Mapping[str, Any], groups: Any, *shares: Any) -> Any:
    result = primitive.bind(*shares, **params)
    if len(groups[0]) == 1:
        return result
    return _sum_p.bind(result, groups=tuple(map(tuple, groups)))


# `lax.psum` needs a mesh, and XLA tells only of devices.
_sum_p = Primitive("sum_over_devices")
_sum_p.def_abstract_eval(lambda x, groups: x)


def _lower_sum(context: Any, x: Any, *, groups: Any) -> Any:
    reduction = stablehlo.AllReduceOp(
        [x.type],
        [x],
        replica_groups=ir.DenseIntElementsAttr.get(np.array(groups, np.int64)),
        channel_handle=stablehlo.ChannelHandle.get(1, mlir.DEVICE_TO_DEVICE_TYPE),
        use_global_device_ids=ir.BoolAttr.get(True),
    )
    scalar = ir.RankedTensorType.get([], x.type.element_type)
    body = reduction.regions[0].blocks.append(scalar, scalar)
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.add(*body.arguments)])
    return reduction.results


mlir.register_lowering(_sum_p, _lower_sum)
partitioners.register(TARGET_NAME, _partition)
