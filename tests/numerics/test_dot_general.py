import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmx
from jaxmx import MXTensor
from tests import reference
from tests.reference import FORMATS


def operand(x, kind, axis=-1):
    """An array of this type, or a tensor of this format whose rows have different factors."""
    if kind not in FORMATS:
        return x.astype(getattr(ml_dtypes, kind, kind))
    parts = reference.quantize(np.moveaxis(x, axis, -1), kind)
    factor = parts.factor * np.resize(np.float32([1, -1.25, 0.3]), parts.factor.shape)
    order = list(range(x.ndim - 1))
    order.insert(axis % x.ndim, x.ndim - 1)
    return MXTensor.from_parts(*parts._replace(factor=factor)).transpose(order)


# Each side is a shape, a kind and a block axis. Then come the contracted and the batch axes.
CASES = [
    ((3, 40), "float32", 0, (40, 5), "mxfp4", 0, ((1,), (0,)), ((), ())),
    ((40, 3), "mxint8", 0, (5, 40), "bfloat16", 0, ((0,), (1,)), ((), ())),
    ((3, 40), "mxfp8_e4m3", 1, (40, 5), "nvfp4", 0, ((1,), (0,)), ((), ())),
    ((40,), "mxfp6_e2m3", 0, (40,), "mxfp6_e2m3", 0, ((0,), (0,)), ((), ())),
    ((3, 2, 33, 4), "mxfp6_e3m2", 2, (33, 4, 5, 3), "mxfp4", 0, ((2,), (0,)), ((3, 0), (1, 3))),
    ((2, 33, 3, 4), "mxfp8_e5m2", 1, (5, 3, 2, 33), "float16", 0, ((1,), (3,)), ((2,), (1,))),
    ((4, 2, 3, 5), "float32", 0, (5, 6, 4, 2), "bfloat16", 0, ((3, 0), (0, 2)), ((1,), (3,))),
    # These MX operands contract more, or less, than their block axis.
    ((3, 2, 33), "float32", 0, (33, 5, 2), "mxfp4", 0, ((1, 2), (2, 0)), ((), ())),
    ((3, 4), "float32", 0, (4, 40), "nvfp4", 1, ((1,), (0,)), ((), ())),
    ((33, 4), "mxint8", 0, (4, 33), "mxint8", 0, ((1,), (0,)), ((0,), (1,))),
    ((3,), "mxfp4", 0, (2, 2), "float32", 0, ((), ()), ((), ())),
    ((), "float32", 0, (), "float32", 0, ((), ()), ((), ())),
    # Empty axes.
    ((3, 0), "float32", 0, (0, 5), "mxfp4", 0, ((1,), (0,)), ((), ())),
    ((0, 32), "float32", 0, (32, 5), "mxfp4", 0, ((1,), (0,)), ((), ())),
    ((3, 0), "float32", 0, (0, 5), "float32", 0, ((1,), (0,)), ((), ())),
]


def operands_of(case, normal):
    return [operand(normal(*shape), kind, axis) for shape, kind, axis in (case[:3], case[3:6])]


def test_dimension_numbers_and_pairings(run, normal):
    def f(pairs):
        return [jaxmx.dot_general(*pair, c[6:]) for pair, c in zip(pairs, CASES, strict=True)]

    pairs = [operands_of(case, normal) for case in CASES]
    for found, pair, case in zip(run(f, pairs), pairs, CASES, strict=True):
        reference.assert_dot(found, *pair, case[6:])


def test_every_pairing_of_formats(normal):
    operands = [operand(normal(3, 40), kind) for kind in (*FORMATS, "float32")]
    numbers = (((1,), (1,)), ((), ()))
    table = jax.jit(lambda xs: [[jaxmx.dot_general(a, b, numbers) for b in xs] for a in xs])
    for a, row in zip(operands, table(operands), strict=True):
        for b, found in zip(operands, row, strict=True):
            reference.assert_dot(found, a, b, numbers)


