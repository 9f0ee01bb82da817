import dataclasses
import json
import os
import tracemalloc

import equinox as eqx
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import optax
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmx
from jaxmx.checkpoints import describe_checkpoint
from tests.checkpoints.helpers import (
    ELEMENTS,
    FIXTURES,
    assert_same_bits,
    random_tensor,
    read_header,
    refused,
    values_of,
    write_header,
)
from tests.frameworks import import_nnx


@pytest.fixture
def path(tmp_path):
    return tmp_path / "modèle été" / "my weights.safetensors"


def test_every_format_keeps_its_bits_factor_axis_and_padding(path):
    tree = {name: random_tensor(name, (3, 40), [1.5, -0.25, np.nan]).T for name in ELEMENTS}
    tree |= {"vector": random_tensor("mxfp4", (32,)), "empty": random_tensor("mxfp4", (0, 32))}
    jaxmx.save_checkpoint(path, tree)
    assert_same_bits(jaxmx.load_checkpoint(path), tree)


def test_every_dtype_keeps_its_bits_even_without_x64(path):
    names = ["int64", "uint64", "float64", "complex64", "complex128", "float16", "int8", "uint16"]
    names += ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float8_e3m4", "float8_e5m2fnuz"]
    data = np.random.default_rng(0).bytes(48)
    tree = {name: np.frombuffer(data, getattr(ml_dtypes, name, name)) for name in names}
    tree |= {"int4": np.array([[-8, 7, 1]], ml_dtypes.int4), "bool": np.array([True, False])}
    tree |= {"scalar": np.float32(2), "empty": np.zeros((2, 0), np.float32)}
    tree |= {"strided": np.arange(12, dtype=np.int32).reshape(3, 4).T[::2]}
    jaxmx.save_checkpoint(path, tree)
    assert_same_bits(jaxmx.load_checkpoint(path), tree)


def test_big_endian_arrays_keep_their_values(path):
    jaxmx.save_checkpoint(path, np.array([1.5, -2], ">f4"))
    assert jaxmx.load_checkpoint(path)["value"].tolist() == [1.5, -2]


def test_keys(path):
    tree = {"one": jax.random.key(1), "many": jax.random.split(jax.random.key(2, impl="rbg"), 3)}
    jaxmx.save_checkpoint(path, tree)
    assert_same_bits(jaxmx.load_checkpoint(path), tree)
    assert_same_bits(jaxmx.load_checkpoint(path, like=jax.eval_shape(lambda: tree)), tree)


def test_the_safetensors_package_reads_it(path):
    bias, t = np.arange(3, dtype=np.float32), random_tensor("mxfp4", (3, 32), 1.5)
    jaxmx.save_checkpoint(path, {"layers": [{"b": bias, "w": t}]}, metadata={"note": "été"})
    stored = safetensors.numpy.load_file(path)
    np.testing.assert_array_equal(stored["layers.0.b"], bias)
    np.testing.assert_array_equal(stored["layers.0.w.codes"], t.codes)
    np.testing.assert_array_equal(stored["layers.0.w.scales"], t.scales)
    assert stored["layers.0.w.factor"].tolist() == [1.5] * 3

    # The package orders and spaces a file in its own way, and that changes nothing.
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["note"] == "été"
    safetensors.numpy.save_file(stored, path, metadata)
    assert_same_bits(jaxmx.load_checkpoint(path), {"layers.0.b": bias, "layers.0.w": t})


def test_version_1_stays_readable():
    path = FIXTURES / "version1.safetensors"
    loaded = jaxmx.load_checkpoint(path)
    row = np.resize([0, 0.5, -1, 1.5, -2, 3, 4], 40)
    for format in ELEMENTS:
        assert (loaded[format].format, loaded[format].axis) == (format, -2)
        np.testing.assert_array_equal(values_of(loaded[format]), np.outer(row, [1.5, -0.25]))
    assert loaded["dense.bias"].dtype == jnp.bfloat16
    assert loaded["dense.bias"].tolist() == [1, -2]
    assert (loaded["dense.nibbles"].dtype, loaded["dense.nibbles"].tolist()) == (jnp.int4, [-8, 7])
    assert jax.random.key_data(loaded["key"]).tolist() == [0, 7]
    assert jaxmx.read_metadata(path) == {"name": "fixture", "layers": [1, 2], "count": 3}


def test_metadata_keeps_its_types(path):
    metadata = {"text": "3", "step": 3, "config": {"sizes": [1.5, None]}, "wide": np.uint64(5)}
    jaxmx.save_checkpoint(path, {}, metadata=metadata)
    assert repr(sorted(jaxmx.read_metadata(path).items())) == repr(sorted(metadata.items()))
    assert jaxmx.load_checkpoint(path) == {}


