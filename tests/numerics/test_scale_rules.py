"""Every format under every scale rule, on every path. All data has one shape: one compilation."""

import functools

import gfloat
import gfloat.formats
import numpy as np
import pytest

import jaxmx
from tests import reference
from tests.reference import FORMATS, MX_FORMATS, RULES, SPECS

SHAPE = (164, 256)
CASES = [(format, rule) for format in MX_FORMATS for rule in RULES]
CASES += [("nvfp4", "floor"), ("nvfp4", "mse")]
F32_MAX = np.finfo(np.float32).max


def quantize_every_way(x):
    tensors = {case: jaxmx.quantize(x, case[0], scale=case[1]) for case in CASES}
    tensors["nvfp4", "block"] = jaxmx.quantize(x, "nvfp4", tensor_scale=1)
    return tensors


def dequantize_each(tensors):
    return [jaxmx.dequantize(t) for t in tensors]


def filled(rows):
    x = np.zeros(SHAPE, np.float32)
    x[: len(rows), : np.shape(rows)[1]] = rows
    return x


def values_of(run, tensors, rule="floor"):
    picked = [tensors.get((format, rule), tensors[format, "floor"]) for format in FORMATS]
    return dict(zip(FORMATS, run(dequantize_each, picked), strict=True))


def neighbours(x):
    x = np.asarray(x, np.float32)
    return np.concatenate([np.nextafter(x, np.float32(0)), x, np.nextafter(x, np.float32(np.inf))])


@functools.cache
def sample(kind):
    rng = np.random.default_rng(1)
    count = np.prod(SHAPE) // 32
    x = rng.standard_normal((count, 32))
    if kind == "moderate":
        x *= 2.0 ** rng.integers(-20, 4, (count, 1))
        x[::5] = np.round(x[::5] * 8) / 8  # ties
        x[1::5] *= 2.0 ** rng.integers(-24, 1, x[1::5].shape)
    elif kind == "tiny":
        x *= 2.0 ** rng.integers(-152, -100, (count, 1))
    elif kind == "any bits":
        x = rng.integers(0, 1 << 32, x.shape, np.uint32).view(np.float32)
    elif kind == "steps":  # each amax is on, or next to, a step of some rule in some format
        steps = [1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 255 / 128]
        powers = 2.0 ** np.array([-128, -127, -126, -120, -111, -1, 0, 6, 29, 127])
        amax = np.resize([*neighbours(np.outer(steps, powers).ravel()), F32_MAX], (count, 1))
        x = rng.uniform(-1, 1, x.shape) * amax
        x[np.arange(count), rng.integers(32, size=count)] = amax[:, 0] * rng.choice([-1, 1], count)
    x = x.astype(np.float32)
    x[rng.random(x.shape) < 0.05] = 0
    x[:2] = [[0.0], [-0.0]]
    x[2:5, 7] = [np.nan, np.inf, -np.inf]
    return x.reshape(SHAPE)


@functools.cache
def expected_parts(kind, format, rule):
    return reference.quantize(sample(kind), format, rule, 1 if rule == "block" else None)


def squared_error(parts, x):
    with np.errstate(invalid="ignore"):
        return reference.in_blocks((reference.decode(*parts) - x) ** 2, parts.format).sum(-1)


@pytest.mark.parametrize("kind", ["moderate", "tiny", "any bits", "steps"])
def test_codes_scales_and_values_are_the_references(run, kind):
    x = sample(kind)
    tensors = run(quantize_every_way, x)
    for (format, rule), t in tensors.items():
        found, expected = reference.parts(t), expected_parts(kind, format, rule)
        np.testing.assert_array_equal(found.factor, expected.factor, f"{format} {rule}")
        same = found.scales == expected.scales
        if rule == "mse":  # an f32 sum may settle a near tie the other way
            errors = [squared_error(parts, x)[~same] for parts in (found, expected)]
            np.testing.assert_allclose(*errors, rtol=1e-5, err_msg=format)
            assert (errors[0] != errors[1]).all() or format == "nvfp4", "a tie goes to floor"
        else:
            assert same.all(), (format, rule)
        codes = [reference.in_blocks(parts.elements, format)[same] for parts in (found, expected)]
        np.testing.assert_array_equal(*codes, f"{format} {rule}")
    for format, values in values_of(run, tensors, "ceil").items():
        if format == "nvfp4":
            reference.assert_ulps(values, reference.values(tensors[format, "floor"]), 2)
        else:
            reference.assert_same_bits(values, reference.values(tensors[format, "ceil"]))