@st.composite
def dots(draw):
    sizes = st.lists(st.sampled_from([1, 2, 3]), max_size=2)
    batch, contracted = draw(sizes), draw(st.sampled_from([[33], [33], [5, 2], []]))
    sides, places = [], []
    for _ in "ab":
        shape = contracted + batch + draw(sizes)
        order = draw(st.permutations(range(len(shape))))
        place = np.argsort(order).tolist()
        kind = draw(st.sampled_from(["float32", "mxfp4", "nvfp4"])) if shape else "float32"
        axis = draw(st.sampled_from([*place[:1] * 4, *place] or [0]))
        sides += [tuple(shape[i] for i in order), kind, axis]
        places.append(place)
    count = len(contracted)
    return *sides, [p[:count] for p in places], [p[count : count + len(batch)] for p in places]


@settings(max_examples=12)
@given(dots())
def test_any_dot_and_its_gradients(case):
    rng = np.random.default_rng(0)
    a, b = operands_of(case, lambda *shape: np.asarray(rng.standard_normal(shape), np.float32))
    numbers = case[6:]
    expected, _ = reference.dot_general(a, b, numbers)
    cotangent = np.asarray(rng.standard_normal(expected.shape), np.float32)

    @jax.jit
    def f(a, b):
        y, pull_back = jax.vjp(lambda a, b: jaxmx.dot_general(a, b, numbers), a, b)
        gradients = zip((a, b), pull_back(cotangent), strict=True)
        return y, [None if isinstance(x, MXTensor) else gradient for x, gradient in gradients]

    y, gradients = f(a, b)
    reference.assert_dot(y, a, b, numbers)
    # A gradient is right if it gives the right derivative along a random direction.
    for place, gradient in enumerate(gradients):
        if gradient is not None:
            pair = [reference.as_multiplied(x, ()) for x in (a, b)]
            pair[place] = direction = np.asarray(rng.standard_normal(gradient.shape))
            rounded = reference.round_bf16(cotangent)
            slope = (reference.contract(*pair, numbers) * rounded).sum()
            size = (reference.contract(*map(abs, pair), numbers) * abs(rounded)).sum()
            assert abs((np.asarray(gradient) * direction).sum() - slope) <= 1e-6 * size


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((33,), (33,)),
        ((33,), (2, 33, 4)),
        ((2, 3, 33), (33,)),
        ((2, 1, 3, 33), (5, 33, 4)),
        ((1, 3, 33), (2, 5, 33, 4)),
        ((2, 1, 3, 33), (2, 1, 33, 1)),
    ],
)
def test_matmul_broadcasts_as_numpy_does(normal, a_shape, b_shape):
    a = operand(normal(*a_shape), "mxint8")
    b = operand(normal(*b_shape), "mxfp4", max(len(b_shape) - 2, 0))
    x = normal(*a_shape)
    products = jax.jit(lambda x, a, b: (a @ b, x @ b))(x, a, b)
    for found, left in zip(products, (reference.values(a), reference.round_bf16(x)), strict=True):
        right = reference.values(b)
        reference.assert_within(found, left @ right, 37 * 2.0**-24 * (abs(left) @ abs(right)))


def test_the_operator_takes_numpy_and_jax_arrays_on_either_side(normal):
    x, t = normal(32, 32), operand(normal(32, 32), "mxfp4")
    for array in (x, jnp.asarray(x)):
        reference.assert_dot(array @ t.T, x, t.T)
        reference.assert_dot(t @ array, t, x)


def test_each_layer_is_the_linear_map_of_its_rounded_operands(run, normal):
    def f(x, layers):
        hidden = jaxmx.linear(x, *layers[0])
        return hidden, jaxmx.linear(hidden, *layers[1])

    def unobserved(x, layers):
        return f(x, layers)[1]

    x = normal(8, 50)
    layers = [(normal(50, 24), normal(24)), (normal(24, 10), normal(10))]
    hidden, y = map(np.asarray, run(f, x, layers))
    np.testing.assert_array_equal(run(unobserved, x, layers), y)
    for given_, (w, b), found in zip((x, hidden), layers, (hidden, y), strict=True):
        product, slack = reference.dot_general(given_, w, (((1,), (0,)), ((), ())))
        slack += 2.0**-24 * abs(b)
        reference.assert_within(found, product + b, slack)
        for skipped in (given_ @ reference.round_bf16(w), reference.round_bf16(given_) @ w):
            assert (abs(skipped - product) > 10 * slack).mean() > 0.8


