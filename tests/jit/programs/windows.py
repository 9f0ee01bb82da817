"""Convolutions and pools with random windows, strides, padding and dilation."""

import functools
import math

import jax
import numpy as np
from jax import lax
from jax.extend.core import primitives

from tests.jit.agreement import Group

VALUES = 4096
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def random_windows(seed, count):
    """Each program's name holds all that was drawn for it."""
    random, programs = np.random.default_rng(seed), {}
    for number in range(count):
        program, draw = _KINDS[number % len(_KINDS)]
        options = draw(random)
        programs[f"{program.__name__}({options})"] = functools.partial(program, **options)
    # Small whole numbers, so that every sum is exact in any order.
    return Group(lambda: (np.random.default_rng(seed).integers(-4, 5, VALUES, np.int32),), programs)


def _array(values, shape, dtype, skip=0):
    x = values[skip : skip + math.prod(shape)].reshape(shape)
    return (x + 1j * _array(values, shape, "float32", skip + 7) if "c" in dtype else x).astype(
        dtype
    )


def _pick(random, *choices):
    return choices[random.integers(len(choices))]


def _axes(random, rank, *, dilates=True, crops=True):
    """Often with one output, or none, and with input left over."""

    def axis():
        length, window = _pick(random, 1, 2, 3, 4, 5, 7), _pick(random, 1, 2, 3, 3, 4)
        base, spread = (_pick(random, 1, 1, 1, 2, 3) if dilates else 1 for _ in range(2))
        low, high = (_pick(random, 0, 0, 1, 1, 2, 3, -crops) for _ in range(2))
        padded = (length - 1) * base + 1 + low + high
        is_empty = padded <= (window - 1) * spread
        if padded < 1 or (is_empty and random.random() < 0.9):
            return axis()
        return length, window, _pick(random, 1, 2, 2, 3, 5), (low, high), base, spread

    names = ("lengths", "window", "strides", "padding", "base", "spread")
    return dict(zip(names, zip(*(axis() for _ in range(rank)), strict=True), strict=True))


def _with_gradients(f, values, *operands):
    y, backward = jax.vjp(f, *operands)
    return y, backward(_array(values, y.shape, y.dtype.name, 3))


def convolution(
    values, *, lengths, window, strides, padding, base, spread, sizes, groups, layout, dtype
):
    (batch, inputs, outputs), (feature_groups, batch_groups) = sizes, groups
    shapes = [
        (batch * batch_groups, inputs * feature_groups, *lengths),
        (outputs * feature_groups * batch_groups, inputs, *window),
    ]
    x, w = (
        _array(values, [shape[axis] for axis in np.argsort(order)], dtype, skip)
        for skip, (shape, order) in enumerate(zip(shapes, layout, strict=False))
    )
    numbers = lax.ConvDimensionNumbers(*layout)

    def f(x, w):
        return lax.conv_general_dilated(x, w, strides, padding, base, spread, numbers, *groups)

    if dtype in INTEGERS or not jax.eval_shape(f, x, w).size:
        return f(x, w)
    return _with_gradients(f, values, x, w)


def _draw_convolution(random):
    rank = _pick(random, 1, 2, 2, 2, 3)
    first = tuple(range(rank + 2))
    last, kernel = (0, rank + 1, *range(1, rank + 1)), (rank + 1, rank, *range(rank))
    shuffled = tuple(tuple(random.permutation(rank + 2).tolist()) for _ in range(3))
    return _axes(random, rank, dilates=rank < 3) | {
        "sizes": tuple(_pick(random, 1, 2) for _ in range(3)),
        "groups": _pick(random, (1, 1), (1, 1), (2, 1), (1, 2)),
        "layout": _pick(random, (first,) * 3, (last, kernel, last), shuffled),
        "dtype": _pick(random, *["float32"] * 4, "bfloat16", "complex64", "int32", "uint8"),
    }


def pool(values, *, lengths, window, strides, padding, base, spread, operation, dtype):
    x = _array(values, lengths, dtype)
    limits = (-np.inf, np.inf)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype).min, np.iinfo(dtype).max
    start = np.array({"add": 0, "mul": 1, "max": limits[0], "min": limits[1]}[operation], dtype)
    combine = getattr(lax, operation)
    return lax.reduce_window(x, start, combine, window, strides, padding, base, spread)


def _draw_pool(random):
    dtype = _pick(random, "float32", "float32", "float16", "complex64", "int8", "uint16")
    operations = ("add",) if dtype == "complex64" else ("add", "max", "min", "mul")
    operation = _pick(random, *operations[: 3 if dtype == "float16" else 4])
    return _axes(random, _pick(random, 1, 2, 3)) | {"operation": operation, "dtype": dtype}


def pool_gradient(values, *, lengths, window, strides, padding, base, spread, select, dtype):
    x = _array(values, lengths, dtype)
    pooled = lax.reduce_window_shape_tuple(lengths, window, strides, padding)
    return primitives.select_and_scatter_add_p.bind(
        _array(values, pooled, dtype, 5),
        x,
        select_prim=getattr(lax, f"{select}_p"),
        window_dimensions=window,
        window_strides=strides,
        padding=padding,
    )


def _draw_pool_gradient(random):
    return _axes(random, _pick(random, 1, 2, 3), dilates=False, crops=False) | {
        "select": _pick(random, "ge", "le"),
        "dtype": _pick(random, "float32", "bfloat16", "bool", *INTEGERS),
    }


_KINDS = [
    (convolution, _draw_convolution),
    (pool, _draw_pool),
    (pool, _draw_pool),
    (pool_gradient, _draw_pool_gradient),
]