def test_the_outside_vectors(run, shared_data):
    vectors = dict(np.load(shared_data / "vectors.npz"))
    tensors = run(quantize_every_way, np.concatenate([vectors["x"], vectors["x_edge"]]))
    for rule in RULES[:4]:
        values = values_of(run, tensors, rule)
        for format in MX_FORMATS if rule == "floor" else MX_FORMATS[:-1]:
            scales, expected = (
                np.concatenate([vectors.pop(f"{e}{format}.{rule}.{part}") for e in ("", "edge.")])
                for part in ("scales", "values")
            )
            np.testing.assert_array_equal(tensors[format, rule].scales, scales)
            reference.assert_same_bits(values[format], expected)

    tensors = run(quantize_every_way, filled(vectors["x_nvfp4"]))
    assert (tensors["nvfp4", "floor"].factor == vectors.pop("nvfp4.tensor.tensor_scale")).all()
    for name, rule in (("tensor", "floor"), ("block", "block")):
        scales = np.asarray(tensors["nvfp4", rule].scales)
        np.testing.assert_array_equal(scales[:128], vectors.pop(f"nvfp4.{name}.scales"))
        values = np.asarray(values_of(run, tensors, rule)["nvfp4"])
        reference.assert_same_bits(values[:128], vectors.pop(f"nvfp4.{name}.values"))
    assert set(vectors) == {"x", "x_edge", "x_nvfp4", "x_kind", "x_edge_kind"}


def gfloat_format(format):
    element = {"mxfp4": "e2m1", "nvfp4": "e2m1", "mxint8": "int8"}.get(format, format[-4:])
    return getattr(gfloat.formats, f"format_info_ocp_{element}")


def gfloat_values(format):
    codes = range(1 << SPECS[format].bits)
    return np.array([gfloat.decode_float(gfloat_format(format), code).fval for code in codes])


@pytest.mark.parametrize("format", FORMATS)
def test_every_midpoint_and_its_neighbours_encode_as_gfloat_says(run, format):
    spec = SPECS[format]
    grid = np.unique([v for v in gfloat_values(format) if 0 <= v < np.inf])
    points = np.concatenate([grid, neighbours((grid[1:] + grid[:-1]) / 2)]).astype(np.float32)
    # Every 16th value is the largest element, which makes each block's scale 1.
    blocks = np.full((np.prod(SHAPE) // 16, 16), spec.largest, np.float32)
    blocks[:, 1:] = np.resize([points, -points], blocks[:, 1:].shape)
    x = blocks.reshape(SHAPE)
    t = run(quantize_every_way, x)[format, "block" if format == "nvfp4" else "floor"]
    found = reference.parts(t)
    assert (reference.scale_values(found.scales, format) == 1).all()
    expected = {v: gfloat.round_float(gfloat_format(format), v) for v in np.unique(x).tolist()}
    np.testing.assert_array_equal(
        gfloat_values(format)[found.elements], np.vectorize(expected.get)(x)
    )


def test_every_code_under_every_scale_decodes_as_gfloat_says(run):
    def tensor(format, scale_bytes):
        elements = np.resize(np.arange(1 << SPECS[format].bits).astype(np.uint8), SHAPE)
        scales = np.repeat(scale_bytes[:, None], SHAPE[1] // SPECS[format].block, axis=1)
        return jaxmx.MXTensor.from_parts(elements, scales, format)

    e8m0 = [gfloat.decode_float(gfloat.formats.format_info_ocp_e8m0, b).fval for b in range(256)]
    for scale_bytes in np.resize(np.arange(256).astype(np.uint8), (2, SHAPE[0])):
        found = run(dequantize_each, [tensor(format, scale_bytes) for format in FORMATS])
        for format, values in zip(FORMATS, found, strict=True):
            scale = gfloat_values("mxfp8_e4m3") if format == "nvfp4" else np.array(e8m0)
            expected = np.resize(gfloat_values(format), SHAPE) * scale[scale_bytes, None]
            reference.assert_same_bits(values, expected)
        if scale_bytes[0] == 0:
            assert np.asarray(found[1])[0, 0x7B] == 57344 * 2.0**-127


def test_values_that_other_libraries_got_wrong(run):
    x = np.zeros((3, 8), np.float32)
    x[0, 0], x[1, 0] = 957, np.nextafter(np.float32(128), np.float32(0))
    x[2] = [6, 0, 0.24, 0.25, 0.75, 0.99, 1.2, 1.3]
    tensors = run(quantize_every_way, filled(x))
    floor, rceil = values_of(run, tensors), values_of(run, tensors, "rceil")
    assert (floor["mxfp8_e4m3"][0, 0], rceil["mxfp8_e4m3"][0, 0]) == (896, 960)
    assert (tensors["mxfp8_e5m2", "floor"].scales[1, 0], floor["mxfp8_e5m2"][1, 0]) == (118, 112)
    assert floor["mxfp4"][2, :8].tolist() == [6, 0, 0, 0, 1, 1, 1, 1.5]
    for (format, _), t in tensors.items():
        assert not np.asarray(t.codes)[3:].any(), "a zero is code 0 under any scale"
        assert (np.asarray(t.scales)[3:] == (8 if format == "nvfp4" else 0)).all()
