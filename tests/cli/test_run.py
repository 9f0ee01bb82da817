"""run, bench and inspect."""

import io
import json
import shutil
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis.extra import numpy as numpy_strategies

import jaxmx
from jaxmx.cli import arrays
from jaxmx.exports.tensors import TYPE_NAMES

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "model"
    entries = {
        "same": (lambda _, x: x, (X[0],)),
        "main": (lambda _, x: x + 1, (X,)),
        "two": (lambda _, n, h: (n + 1, h * 2), (np.int8(0), X[0].astype(jnp.bfloat16))),
    }
    params = {"w": jaxmx.quantize(np.ones((4, 1024), np.float32), "mxfp4"), "[b]\x1b": X}
    jaxmx.export(entries, params=params, path=path)
    return path


@pytest.mark.parametrize(
    ("given", "printed"),
    [
        ("+inf,0x1.8p3,-qnan", "+inf,12.0,-qnan"),
        ("[+snan(0x1) 0x7F800000 0.1]", "+snan(0x1),+inf,0.1"),
        ("-0", "-0.0,-0.0,-0.0"),
    ],
)
def test_literals_go_in_and_come_out(cli, folder, given, printed):
    assert (
        cli("run", folder, "--entry", "same", "--input", f"3xf32={given}") == f"3xf32={printed}\n"
    )


@pytest.mark.parametrize("x", [X, np.asfortranarray(X), X.astype(">f4"), X.astype(float)])
def test_npy_files_as_people_have_them(cli, folder, x):
    np.save("entrée 1.npy", x)
    printed = cli("run", folder, "--input", "@entrée 1.npy", "--target", "CPU")
    assert printed == "2x3xf32=1.0,2.0,3.0,4.0,5.0,6.0\n"


def test_several_inputs_and_outputs(cli, folder):
    np.save("n.npy", np.int64(-5))
    inputs = ["run", folder, "--entry", "two", "--input", "@n.npy", "--input", "3xbf16=1,2,0.25"]
    cli(*inputs, "-o", "m.npy", "-o", "@h.npy")
    assert np.load("m.npy") == -4 and np.load("h.npy").tolist() == [2, 4, 0.5]
    assert "gives 2 results" in cli.error(*inputs, "-o", "m.npy")
    np.save("n.npy", np.int64(128))
    assert "128, which does not fit int8" in cli.error(*inputs)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy(X.T), "is 3x2xf32, but the module takes 2x3xf32"),
        (npy(X.astype(np.uint8)), "is 2x3xui8"),
        (npy(X)[:-1], "truncated"),
        (npy(X).replace(b"(2, 3), }" + b" " * 12, b"(2, 3000000000000), }"), "truncated"),
        (npy(X.astype(object)), "pickled"),
        (npy(X.astype(str)), "save plain numbers"),
        (b"1,2,3", "not a .npy file"),
        (b"", "not a .npy file"),
    ],
    ids=range(8),
)
def test_a_bad_npy_file(cli, folder, data, message):
    Path("x.npy").write_bytes(data)
    assert message in cli.error("run", folder, "--input", "@x.npy")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "main takes --input 2x3xf32=..."),
        (["--input", "3xf32=1"], "is 3xf32, but the module takes 2x3xf32"),
        (["--input", "2x3xf32=1,2"], "has 2 values"),
        (["--input", "2x3xf32=inf"], "sign"),
        (["--entry", "two", "--input", "i8=300", "--input", "3xbf16=0"], "'300', which is no i8"),
        (["--entry", "absent"], "same, main, two"),
        (["--target", "sm_86"], "no module for sm_86"),
        (["--input", "2x3xf32=1", "--output", "notes.txt"], "holds something other"),
        (["--input", "2x3xf32=1", "--output", "notes.txt/y.npy"], "cannot write"),
    ],
)
def test_mistakes_get_one_line(cli, folder, options, message):
    Path("notes.txt").write_text("mine")
    assert message in cli.error("run", folder, *options)
    assert Path("notes.txt").read_text() == "mine"


