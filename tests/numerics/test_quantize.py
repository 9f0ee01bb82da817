"""Shapes, input types, stochastic rounding and bad arguments."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as hnp

import jaxmx
from jaxmx import codec
from jaxmx.array_codec import OPS
from tests import reference
from tests.reference import FORMATS, RULES, SPECS

LAYOUTS = [
    ("mxfp4", (784, 3), 0, np.float32),
    ("mxfp4", (1,), 0, np.float64),
    ("mxfp4", (3, 0), 1, np.float32),
    ("nvfp4", (17, 2), 0, ml_dtypes.bfloat16),
    ("nvfp4", (0, 3), 0, np.float32),
    ("mxfp6_e2m3", (2, 1, 33, 2), -2, np.float16),
    ("mxfp6_e3m2", (0, 40), 1, np.float32),
    ("mxfp8_e4m3", (5, 1), 1, ml_dtypes.bfloat16),
    ("mxfp8_e5m2", (31, 1, 2), -3, np.float64),
    ("mxint8", (3, 16), 1, np.float16),
]


def test_any_axis_rank_length_and_float_type(run, normal):
    def round_trips(arrays):
        tensors = [jaxmx.quantize(x, c[0], c[2]) for x, c in zip(arrays, LAYOUTS, strict=True)]
        return [(t, jaxmx.dequantize(t)) for t in tensors]

    arrays = [normal(*shape).astype(dtype) for _, shape, _, dtype in LAYOUTS]
    arrays[-1] *= np.float16(2**-16)  # subnormal in f16
    results = run(round_trips, arrays)
    for x, (format, shape, axis, _), (t, values) in zip(arrays, LAYOUTS, results, strict=True):
        assert (t.shape, t.axis % len(shape), t.format) == (shape, axis % len(shape), format)
        np.testing.assert_array_equal(
            reference.values(t), reference.fake_quantize(x, format, axis=axis)
        )
        reference.assert_ulps(values, reference.values(t), 2 if format == "nvfp4" else 0)


@pytest.mark.parametrize(
    ("format", "rule"), [("mxfp8_e5m2", "even"), ("mxint8", "ceil"), ("nvfp4", "floor")]
)
@settings(max_examples=100)
@given(x=hnp.arrays(np.float32, 40))
def test_any_floats(x, format, rule):
    t = jaxmx.quantize(x, format, 0, rule)
    np.testing.assert_array_equal(reference.values(t), reference.fake_quantize(x, format, rule, 0))


def test_f64_rounds_to_f32_first():
    x = np.array([6, 0.25 + 1e-12, 1e-300])
    assert jaxmx.dequantize(jaxmx.quantize(x, "mxfp4")).tolist() == [6, 0, 0]
    assert np.isnan(jaxmx.dequantize(jaxmx.quantize(x * 1e40, "mxfp4"))).all()


def test_lists_and_any_byte_order_or_strides(normal):
    x = normal(4, 32)
    for same in (x.tolist(), x.astype(">f4"), x.astype(">f8"), np.asfortranarray(x)):
        t = jaxmx.quantize(same, "MXFP4")
        np.testing.assert_array_equal(reference.values(t), reference.fake_quantize(x, "mxfp4"))


def test_a_cast_in_the_same_program_keeps_its_rounding(run, normal):
    def f(x):
        t = jaxmx.fold_scale(jaxmx.quantize(x, "mxint8"), 1.1)
        return [
            (
                jaxmx.quantize(x.astype(dtype), "mxint8"),
                jaxmx.dequantize(t, dtype).astype(jnp.float32),
                jaxmx.round_bf16(x.astype(dtype)),
                jaxmx.matmul(x.astype(dtype), jnp.eye(64, dtype=dtype)),
            )
            for dtype in (jnp.bfloat16, jnp.float16)
        ]

    x = normal(32, 64)
    scaled = (reference.fake_quantize(x, "mxint8") * np.float32(1.1)).astype(np.float32)
    for dtype, results in zip((ml_dtypes.bfloat16, np.float16), run(f, x), strict=True):
        t, narrowed, rounded, product = results
        expected = reference.fake_quantize(x.astype(dtype), "mxint8")
        assert (expected != reference.fake_quantize(x, "mxint8")).any()
        np.testing.assert_array_equal(reference.values(t), expected)
        reference.assert_same_bits(narrowed, scaled.astype(dtype))
        reference.assert_same_bits(rounded, reference.round_bf16(x.astype(dtype)))
        reference.assert_same_bits(product, reference.round_bf16(x.astype(dtype)))


def stochastic(x, key):
    return [jaxmx.quantize(x, format, scale="rceil", key=key) for format in FORMATS]


def test_stochastic_rounding_is_unbiased_and_the_same_on_every_path(run, normal):
    rows = 1024
    row = normal(32) * np.float32(2.0) ** np.resize(np.float32([0, 0, -3, -9]), 32)
    row[[0, 16, 1, 2]] = [3.25, -3.25, 0, 1]
    x, key = np.tile(row, (rows, 1)), jax.random.key(0)
    for t, on_xla in zip(run(stochastic, x, key), jax.jit(stochastic)(x, key), strict=True):
        np.testing.assert_array_equal(t.codes, on_xla.codes)
        nearest = reference.quantize(x, t.format, "rceil")
        np.testing.assert_array_equal(t.scales, nearest.scales)
        unit = reference.scale_values(nearest.scales[0], t.format) * nearest.factor[0]
        unit = np.repeat(unit, SPECS[t.format].block)
        grid = np.unique(reference.element_values(t.format))
        exact = np.clip(row / unit, -SPECS[t.format].largest, SPECS[t.format].largest)
        low = grid[np.searchsorted(grid, exact, "right") - 1]
        high = grid[np.searchsorted(grid, exact)]
        found = reference.element_values(t.format)[reference.parts(t).elements]
        assert ((found == low) | (found == high)).all()
        deviation = np.sqrt((exact - low) * (high - exact) / rows)
        assert (abs(found.mean(0) - exact) <= 4.5 * deviation + (high - low) / rows).all()


def test_stochastic_rounding_under_rceil_never_clips(run, normal):
    """So its mean is the input, whatever a block's largest value is."""
    row, key = normal(32), jax.random.key(0)
    x = row * np.exp2(np.linspace(-3, 0, 1024, dtype=np.float32))[:, None]
    for t in run(stochastic, x, key):
        _, scales, format, factor = reference.parts(t)
        unit = reference.scale_values(scales, format) * factor[:, None]
        amax = abs(reference.in_blocks(x, format)).max(-1)
        reach = SPECS[format].largest * unit / amax
        assert (reach >= 1 - 1e-6).all() and (reach <= (1.125 if format == "nvfp4" else 2)).all()
        misses = reference.values(t) - x
        assert (abs(misses.mean(0)) <= 4.5 * misses.std(0) / np.sqrt(len(x))).all()


