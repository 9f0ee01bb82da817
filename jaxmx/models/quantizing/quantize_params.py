"""Turning a model's weights into MXTensors."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmx import jaxprs
from jaxmx.errors import JaxmxTypeError, JaxmxValueError
from jaxmx.formats import E4M3, FORMATS, Format, get_scale_rule
from jaxmx.models.interpreter.layers import SHORTEST_CONTRACTION
from jaxmx.models.interpreter.model import Model
from jaxmx.models.paths import Rules, format_name, matches, named_leaves
from jaxmx.models.quantizing import gptq
from jaxmx.models.quantizing.calibration import Calibration
from jaxmx.models.quantizing.tables import find_tables
from jaxmx.models.quantizing.weights import Weight, find_weights, standing_for
from jaxmx.primitives.quantize import quantize
from jaxmx.tensor import MXTensor, is_mx

# At 4 bits an embedding's errors cost a language model more than those of all of its layers.
TABLE_FORMAT = "mxint8"
ELEMENTS_AT_ONCE = 1 << 22  # the scale search holds several copies of what it works on

_quantize = jax.jit(quantize, static_argnums=(1, 2, 3))


def quantize_params(
    fn: Callable[..., Any],
    params: Any,
    *args: Any,
    format: str | None = "mxfp4",
    scale: str | None = "mse",
    rules: Mapping[str, str | None] | None = None,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    row_factors: bool = True,
) -> Any:
    """Return `params` with the weights of `fn(params, *args)` as MXTensors, for `autocast(fn)`.

    Embedding tables, and output matrices of their shape, get mxint8 in place of `format`.
    `rules` maps a glob over the leaves' paths to another format, or to None to leave them alone.
    `calibration`, an iterable of `args` tuples, turns on GPTQ and a search of each row's factor;
    `row_factors=False` leaves that search out, for checkpoint layouts that cannot store one.
    """
    default, by_path = format_name(format), Rules(rules)
    get_scale_rule(scale, FORMATS["mxfp4"])
    if not isinstance(calibration, Iterable | None):
        raise JaxmxTypeError(f"calibration must be an iterable of tuples, not {calibration!r}")
    jaxprs.refuse_hidden_arrays(params, "params")
    leaves = named_leaves(params)
    by_path.check(leaves)
    model = Model(fn, (params, *args))
    tables = find_tables(_with_integers_traced(fn, params, args) or model)
    defaults = dict.fromkeys(tables.embeddings | tables.heads, default and TABLE_FORMAT)
    formats = {name: by_path.format_for(name, defaults.get(name, default)) for name in leaves}
    weights = _wanted(find_weights(model, tables, formats.get), by_path)
    _check_weights(fn, weights, leaves, by_path)
    blockings = {
        name: (FORMATS[chosen], weight.axis)
        for name, weight in weights.items()
        if (chosen := formats[name])
    }
    # One array at several paths, as a tied embedding may be, becomes one tensor.
    firsts: dict[Any, str] = {}
    owners = {
        name: firsts.setdefault((id(leaves[name]), blockings[name]), name) for name in blockings
    }
    distinct = {name: blockings[name] for name in firsts.values()}
    for name in distinct:
        _check_finite(name, leaves[name])

    if calibration is None:
        packed = {
            name: _in_pieces(leaves[name], spec, axis, scale)
            for name, (spec, axis) in distinct.items()
        }
    else:
        # Making up for errors in one matmul would only add to them in any other use.
        shared = {owner for name, owner in owners.items() if not weights[name].only_multiplied}
        probed = {name: (o, *distinct[o]) for name, o in owners.items() if o not in shared}
        measured = Calibration(fn, params, probed)
        with _progress_bar() as progress:
            _calibrate(measured, progress.track(calibration, description="Calibrating"), len(args))
            packed = {
                name: _with_gptq(measured, name, leaves[name], *distinct[name], scale, row_factors)
                for name in progress.track(distinct, description="Quantizing")
            }
    packed = {name: standing_for(t, leaves[name].dtype) for name, t in packed.items()}
    results = [packed[owners[name]] if name in owners else leaf for name, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(params, is_leaf=is_mx), results)


def _with_integers_traced(fn: Any, params: Any, args: tuple[Any, ...]) -> Model | None:
    """A token may be given as a Python integer, which a trace would take for a constant."""
    if int not in map(type, args):
        return None
    try:
        return Model(fn, (params, *(np.int32(x) if type(x) is int else x for x in args)))
    except Exception:  # it needs the value, as of a size; with that, it has been traced already
        return None


def _progress_bar() -> Any:
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    return Progress(console=console, disable=not (console.is_terminal or console.is_jupyter))


def _wanted(found: Mapping[str, Weight], rules: Rules) -> dict[str, Weight]:
    """The true weights, and any other matrix whose rule cannot have been meant for those."""
    true = [name for name, weight in found.items() if not weight.is_on_request]
    requests = [
        glob
        for glob, format in rules.formats.items()
        if format and not any(matches(glob, name) for name in true)
    ]
    return {
        name: weight
        for name, weight in found.items()
        if not weight.is_on_request or rules.first_match(name) in requests
    }


def _check_weights(
    fn: Any, weights: Mapping[str, Weight], leaves: Mapping[str, Any], rules: Rules
) -> None:
    if not weights:
        cause = (
            "its weights are MXTensors already"
            if any(map(is_mx, leaves.values()))
            else "no float matrix in params reaches a matmul of default precision over "
            f"{SHORTEST_CONTRACTION} elements or more, a convolution or an embedding look-up; fn "
            "must take the parameters as its first argument"
        )
        raise JaxmxValueError(f"{getattr(fn, '__name__', 'fn')} has no weight to quantize: {cause}")
    for glob, format in rules.formats.items():
        matched = [name for name in leaves if matches(glob, name)]
        if format and not any(name in weights or is_mx(leaves[name]) for name in matched):
            raise JaxmxValueError(
                f"the rule {glob!r} asks for {format}, but matches only leaves that are not "
                f"weights, such as {matched[0]!r}; those stay as they are, so remove it"
            )


@jax.jit
def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x.astype(jnp.float32)).all()


def _check_finite(name: str, leaf: Any) -> None:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        raise JaxmxTypeError(
            f"the weight {name} has a shape but no values; for the shapes of the result, "
            "call quantize_params under jax.eval_shape"
        )
    finite = _is_finite(leaf)
    if not isinstance(finite, jax.core.Tracer) and not finite:
        values = np.asarray(leaf).astype(np.float32)
        index = tuple(np.argwhere(~np.isfinite(values))[0].tolist())
        found = "NaN" if np.isnan(values[index]) else "infinity"
        raise JaxmxValueError(
            f"the weight {name} holds {found} at index {index}; repair it, or leave it dense "
            f"with rules={{{name!r}: None}}"
        )


def _calibrate(measured: Calibration, batches: Iterable[Any], arguments: int) -> None:
    count = 0
    for count, batch in enumerate(batches, 1):
        if not isinstance(batch, tuple | list) or len(batch) != arguments:
            found = type(batch).__name__
            found += f" of {len(batch)}" if isinstance(batch, tuple | list) else ""
            raise JaxmxTypeError(
                f"calibration item {count} ({found}) must be a tuple of fn's {arguments} "
                "arguments after params; write one argument as (x,)"
            )
        measured.add(batch)
    if not count:
        raise JaxmxValueError("calibration is empty; give at least one tuple of arguments")


def _tensor_scale(values: Any, format: Format) -> Any:
    """The one that `quantize` would give the whole weight, if the format has one."""
    if format.scale != "e4m3":
        return None
    amax, tiny = np.float32(max(values.max(), -values.min())), np.finfo(np.float32).tiny
    largest = np.float32(E4M3.largest * format.element.largest)
    return np.float32(1) if amax < tiny else max(amax / largest, tiny)


def _in_pieces(leaf: Any, format: Format, axis: int, scale: str | None) -> MXTensor:
    """`quantize`, a few rows at a time. A traced or sharded weight is left to the compiler."""
    is_traced = isinstance(leaf, jax.core.Tracer)
    is_sharded = isinstance(leaf, jax.Array) and not is_traced and len(leaf.devices()) > 1
    if is_traced or is_sharded or leaf.size <= ELEMENTS_AT_ONCE:
        return _quantize(leaf, format.name, axis, scale)
    along = int(axis == -leaf.ndim)  # the leaves' first axis
    count, tensor_scale = leaf.shape[along], _tensor_scale(leaf, format)
    step, pieces = max(ELEMENTS_AT_ONCE * count // leaf.size, 1), []
    for start in range(0, count, step):
        rows = leaf[*[slice(None)] * along, start : start + step]
        piece = _quantize(rows, format.name, axis, scale, tensor_scale=tensor_scale)
        pieces.append(jax.block_until_ready(piece))
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *pieces)


def _with_gptq(
    measured: Calibration,
    name: str,
    leaf: Any,
    format: Format,
    axis: int,
    scale: str | None,
    row_factors: bool,
) -> MXTensor:
    values = np.moveaxis(np.asarray(leaf, np.float32), axis, -1)
    *rows, length = values.shape
    values = values.reshape(-1, length)
    tensor_scale = _tensor_scale(values, format) or np.float32(1)
    codes = np.empty(values.shape, np.uint8)
    scales = np.empty((len(values), format.blocks(length)), np.uint8)
    factors = np.empty(len(values), np.float32)
    rule = get_scale_rule(scale, format)
    for group, hessian in measured.hessians(name, len(values), length, format):
        codes[group], scales[group], factors[group] = gptq.quantize_rows(
            values[group], hessian, format, rule, tensor_scale, row_factors
        )
    tensor = MXTensor.from_parts(
        codes.reshape(*rows, -1), scales.reshape(*rows, -1), format.name, factors.reshape(rows)
    )
    return dataclasses.replace(tensor, axis_from_end=axis)