@pytest.mark.parametrize("command", ["run", "bench", "inspect"])
def test_a_damaged_export_gets_one_line(cli, folder, command):
    shutil.copytree(folder, "copy")
    Path("copy/params.irpa").write_bytes(b"IRPA")
    assert "params.irpa is truncated" in cli.error(command, "copy")


def test_bench_times_every_entry(cli, folder):
    entries = json.loads(cli("bench", folder, "--seconds", 0, "--json"))["entries"]
    assert list(entries) == ["same", "main", "two"]
    assert all(0 < e["fastest"] <= e["median"] <= e["slowest"] for e in entries.values())
    _, row = cli("bench", folder, "--seconds", 0, "--input", "2x3xf32=1").splitlines()
    assert row.split()[:3] == ["main", "cpu", "3"]


def test_inspect_an_export(cli, folder):
    found = json.loads(cli("inspect", folder, "--json"))
    assert found["entries"]["two"]["signature"] == "(i8, 3xbf16) -> (i8, 3xbf16)"
    # Four bits a weight, a byte for 32 of them, and an f32 for each row of 1024.
    assert found["types"]["mxfp4"]["bits_per_weight"] == 4 + 8 / 32 + 32 / 1024
    assert found["total"]["elements"] == 4096 + 6
    text = cli("inspect", folder)
    assert "main(2x3xf32) -> (2x3xf32)" in text and "4.28" in text and "[b]\\x1b" in text


def test_inspect_a_checkpoint(cli):
    metadata = {"limit": -np.inf, "epsilon": np.float32(1e-5), "tokens": list(range(1000))}
    jaxmx.save_checkpoint("c.safetensors", {"w": X}, metadata=metadata)
    text = cli("inspect", "c.safetensors")
    assert "-inf" in text and jaxmx.literals.format_float(0x3727C5AC, "f32") in text
    assert "... 1,000 in all" in text
    found = json.loads(cli("inspect", ".", "--json"), parse_constant=pytest.fail)
    assert found["metadata"]["limit"] == "-inf" and found["tensors"][0]["shape"] == [2, 3]
    assert "No such file" in cli.error("inspect", "absent")


@hypothesis.settings(max_examples=150)
@hypothesis.given(
    st.sampled_from(sorted(TYPE_NAMES)),
    numpy_strategies.array_shapes(min_dims=0, min_side=0, max_side=2),
    st.binary(min_size=128, max_size=128),
)
def test_what_is_printed_reads_back_bit_for_bit(type, shape, data):
    data = bytes(byte % 2 for byte in data) if type == "bool" else data
    array = np.ndarray(shape, jnp.dtype(type), data)
    parsed = arrays.parse_input(arrays.format_array(array), array)
    assert (parsed.shape, parsed.dtype, parsed.tobytes()) == (shape, array.dtype, array.tobytes())


def damaged(data, replacements):
    def splice(start, length, new):
        return data[:start] + new + data[start + length :]

    return st.builds(splice, st.integers(0, len(data)), st.integers(0, 4), replacements)


@pytest.mark.filterwarnings("ignore")  # NumPy's, about odd headers
def test_any_damage_to_an_input_is_our_error(tmp_path):
    @hypothesis.settings(max_examples=400)
    @hypothesis.given(
        damaged(npy(X), st.binary(max_size=4)), damaged("2x3xf32=1,2,3,4,5,6", st.text(max_size=4))
    )
    def attempt(data, text):
        (tmp_path / "x.npy").write_bytes(data)
        for given in (f"@{tmp_path / 'x.npy'}", text):
            try:
                assert arrays.parse_input(given, jax.typeof(X)).shape == X.shape
            except jaxmx.JaxmxError as error:
                assert "\n" not in str(error)

    attempt()