def test_the_key_decides_the_rounding(normal):
    x = normal(4, 32)
    keys = (jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(1))
    new, old, other = (jaxmx.quantize(x, "mxfp4", key=key).codes for key in keys)
    assert (new == old).all() and (new != other).any()


def test_fake_quantize_keeps_the_type_and_takes_quantizes_arguments(run, normal):
    def f(x):
        return [
            jaxmx.fake_quantize(x, "mxfp6_e3m2", 0, "even"),
            jaxmx.fake_quantize(x.astype(jnp.bfloat16), "mxfp4"),
            jaxmx.fake_quantize(x, "nvfp4", tensor_scale=x[0, 0] * 0 + 0.25),
        ]

    x = normal(40, 33)
    plain, narrow, scaled = run(f, x)
    reference.assert_same_bits(plain, reference.fake_quantize(x, "mxfp6_e3m2", "even", 0))
    expected = reference.fake_quantize(x.astype(ml_dtypes.bfloat16), "mxfp4")
    assert narrow.dtype == jnp.bfloat16
    np.testing.assert_array_equal(np.asarray(narrow, np.float64), expected)
    expected = reference.decode(*reference.quantize(x, "nvfp4", tensor_scale=0.25))
    reference.assert_same_bits(scaled, expected)


def test_a_traced_tensor_scale_that_is_unusable_gives_nan():
    f = jax.jit(lambda scale: jaxmx.fake_quantize(np.ones(4), "nvfp4", tensor_scale=scale))
    assert all(np.isnan(f(scale)).all() for scale in (0.0, -1.0, np.inf, np.nan))


