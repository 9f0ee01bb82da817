import iree.compiler
import iree.runtime
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from iree.compiler import ir

from jaxmx.errors import JaxmxError
from jaxmx.literals import rewrite_mlir

BOTH_WAYS = [
    ("{a = 0x7F800000 : f32}", "{a = +inf : f32}"),
    ("arith.constant 0xFE01:f16", "arith.constant -nan(0x1):f16"),
    ("0x7F // why\r\n : f8E4M3FN", "+nan // why\r\n : f8E4M3FN"),
    ("dense<0xFF80> : tensor<bf16>", "dense<-inf> : tensor<bf16>"),
    ("dense<0xFF80> : vector<[4]x2xbf16>", "dense<-inf> : vector<[4]x2xbf16>"),
    (
        "dense<[[0x7C01, 1.5], // 0x7C00 >\n [-0.0, 0x7E00]]> : tensor<2x2xf16>",
        "dense<[[+snan(0x1), 1.5], // 0x7C00 >\n [-0.0, +qnan]]> : tensor<2x2xf16>",
    ),
    (
        "dense<(0x7F800000,1.0)> : tensor<3xcomplex<f32>>",
        "dense<(+inf,1.0)> : tensor<3xcomplex<f32>>",
    ),
    ("array<f32: 0xFF800000, 2.5>", "array<f32: -inf, 2.5>"),
    ("#complex.number<:f32 0x7F800000, 1.0>", "#complex.number<:f32 +inf, 1.0>"),
    (
        "sparse<[[0, 1], [1, 0]], [0x7C00, 1.0]> : tensor<2x2xf16>",
        "sparse<[[0, 1], [1, 0]], [+inf, 1.0]> : tensor<2x2xf16>",
    ),
    (
        "!t = tensor<2xf16>\n#a = dense<0x7C00> : !t",
        "!t = tensor<2xf16>\n#a = dense<+inf> : !t",
    ),
    ("0x3FFB999999999999999999999999999A : f128", "0.1 : f128"),
]


@pytest.mark.parametrize(("hex", "readable"), BOTH_WAYS)
def test_both_ways(hex, readable):
    assert rewrite_mlir(hex, "readable") == readable
    assert rewrite_mlir(readable) == hex
    assert rewrite_mlir(hex) == hex


@pytest.mark.parametrize(
    ("text", "hex"),
    [
        ("0x1.8p3 : f32", "0x41400000 : f32"),
        ("1e-05 : f32", "0x3727C5AC : f32"),
        (
            "dense<[1, +2.0, - 3.0]> : tensor<3xf16>",
            "dense<[0x3C00, 0x4000, - 3.0]> : tensor<3xf16>",
        ),
        ("1.00048828125000000000000001 : f16", "0x3C01 : f16"),
        ("1.0e400 : f64", "0x7FF0000000000000 : f64"),
        ("{a = -inf, b = 1.5, c = 0x10}", "{a = 0xFFF0000000000000 : f64, b = 1.5, c = 0x10}"),
        ("9.99999974E-6 : f32", "9.99999974E-6 : f32"),
    ],
)
def test_hex_replaces_only_what_mlir_would_reject_or_misread(text, hex):
    assert rewrite_mlir(text, "hex") == hex


def test_readable_shortens_numbers():
    text = "dense<[9.99999974E-6, 1.000000e+00, 0x4B800000]> : tensor<3xf32>"
    assert rewrite_mlir(text, "readable") == "dense<[1.0e-05, 1.0, 16777216.0]> : tensor<3xf32>"


@pytest.mark.parametrize("literals", ["hex", "readable"])
def test_everything_else_is_left_alone(literals):
    text = "\ufeff" + "\r\n".join(
        [
            r'{a = "+inf : f32", b = "é \" 0x7F800000 : f32 \\", c = "dense<1e3> : tensor<f32>"}',
            "// +inf : f32, 0x7F800000 : f32",
            'dense<"0x0000807F"> : tensor<1xf32>, dense_resource<blob1> : tensor<1xf32>',
            "0x7F800000 : i32, dense<[0x7F, 1]> : tensor<2xi8>, array<i64: 0x10, 1>",
            "%1e5 = arith.addf %a-inf, %0#1 : f32",
            "return %x-0x1 : f32",
            "gpu.rotate %0, 1, 32 : f32",
            "func.func @f(%inf: f32, %0: tensor<0xf32>) -> tensor<1x0xf16>",
            "!quant.uniform<i8<-127:127>:f32, 2.000000e+00:1>",
            "affine_map<(d0) -> (d0 -1)>, dense<> : tensor<0xf32>, 0x10 : f32x",
            "!i = i32\n#a = 0x7F800000 : !i",
        ]
    )
    assert rewrite_mlir(text, literals) == text


def test_errors_name_the_line():
    with pytest.raises(JaxmxError, match=r"line 2: cannot read '\+inf' as f4E2M1FN"):
        rewrite_mlir("\ndense<[1.0, +inf]> : tensor<2xf4E2M1FN>")
    with pytest.raises(JaxmxError, match="'hex' or 'readable'"):
        rewrite_mlir("", "decimal")


@pytest.mark.parametrize(
    "piece",
    [
        "dense<",
        "dense<[1.0,",
        '"\\',
        "1",
        "1.",
        "- ",
        "= ",
        "//=",
        "sparse<[",
        "+nan(",
        "!a=",
        "1 :",
    ],
)
def test_unfinished_constructs_do_not_make_the_scan_quadratic(piece):
    # A scan that restarted at each piece would take hours here.
    text = piece * 100_000
    assert rewrite_mlir(text) == text


PIECES = [*'<>[](),:="\\\n ', "dense", "array", "tensor<2x", "f16", "+inf", "0x7C00", "1e9", "//"]


@settings(max_examples=200)
@given(st.data(), st.sampled_from(["hex", "readable"]))
def test_damaged_text_gives_text_or_a_jaxmx_error(data, literals):
    text = data.draw(st.sampled_from([each for pair in BOTH_WAYS for each in pair]))
    at = data.draw(st.integers(0, len(text)))
    text = (
        text[:at] + data.draw(st.sampled_from(PIECES)) + text[at + data.draw(st.integers(0, 3)) :]
    )
    try:
        once = rewrite_mlir(text, literals)
    except JaxmxError:
        return
    assert rewrite_mlir(once, literals) == once


def test_a_module_goes_to_readable_and_back_and_runs():
    bits = [0x7F800000, 0xFF800000, 0x7FC00000, 0xFFC00123, 0x7F800001, 0x3DCCCCCD, 0x15AE43FD]
    module = f"""
    func.func @main() -> tensor<7xf32> {{
      %0 = stablehlo.constant dense<[{", ".join(map(hex, bits))}]> : tensor<7xf32>
      return %0 : tensor<7xf32>
    }}"""
    readable = rewrite_mlir(module, "readable")
    assert "[+inf, -inf, +qnan, -nan(0x123), +snan(0x1), 0.1, 7.038531e-26]" in readable
    with ir.Context():
        with pytest.raises(ir.MLIRError):
            ir.Module.parse(readable)
        assert str(ir.Module.parse(rewrite_mlir(readable))) == str(ir.Module.parse(module))

    vmfb = iree.compiler.compile_str(
        rewrite_mlir(readable), target_backends=["vmvx"], input_type="stablehlo"
    )
    result = iree.runtime.load_vm_flatbuffer(vmfb, driver="local-sync").main()
    assert result.to_host().view(np.uint32).tolist() == bits