def test_like_may_be_abstract_and_dense(path):
    dense = {"w": jnp.ones((64, 3)), "b": jnp.ones(3, jnp.bfloat16)}
    tree = ({**dense, "w": random_tensor("mxfp4", (3, 64)).T}, optax.adam(0.1).init(dense))
    jaxmx.save_checkpoint(path, tree)
    for like in (tree, (dense, tree[1])):
        assert_same_bits(jaxmx.load_checkpoint(path, like=like), tree)
        assert_same_bits(jaxmx.load_checkpoint(path, like=jax.eval_shape(lambda x: x, like)), tree)
    assert_same_bits(jaxmx.load_checkpoint(path, like=[dense]), [tree[0]])


def test_like_restores_python_numbers_and_keeps_static_leaves(path):
    jaxmx.save_checkpoint(path, {"step": 2**40 + 1, "rate": 0.1, "done": True, "f": np.tanh})
    loaded = jaxmx.load_checkpoint(path, like={"step": 0, "rate": 0.0, "done": False, "f": abs})
    assert loaded == {"step": 2**40 + 1, "rate": 0.1, "done": True, "f": abs}
    assert type(loaded["step"]) is int


def test_an_equinox_model(path):
    model = eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))
    jaxmx.save_checkpoint(path, model)
    like = eqx.filter_eval_shape(eqx.nn.MLP, 2, 2, 2, 1, key=jax.random.key(1))
    assert eqx.tree_equal(jaxmx.load_checkpoint(path, like=like), model)


def test_an_nnx_state(path):
    nnx = import_nnx()
    state = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    jaxmx.save_checkpoint(path, state)
    assert_same_bits(jaxmx.load_checkpoint(path, like=jax.eval_shape(lambda: state)), state)


def test_like_places_tensors_on_its_mesh(path):
    tree = {"w": random_tensor("mxfp4", (4, 32)).T, "x": np.ones((32, 4), np.float32)}
    jaxmx.save_checkpoint(path, tree)
    sharding = NamedSharding(Mesh(jax.devices(), "d"), P(None, "d"))
    like = dict.fromkeys(tree, jax.ShapeDtypeStruct((32, 4), jnp.float32, sharding=sharding))
    loaded = jaxmx.load_checkpoint(path, like=like)
    jaxmx.save_checkpoint(path, loaded)
    for result in (loaded, jaxmx.load_checkpoint(path, like=loaded)):
        assert_same_bits(result, tree)
        assert result["x"].sharding == sharding
        assert result["w"].codes.addressable_shards[0].data.shape == (2, 16)
    assert_same_bits(jaxmx.load_checkpoint(path, like=tree), tree)


def test_like_that_does_not_fit(path):
    jaxmx.save_checkpoint(path, {"weight": np.ones((2, 3))})
    with refused("`like` has 'weights'.*nearest name is 'weight'"):
        jaxmx.load_checkpoint(path, like={"weights": np.ones((2, 3))})
    with refused(r"'weight' has shape \(3, 2\) in `like`, but \(2, 3\)"):
        jaxmx.load_checkpoint(path, like={"weight": np.ones((3, 2))})
    with refused("'weight' is key<fry> in `like`"):
        jaxmx.load_checkpoint(path, like={"weight": jax.random.key(0)})


def test_what_cannot_be_saved(path):
    x, t = np.ones(1), random_tensor("mxfp4", (32,))
    with refused("both named 'a.b'"):
        jaxmx.save_checkpoint(path, {"a.b": x, "a": {"b": x}})
    with refused("'w.codes' is taken twice"):
        jaxmx.save_checkpoint(path, {"w": t, "w.codes": x})
    with refused("'s' is <U1"):
        jaxmx.save_checkpoint(path, {"s": np.array(["a"])})
    with refused("'w' is a ShapeDtypeStruct", TypeError):
        jaxmx.save_checkpoint(path, {"w": jax.eval_shape(lambda: t)})
    with refused("outside jit", TypeError):
        jax.eval_shape(lambda x: jaxmx.save_checkpoint(path, x), x)
    with refused("holds no arrays", TypeError):
        jaxmx.save_checkpoint(path, object())
    with refused("'jaxmx' is reserved"):
        jaxmx.save_checkpoint(path, x, metadata={"jaxmx": "1"})
    with refused("metadata 'f' must be made of", TypeError):
        jaxmx.save_checkpoint(path, x, metadata={"f": abs})
    with refused("layout 'mlx'; choose from jaxmx, gguf, compressed-tensors"):
        jaxmx.save_checkpoint(path, x, layout="mlx")
    assert not path.exists()