def test_the_codecs_division_is_correctly_rounded(run):
    rng = np.random.default_rng(0)
    a, b = (2 ** rng.uniform(-40, 40, (2, 1 << 16))).astype(np.float32)
    found = run(lambda a, b: codec.divide(OPS, a, b), *jnp.asarray(np.stack([a, b]).view("i4")))
    np.testing.assert_array_equal(np.asarray(found).view(np.float32), a / b)


@pytest.mark.parametrize(
    ("format", "bits"), list(zip(FORMATS, [8.25, 8.25, 6.25, 6.25, 4.25, 8.25, 4.5], strict=True))
)
def test_tensors_are_really_packed(format, bits):
    x = jax.ShapeDtypeStruct((4096, 4096), np.float32)
    t = jax.eval_shape(lambda x: jaxmx.quantize(x, format), x)
    assert t.nbytes == sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(t))
    assert bits <= t.nbytes * 8 / 4096**2 <= bits * 1.01


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"format": "fp4"}, ValueError, "'fp4'.*" + ", ".join(FORMATS)),
        ({"scale": "round"}, ValueError, "'round'.*" + ", ".join(RULES)),
        ({"axis": 2}, ValueError, r"axis 2 .* x.*\(4, 32\)"),
        ({"axis": -3}, ValueError, r"axis -3 .* x.*\(4, 32\)"),
        ({"axis": (0, 1)}, TypeError, "axis must be"),
        ({"x": 1.0}, ValueError, r"x, which has shape \(\)"),
        ({"x": np.ones((4, 32), np.int32)}, TypeError, r"x has dtype int32 .*\(4, 32\)"),
        ({"x": np.ones(4, bool)}, TypeError, "x has dtype bool"),
        ({"x": np.ones(4, np.complex64)}, TypeError, "x has dtype complex64"),
        ({"key": 0}, TypeError, "key must be one PRNG key"),
        ({"tensor_scale": 2}, ValueError, "for nvfp4, not mxfp4"),
        ({"format": "nvfp4", "tensor_scale": 0}, ValueError, "tensor_scale must be a positive"),
        ({"format": "nvfp4", "tensor_scale": np.ones(4)}, ValueError, r"tensor_scale .*\(4,\)"),
    ],
)
@pytest.mark.parametrize("function", [jaxmx.quantize, jaxmx.fake_quantize])
def test_bad_arguments(function, arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        function(**{"x": np.ones((4, 32), np.float32), "format": "mxfp4", **arguments})
    assert isinstance(caught.value, jaxmx.JaxmxError)


def test_a_tensor_and_an_array_are_not_mixed_up(normal):
    t = jaxmx.quantize(normal(4, 32), "mxfp4")
    with pytest.raises(TypeError, match="x is already an MXTensor"):
        jaxmx.quantize(t, "mxfp4")
    with pytest.raises(TypeError, match="t must be an MXTensor, not ndarray"):
        jaxmx.dequantize(normal(4, 32))
    with pytest.raises(TypeError, match="dtype must be a float type, not int8"):
        jaxmx.dequantize(t, jnp.int8)
