import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jaxmx
from jaxmx import MXTensor, packing
from jaxmx.formats import get_format
from tests import reference
from tests.reference import FORMATS, SPECS

PARTS = reference.quantize(np.random.default_rng(0).standard_normal((2, 3, 4, 35)), "mxfp4")
PARTS = PARTS._replace(factor=np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4))
T, VALUES = MXTensor.from_parts(*PARTS), reference.decode(*PARTS)


@pytest.mark.parametrize("format", FORMATS)
def test_the_stored_bit_order(format):
    spec, rng = SPECS[format], np.random.default_rng(0)
    elements = rng.integers(0, 1 << spec.bits, (3, 2, spec.block), np.uint8)
    codes = packing.pack(elements, get_format(format))
    np.testing.assert_array_equal(reference.unpack(codes, format), elements.reshape(3, -1))
    np.testing.assert_array_equal(packing.unpack(codes, get_format(format)), elements)


def test_attributes():
    t = T.transpose(0, 3, 1, 2)
    assert (t.shape, t.ndim, t.axis, t.dtype, len(t)) == ((2, 35, 3, 4), 4, -3, np.float32, 2)
    assert t.nbytes == 24 * (32 + 2 + 4)
    assert repr(t) == "MXTensor(mxfp4, shape=(2, 35, 3, 4), axis=-3)"
    assert [leaf.dtype for leaf in jax.tree.leaves(t)] == [np.uint8, np.uint8, np.uint32]
    np.testing.assert_array_equal(t.factor, PARTS.factor, strict=True)
    assert "\n" not in repr(jax.tree.map(lambda leaf: None, t))
    assert [row.shape for row in t] == [(35, 3, 4)] * 2


def test_from_parts_traced_or_not():
    traced = jax.jit(lambda e, s, f: MXTensor.from_parts(e, s, "mxfp4", f))
    for t in (T, traced(PARTS.elements, PARTS.scales, PARTS.factor)):
        np.testing.assert_array_equal(reference.values(t), VALUES)
    assert (MXTensor.from_parts(*PARTS[:3]).factor == 1).all()
    assert (MXTensor.from_parts(*PARTS[:3], 2.5).factor == 2.5).all()


def test_from_parts_does_not_alias_its_arguments():
    parts = [np.ones((64, 64), np.uint8), np.ones((64, 2), np.uint8), np.ones(64, np.float32)]
    t = MXTensor.from_parts(*parts[:2], "mxint8", parts[2])
    for part in parts:
        part[...] = 0
    assert (reference.values(t) == 2.0**-132).all()


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"elements": PARTS.elements.astype(int)}, TypeError, "elements must be uint8, not int64"),
        ({"elements": PARTS.elements | 16}, ValueError, "mxfp4 codes are below 16"),
        ({"elements": np.uint8(1)}, ValueError, "elements is a scalar"),
        ({"scales": PARTS.scales[..., :1]}, ValueError, r"scales .* need \(2, 3, 4, 2\)"),
        ({"factor": np.ones(5)}, ValueError, r"factor has shape \(5,\)"),
        ({"format": "int4"}, ValueError, "unknown format"),
    ],
)
def test_from_parts_checks(change, kind, message):
    with pytest.raises(kind, match=message):
        MXTensor.from_parts(*PARTS._replace(**change))


@pytest.mark.parametrize("format", FORMATS)
def test_to_and_from_the_operands_of_scaled_dot(normal, format):
    parts = reference.quantize(normal(3, 64), format)._replace(factor=np.float32([1, 2, 3]))
    t, expected = MXTensor.from_parts(*parts).T, reference.decode(*parts).T
    operands = jax.jit(MXTensor.to_scaled)(t)
    elements, scales, factor = (np.asarray(x).astype(float) for x in operands)
    np.testing.assert_array_equal(
        elements * scales.repeat(SPECS[format].block, 0) * factor, expected
    )
    if format != "mxint8":
        again = jax.jit(MXTensor.from_scaled)(*operands)
        assert (again.format, again.axis) == ("mxfp8_e4m3" if "fp6" in format else format, -2)
        np.testing.assert_array_equal(reference.values(again), expected)