def test_nan_scales_nan_codes_and_the_smallest_scale(run):
    def tensor(format, code, scale):
        elements, scales = np.full((3, 64), 2, np.uint8), np.full((3, 2), 127, np.uint8)
        elements[1, 32:], scales[1, 1] = code, scale
        return MXTensor.from_parts(elements, scales, format).T

    tensors = [
        tensor("mxfp4", 0, 255),
        tensor("mxfp8_e4m3", 0x7F, 127),
        tensor("mxfp8_e5m2", 0x7B, 0),
        tensor("mxfp8_e5m2", 0xFC, 127),
    ]
    x = np.float32([[2.0**-40] * 32 + [2.0**100] * 32])
    results = run(lambda x, tensors: [x @ t for t in tensors], x, tensors)
    for found, t in zip(results, tensors, strict=True):
        reference.assert_dot(found, x, t)
    np.testing.assert_array_equal(
        [y[0, 1] for y in results], [np.nan, np.nan, 32 * 57344 * 2.0**-27, -np.inf]
    )


def test_xla_cannot_fold_a_transpose_into_the_dot(normal):
    """Its CPU backend has no bf16 dot for a transposed lhs, at sizes that it gives to a library."""

    def f(x, w, stack):
        across = jaxmx.dot_general(w, stack, (((0,), (2,)), ((), ())))
        return jaxmx.matmul(x, w).T, jaxmx.matmul(w.T, x.T), across

    x, w, stack = normal(32, 64), normal(64, 32), normal(4, 8, 64)
    after, before, across = jax.jit(f)(x, w, stack)
    reference.assert_dot(after, w.T, x.T)
    reference.assert_dot(before, w.T, x.T)
    reference.assert_dot(across, w, stack, (((0,), (2,)), ((), ())))


def test_the_callers_matmul_precision_changes_nothing(normal):
    a, b = normal(2, 9, 9)
    with jax.default_matmul_precision("highest"):
        reference.assert_dot(jaxmx.matmul(a, b), a, b)


A, B = np.ones((3, 4), np.float32), np.ones((5, 6), np.float32)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jaxmx.matmul(A, B), ValueError, r"contracted .* a .*\[4\].* b .*\[5\]"),
        (lambda: A @ jaxmx.quantize(B, "mxfp4", 0), ValueError, r"a .*\(3, 4\).* b .*\(5, 6\)"),
        (lambda: jaxmx.matmul(A, 2.0), ValueError, "b is a scalar"),
        (lambda: jaxmx.matmul(A.astype(int), A.T), TypeError, r"a has dtype int64 .*\(3, 4\)"),
        (lambda: jaxmx.matmul(np.ones((2, 1, 1)), np.ones((3, 1, 1))), ValueError, "broadcast"),
        (lambda: jaxmx.dot_general(A, B, (((), ()), ((0,), (0,)))), ValueError, "batch sizes"),
        (lambda: jaxmx.dot_general(A, B, (((2,), (0,)), ((), ()))), ValueError, "a has shape"),
        (lambda: jaxmx.dot_general(A, A, (((0,), (0,)), ((0,), (0,)))), ValueError, "distinct"),
        (lambda: jaxmx.dot_general(A, B, (1, 0)), TypeError, "dimension_numbers must be"),
        (lambda: jaxmx.linear(A, B), ValueError, r"w has shape \(5, 6\).*\(3, 4\)"),
        (lambda: jaxmx.linear(A, A.T, np.ones(4)), ValueError, r"b has shape \(4,\).*\(3, 3\)"),
    ],
)
def test_bad_operands(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        call()
    assert isinstance(caught.value, jaxmx.JaxmxError)