def test_an_output_path_that_holds_something_else(tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("keep me")
    for taken in (notes, tmp_path):
        with refused("it exists and is", FileExistsError):
            jaxmx.save_checkpoint(taken, np.ones(1))
    with refused("cannot write", OSError):
        jaxmx.save_checkpoint(notes / "below", np.ones(1))
    assert notes.read_text() == "keep me"


@pytest.mark.parametrize("layout", ["jaxmx", "gguf", "compressed-tensors"])
def test_a_full_disk_leaves_the_previous_file_whole(path, layout, monkeypatch):
    def no_space(descriptor):
        raise OSError(28, "No space left on device")

    jaxmx.save_checkpoint(path, np.ones(2), layout)
    monkeypatch.setattr(os, "fsync", no_space)
    with refused("cannot write .*No space left", OSError):
        jaxmx.save_checkpoint(path, np.zeros(2), layout)
    assert jaxmx.load_checkpoint(path)["value"].tolist() == [1, 1]
    assert list(path.parent.iterdir()) == [path]


def test_any_changed_byte_of_data_is_noticed(path):
    jaxmx.save_checkpoint(path, {"w": random_tensor("mxfp4", (1, 32)), "b": np.ones(1)})
    header, data = read_header(path)
    for at in range(len(data)):
        write_header(path, header, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with refused("cannot read .*checksum does not match"):
            jaxmx.load_checkpoint(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2, "tensors": None}, "version 2.*upgrade jaxmx"),
        ({"version": "1"}, "record is damaged"),
        ({"crc32": {"gone": "0"}}, "'gone' is missing"),
        ({"tensors": {"w": {"format": "mxfp4", "shape": [2, 64], "axis": -1}}}, "do not make"),
        ({"tensors": {"w": {"format": "nvfp4", "shape": [2, 32], "axis": -1}}}, "do not make"),
        ({"tensors": {"w": {"format": "mxfp4", "shape": [2, 32.0], "axis": -1}}}, "damaged"),
        ({"tensors": {"w": {"format": "mxfp4", "shape": [2, 32], "axis": -3}}}, "damaged"),
        ({"tensors": {"w": {"format": "mxfp2", "shape": [2, 32], "axis": -1}}}, "unknown format"),
        ({"tensors": {"w.codes": {"key": "threefry2x32"}}}, "do not make"),
        ({"tensors": {"w.codes": {"key": "unheard of"}}}, "damaged"),
        ({"tensors": {"w.codes": {"key": ""}}}, "damaged"),
        ({"tensors": {"w.codes": {"dtype": "object"}}}, "damaged"),
    ],
)
def test_a_newer_or_inconsistent_record(path, change, message):
    jaxmx.save_checkpoint(path, {"w": random_tensor("mxfp4", (2, 32))})
    header, data = read_header(path)
    header["__metadata__"]["jaxmx"] = json.dumps(
        json.loads(header["__metadata__"]["jaxmx"]) | change
    )
    with refused(message):
        jaxmx.load_checkpoint(write_header(path, header, data))


def test_describe(path):
    tree = {"w": random_tensor("nvfp4", (2, 20)).T, "b": np.ones(2), "k": jax.random.key(0)}
    jaxmx.save_checkpoint(path, tree, metadata={"n": np.int8(1)})
    assert json.loads(json.dumps(describe_checkpoint(path))) == [
        "jaxmx",
        [["b", [2], "float64", 16], ["k", [], "key<threefry2x32>", 8], ["w", [20, 2], "nvfp4", 44]],
        {"n": 1},
    ]


def test_loading_neither_compiles_nor_copies(path, caplog):
    tree = {f"w{rows}": random_tensor("mxfp4", (rows, 32)) for rows in range(1, 20)}
    jaxmx.save_checkpoint(path, tree | {"big": np.ones(1 << 22, np.float32)})
    tracemalloc.start()
    try:
        with jax.log_compiles():
            loaded = jax.block_until_ready(jaxmx.load_checkpoint(path))
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert not caplog.records
    # NumPy's memory is traced and XLA's is not, so what is still held is what JAX uses in place.
    assert loaded["big"].nbytes <= held <= peak < 1.1 * loaded["big"].nbytes


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_tensor_keeps_the_type_that_it_stands_for(tmp_path, dtype):
    t = dataclasses.replace(jaxmx.quantize(np.ones((2, 32)), "mxfp4"), dtype_name=dtype)
    jaxmx.save_checkpoint(tmp_path / "model.safetensors", {"w": t})
    loaded = jaxmx.load_checkpoint(tmp_path / "model.safetensors")["w"]
    assert loaded.dtype == jnp.dtype(dtype)
    assert jax.tree.structure(loaded) == jax.tree.structure(t)
