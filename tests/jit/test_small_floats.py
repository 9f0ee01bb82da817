"""Floats of 8 bits and fewer under jaxmx.jit, against ml_dtypes and jax.jit."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from jaxmx.cli import main
from tests import reference
from tests.jit.agreement import as_users_have_it

NAMES = "e4m3fn e5m2 e8m0fnu e3m4 e4m3 e4m3fnuz e4m3b11fnuz e5m2fnuz"
TYPES = [*(jnp.dtype(f"float8_{name}") for name in NAMES.split()), jnp.dtype("float4_e2m1fn")]
E4M3, E5M2, E8M0, *_, E2M1 = TYPES
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered in")


def every_code(dtype):
    return np.arange(2 ** jax.dtypes.itemsize_bits(dtype)).astype(np.uint8).view(dtype)


def around_every_tie():
    """Each f32 with five bits of mantissa, and its two neighbours."""
    bits = np.arange(1 << 14, dtype=np.uint32) << 18
    return np.concatenate([bits - 1, bits, bits + 1]).view(np.float32)


def assert_same_bits(found, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        a, b = (np.asarray(x).view(f"u{x.dtype.itemsize}") for x in (a, b))
        np.testing.assert_array_equal(a, b, str(path))


def assert_same_values(found, expected):
    for (path, a), b in zip(
        jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        np.testing.assert_array_equal(*(np.asarray(x).astype(float) for x in (a, b)), str(path))


def check_casts(target, values):
    def casts(values, arrays):
        return [values.astype(dtype) for dtype in TYPES], [x.astype("float32") for x in arrays]

    arrays = list(map(every_code, TYPES))
    narrowed, widened = jaxmx.jit(casts, target=target)(values, list(map(jnp.asarray, arrays)))
    assert_same_bits(narrowed, jax.jit(casts)(values, [])[0])
    assert_same_bits(widened, [x.astype(np.float32) for x in arrays])


def test_casts_to_and_from_f32():
    check_casts("cpu", around_every_tie())


def test_casts_to_and_from_other_types():
    def casts(sources, x):
        narrowed = [source.astype(E5M2) for source in sources]
        return narrowed, [x.astype(dtype) for dtype in ("bfloat16", "float16", "int8", E4M3)]

    halves, ties = np.arange(1 << 16).astype(np.uint16), around_every_tie()[1 << 14 : 1 << 15]
    doubles = np.outer(ties.astype(np.float64), [1 - 1e-12, 1, 1 + 1e-12])
    sources = [halves.view(jnp.bfloat16), halves.view(np.float16), doubles, halves.view(np.int16)]
    with jax.enable_x64(True):
        found, expected = (jit(casts)(sources, every_code(E5M2)) for jit in (jaxmx.jit, jax.jit))
    assert_same_bits(found[0], [source.astype(E5M2) for source in sources])
    assert_same_values(found[1], expected[1])


def moves(x, i):
    def step(carry, row):
        return lax.cond(i[0] > 0, lambda: row, lambda: carry), carry

    return {
        "transpose": x.T.reshape(4, -1)[::-1],
        "select": jnp.where(jnp.arange(16) > i[0], x, 1.5),
        "join": jnp.pad(jnp.concatenate([x[:2], every_code(x.dtype)[None, -16:]]), 1),
        "gather": jnp.take(x, i, axis=0),
        "scatter": x.at[i].set(x[0]),
        "scan": lax.scan(step, x[3], x),
        "pairs": lax.bitcast_convert_type(x.reshape(-1, 2), jnp.uint16),
    }


def arithmetic(x, i):
    small = x[3:5]
    return {
        "add": x + x.T,
        "compare": x < x.T,
        "sort": jnp.sort(x[::-8, 2:6], axis=0),
        "max": (
            x.max(1),
            lax.reduce(small, np.zeros((), x.dtype), lambda a, b: lax.max(b, a), [0]),
        ),
        "dot": (
            jnp.dot(small, small.T, preferred_element_type=jnp.float32),
            small[:, :1] @ small[:1],
        ),
        "scatter": x.at[i].add(2),
        "next": lax.nextafter(x, x.T),
        "gradient": jax.grad(lambda y: (y.astype(x.dtype).astype(y.dtype) * y).sum())(i / 3),
    }


def check_operations(target, function, compare):
    x, i = every_code(E4M3).reshape(16, 16), np.int32([2, 40, 5])
    with as_users_have_it():
        compare(jaxmx.jit(function, target=target)(x, i), jax.jit(function)(x, i))


def test_moves_keep_every_bit():
    check_operations("cpu", moves, assert_same_bits)


def test_arithmetic_rounds_each_result():
    check_operations("cpu", arithmetic, assert_same_values)


def test_closures_donation_and_packed_nibbles():
    table = jnp.asarray(np.tile(every_code(E2M1), 64))

    @jaxmx.jit(donate_argnums=0)
    def update(x, data):
        nibbles = lax.bitcast_convert_type(data, E2M1)
        return x.at[:16].set(table[:16]), nibbles, lax.bitcast_convert_type(nibbles, jnp.uint8)

    x, data = jnp.zeros(256, E2M1), np.uint8([0x21, 0xF7])
    for _ in range(3):
        x, nibbles, again = update(x, data)
    assert_same_bits(x, np.concatenate([every_code(E2M1), np.zeros(240, E2M1)]))
    assert_same_values([nibbles, again], [np.array([[0.5, 1], [6, -6]], E2M1), data])


def test_an_export_on_the_command_line(tmp_path, capsys):
    folder, saved = str(tmp_path / "model"), str(tmp_path / "y.npy")
    w, x = np.array([0.5, 3], E2M1), np.array([1.5, 448], E4M3)
    jaxmx.export(lambda w, x: (w.astype(E4M3) * x).astype(E5M2), x, params=w, path=folder)
    assert_same_values(jaxmx.load(folder)(x), np.array([0.75, np.nan], E5M2))
    for words in (["run", "--input", "2xf8E4M3FN=-2,4"], ["inspect"]):
        with contextlib.suppress(SystemExit):
            main([*words, folder])
    printed = capsys.readouterr().out
    assert "2xf8E5M2=-1.0,12.0" in printed and "--input=2xui8" in printed
    with contextlib.suppress(SystemExit):
        main(["run", folder, "--input", "2xfloat8_e4m3fn=1", "--output", saved])
    np.testing.assert_array_equal(np.load(saved), np.float32([0.5, 3]), strict=True)


def scaled_operand(shape, axis, block, elements=E4M3, scales=E8M0):
    """Elements, scales and their exact product."""
    rng = np.random.default_rng(sum(shape))
    x = (2 * rng.standard_normal(shape)).astype(elements)
    counts = [size // block if i == axis else size for i, size in enumerate(shape)]
    s = np.exp2(rng.uniform(-4, 4, counts)).astype(scales)
    return x, s, x.astype(float) * s.astype(float).repeat(block, axis)


def check_scaled_matmul(target, elements, scales, block, kernel):
    (a, a_scales, left), (b, b_scales, right) = (
        scaled_operand((2, rows, 64), 2, block, elements, scales) for rows in (3, 5)
    )
    compiled = (
        jaxmx.jit(jax.nn.scaled_matmul, target=target).lower(a, b, a_scales, b_scales).compile()
    )
    assert f"matmul_{kernel}_{kernel}_2x3x5x64".encode() in compiled.vmfb
    found = np.asarray(compiled(a, b, a_scales, b_scales))
    reference.assert_dot(found, left, right, (((2,), (2,)), ((0,), (0,))))


def test_scaled_matmul_takes_the_packed_kernel():
    check_scaled_matmul("cpu", E2M1, E4M3, 32, "nvfp4")


def test_scaled_dot():
    a, a_scales, left = scaled_operand((1, 64), 1, 32)
    b, b_scales, right = scaled_operand((64, 5), 0, 32, E2M1)
    odd, odd_scales, products = scaled_operand((64, 5), 0, 8, jnp.bfloat16, jnp.bfloat16)

    def dots(a, a_scales):
        f32 = {"lhs_scale": a_scales, "preferred_element_type": jnp.float32}
        return (
            lax.scaled_dot(a, b, rhs_scale=b_scales, **f32),
            lax.scaled_dot(a, odd, rhs_scale=odd_scales, **f32),
            lax.scaled_dot(a[:, :40], b[:40]),
        )

    compiled = jaxmx.jit(dots, target="cpu").lower(a, a_scales).compile()
    assert b"matmul_mxfp8_e4m3_mxfp4_1x1x5x64" in compiled.vmfb
    packed, mixed, unscaled = compiled(a, a_scales)
    reference.assert_dot(packed, left, right)
    reference.assert_dot(mixed, left, products)
    assert_same_bits(
        unscaled, (a[:, :40].astype(float) @ b[:40].astype(float)).astype(jnp.bfloat16)
    )
