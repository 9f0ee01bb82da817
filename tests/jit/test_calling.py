"""jaxmx.jit is used as jax.jit is."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxmx

X = np.arange(6, dtype=np.float32).reshape(2, 3)


@jaxmx.jit
def double(x):
    """Twice x."""
    return x * 2


def counting(function):
    @functools.wraps(function)
    def counted(*args, **kwargs):
        counted.traces += 1
        return function(*args, **kwargs)

    counted.traces = 0
    return counted


def test_pytrees_and_keywords_go_in_and_arrays_come_out():
    f = jaxmx.jit(lambda tree, *, self: {"y": [tree["x"] * self], "none": None})
    result = f({"x": X}, self=2.0)
    assert result["none"] is None
    assert isinstance(result["y"][0], jax.Array)
    np.testing.assert_array_equal(result["y"][0], X * 2)


def test_it_keeps_the_name_and_can_be_copied():
    assert (double.__name__, double.__doc__) == ("double", "Twice x.")
    assert pickle.loads(pickle.dumps(double)) is double
    np.testing.assert_array_equal(copy.deepcopy(jaxmx.jit(double.__wrapped__))(X), X * 2)


def test_a_signature_is_traced_once():
    f = counting(lambda x, scale: x * scale)
    g = jaxmx.jit(f)
    results = [g(X, 2.0), g(jnp.asarray(X), 3.0), g(X.astype(np.float64), 4.0)]
    np.testing.assert_array_equal(results, [X * 2, X * 3, X * 4])
    assert f.traces == 1


def test_python_scalars_are_weakly_typed():
    def f(x, scale, count, flag):
        return x * scale, scale + 1, count, ~flag

    arguments = jnp.ones(2, jnp.bfloat16), 0.5, 3, True
    for found, expected in zip(jaxmx.jit(f)(*arguments), jax.jit(f)(*arguments), strict=True):
        assert (found.dtype, found.weak_type) == (expected.dtype, expected.weak_type)
        np.testing.assert_array_equal(found, expected)


def test_static_arguments_go_by_position_or_name_and_by_type():
    f = counting(lambda x, kind: (x * 2, repr(kind)))
    g = jaxmx.jit(static_argnames="kind")(f)
    assert [g(X, 1)[1], g(X, 1.0)[1], g(X, kind=True)[1], g(X, 1)[1]] == ["1", "1.0", "True", "1"]
    assert f.traces == 3


def test_leaves_that_are_no_arrays_are_static_in_and_out():
    f = jaxmx.jit(lambda layer: (layer["apply"](layer["x"]), layer["apply"], "done"))
    for apply in (jnp.negative, jnp.square):
        y, same, text = f({"x": X, "apply": apply})
        assert (same, text) == (apply, "done")
        np.testing.assert_array_equal(y, apply(X))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Scaler:
    scale: float

    @jaxmx.jit
    def apply(self, x):
        return x * self.scale


class Doubler:
    @functools.partial(jaxmx.jit, static_argnums=0)
    def apply(self, x):
        return x * 2


def test_methods():
    np.testing.assert_array_equal(Scaler(2.0).apply(X), X * 2)
    np.testing.assert_array_equal(Scaler(3.0).apply(x=X), X * 3)
    np.testing.assert_array_equal(Doubler().apply(X), X * 2)
    assert "2x3xf32" in Doubler().apply.lower(X).as_text()


def test_a_closed_over_array_is_never_a_constant():
    w, table, scale = jnp.full(3, 1234.5), np.full((99, 3), 1234.5, np.float32), jnp.float32(1234.5)
    key = jax.random.key(0)
    inner = jax.jit(lambda x: x + w + table[7] / scale + jnp.asarray(table).sum(0))
    relu = jax.custom_jvp(lambda x: inner(x))
    relu.defjvps(lambda t, y, x: t)

    def f(x):
        x = lax.scan(lambda c, row: (inner(c) + row, None), x[0], x)[0]
        x = lax.cond(x[0] > 0, inner, jnp.negative, x)
        x = lax.while_loop(lambda x: inner(x)[0] < 1e6, inner, x)
        return jax.checkpoint(relu)(x) + w, jax.random.key_data(key)

    table[7] = 1  # NumPy's own indexing makes a small constant of this row
    lowered = jaxmx.jit(f).lower(X)
    assert "1234.5" not in lowered.as_text(literals="readable")
    assert "1.2345" not in lowered.as_text(literals="readable")
    assert sum(array is w for array in lowered._program.captured) == 1
    jax.tree.map(np.testing.assert_allclose, lowered.compile()(X), jax.jit(f)(X))


def test_it_inlines_under_a_transformation():
    f = jaxmx.jit(lambda x, power, name: jnp.sum(x**power), static_argnums=1)
    np.testing.assert_array_equal(jax.grad(f)(X, 2, "a"), 2 * X)
    np.testing.assert_array_equal(jax.vmap(lambda x: f(x, 1, "a"))(X), X.sum(1))
    assert jax.jit(lambda: f(X, 1, "a"))() == 15
    assert jax.eval_shape(lambda x: f(x, 1, "a"), X).shape == ()
    assert not f._runs
    np.testing.assert_array_equal(jaxmx.jit(lambda x: double(x))(X), X * 2)


def test_disable_jit_runs_the_python():
    f = jaxmx.jit(lambda x: x * 2 if isinstance(x, jax.core.Tracer) else x)
    assert f(X).sum() == 30
    with jax.disable_jit():
        assert f(X).sum() == 15


def test_lowering_needs_only_shapes():
    compiled = double.lower(jax.ShapeDtypeStruct((2, 3), jnp.float32)).compile()
    np.testing.assert_array_equal(compiled(X), X * 2)
    for wrong in ((X.T,), (X.astype(np.int32),), ([X],), (X, X)):
        with pytest.raises(TypeError, match="compiled"):
            compiled(*wrong)
    with pytest.raises(ValueError, match="no PTX"):
        _ = compiled.ptx


def test_64_bit_arrays_follow_the_setting():
    with jax.enable_x64():
        x = jnp.asarray(X, jnp.float64) + 2**-40
        lowered = double.lower(x)
        np.testing.assert_array_equal(double(x), 2 * np.asarray(x))
    assert "f64" in lowered.as_text()
    np.testing.assert_array_equal(double(x), 2 * np.asarray(x, np.float32), strict=True)


def test_a_sharded_argument_is_refused():
    mesh = Mesh(jax.devices(), "data")
    double(jnp.asarray(X))
    for spec in (PartitionSpec("data"), PartitionSpec()):
        with pytest.raises(ValueError, match=r"sharded over 2 devices.*jax\.jit"):
            double(jax.device_put(X, NamedSharding(mesh, spec)))


def test_placement_on_one_device_is_ignored():
    device = jax.devices()[1]
    np.testing.assert_array_equal(double(jax.device_put(X, device)), X * 2)
    mesh = Mesh([device], "data")
    sharding = NamedSharding(mesh, PartitionSpec("data"))

    def f(x):
        return lax.with_sharding_constraint(jax.device_put(x, sharding) * 2, sharding)

    np.testing.assert_array_equal(jaxmx.jit(f)(jax.device_put(X, sharding)), X * 2)
    np.testing.assert_array_equal(jaxmx.jit(jax.jit(f, out_shardings=sharding))(X), X * 2)
    with jax.set_mesh(mesh):
        g = jaxmx.jit(lambda x: lax.with_sharding_constraint(x * 2, PartitionSpec("data")))
        np.testing.assert_array_equal(g(X), X * 2)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: jaxmx.jit(3), TypeError, "needs a function"),
        (lambda: jaxmx.jit(abs, target="tpu"), ValueError, "unknown target"),
        (lambda: jaxmx.jit(lambda x: x, static_argnums=1), ValueError, "takes 1 positional"),
        (lambda: jaxmx.jit(lambda x: x, static_argnames="y"), ValueError, "no parameter"),
        (lambda: jaxmx.jit(abs, static_argnums=0, donate_argnums=0), ValueError, "both static"),
        (lambda: jaxmx.jit(lambda x: 1, static_argnums=0)([]), TypeError, "list is not"),
        (lambda: double(np.array(["a"])), TypeError, "is no JAX array"),
        (lambda: double(np.array([None])), TypeError, "is no JAX array"),
        (lambda: double(np.ma.masked_less(X, 2)), TypeError, "mask"),
        (lambda: jaxmx.jit(lambda x: x)(X.astype(jnp.int4)), TypeError, "int4"),
    ],
)
def test_misuse_says_what_is_wrong(call, kind, message):
    with pytest.raises(kind, match=message) as raised:
        call()
    assert isinstance(raised.value, jaxmx.JaxmxError)