def test_operands_that_do_not_convert():
    elements, scales = np.ones((2, 64), jnp.float8_e5m2), np.ones((2, 2), jnp.float8_e8m0fnu)
    assert (reference.values(MXTensor.from_scaled(elements, scales, 3)) == 3).all()
    for arguments, message in [
        ((elements, np.ones((2, 2), np.float32)), "no format has elements of float8_e5m2 under"),
        ((elements, scales[:, :1]), "a scale for every 32 elements"),
        ((elements, scales, np.ones(2)), "one entry along axis -1"),
    ]:
        with pytest.raises(jaxmx.JaxmxError, match=message):
            MXTensor.from_scaled(*arguments)
    with pytest.raises(jaxmx.JaxmxError, match="partial block"):
        T.to_scaled()


@given(st.permutations(range(4)), st.permutations(range(-4, 0)))
def test_transpose(first, second):
    t = T.transpose(first).transpose(*second).T
    expected = VALUES.transpose(first).transpose(second).T
    assert t.shape == expected.shape
    np.testing.assert_array_equal(reference.values(t), expected)


def test_transposing_a_matrix_moves_no_data():
    t = T[0, 0]
    assert t.T.codes is t.codes and t.transpose(np.array([1, 0])).shape == (35, 4)
    with pytest.raises(ValueError, match="no permutation"):
        t.transpose(0, 0)


@st.composite
def indices(draw):
    """Where the block axis goes, and an index that takes the whole of it."""
    axis = draw(st.integers(0, 3))
    entries = []
    for size in (2, 3, 4):
        arrays = hnp.arrays(int, st.sampled_from([(2,), (3, 1)]), elements=st.integers(-size, 1))
        kinds = st.integers(-size, size - 1), st.slices(size), arrays, st.just([1, 0])
        entries.append(draw(st.one_of(kinds)))
    entries.insert(axis, slice(None))
    for extra in draw(st.sampled_from([(), (None,), (...,), (None, ...)])):
        entries.insert(draw(st.integers(0, len(entries))), extra)
    return axis, tuple(entries)


@settings(max_examples=40)
@given(indices())
@example((3, 1))
@example((3, []))
@example((0, (..., 1)))
@example((1, (..., None)))
@example((0, (slice(None), [0, 1], ..., [1, 2], 0)))
@example((2, np.array([[True, False, True], [False, False, True]])))
@example((0, (slice(0, 35), np.array([True, False]), slice(None), [0])))
def test_indexing_rows_stays_packed_and_follows_numpy(case):
    axis, index = case
    order = [0, 1, 2]
    order.insert(axis, 3)
    t, expected = jax.jit(lambda t: t.transpose(order)[index])(T), VALUES.transpose(order)[index]
    assert isinstance(t, MXTensor) and t.shape == expected.shape
    np.testing.assert_array_equal(reference.values(t), expected)


@pytest.mark.parametrize("index", [34, slice(3, 9), slice(None, None, -1), ([0, 33], 1, [2, 0])])
def test_indexing_the_block_axis_gives_values(index):
    reference.assert_same_bits(T.T[index], VALUES.T[index])


def test_a_traced_index_looks_rows_up(run):
    ids = np.int32([[3, 0], [1, 1]])
    found = run(lambda t, ids: jaxmx.dequantize(t[ids]), T[1, 2], ids)
    reference.assert_same_bits(found, VALUES[1, 2][ids])


@pytest.mark.parametrize("index", [2, -3, [0, 2], (0, np.array([3])), (0,) * 5, (..., 35)])
def test_an_index_out_of_range(index):
    with pytest.raises(IndexError, match=r"out of range|too many"):
        T[index]


def test_copies_and_pickles():
    for t in (copy.copy(T.T), copy.deepcopy(T.T), pickle.loads(pickle.dumps(T.T))):
        np.testing.assert_array_equal(reference.values(t), VALUES.T)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, jax.jit(jnp.asarray)])
def test_it_is_never_silently_an_array(convert):
    with pytest.raises(TypeError, match=r"jaxmx\.dequantize"):
        convert(T)


@pytest.mark.parametrize("change", [lambda x: x[..., :1], lambda x: x > 0, lambda x: x.T])
def test_leaves_that_do_not_belong_together_are_refused(change):
    broken = jax.tree.map(change, T)
    for use in (jaxmx.dequantize, lambda t: jaxmx.fold_scale(t, 2)):
        with pytest.raises(ValueError, match="do not belong together"):
            use(broken)
