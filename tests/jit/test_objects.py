"""An object that is no pytree but holds arrays is never taken for a static value."""

import collections
import copy
import dataclasses
import functools
import logging
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxmx
from tests.holders import HOLDERS, Plain

X = np.float32([1, 2, 3])


def full(value):
    return jnp.full(3, value, jnp.float32)


@pytest.mark.parametrize("name", HOLDERS)
def test_an_argument_is_read_anew(name):
    hold, read = HOLDERS[name]
    f = jaxmx.jit(lambda holder, x: read(holder) * x)
    for value in (2, 5):
        np.testing.assert_array_equal(f(hold(full(value)), X), value * X)


@pytest.mark.parametrize("name", HOLDERS)
def test_a_method_sees_new_arrays(name):
    hold, read = HOLDERS[name]

    class Model:
        @jaxmx.jit
        def predict(self, x):
            return read(self.inner) * x

    model = Model()
    for value in (2, 5):
        model.inner = hold(full(value))
        np.testing.assert_array_equal(model.predict(X), value * X)


@pytest.mark.parametrize("name", HOLDERS)
def test_a_result_never_holds_a_tracer(name):
    hold, _ = HOLDERS[name]
    for transform in (jaxmx.jit, jaxmx.autocast, jaxmx.canonicalize):
        with pytest.raises(jaxmx.JaxmxError, match=r"result\['y'\] is a .* no pytree"):
            transform(lambda x: {"y": hold(2 * x)})(X)


class Trainer:
    def __init__(self):
        self.w, self.scale, self.traces = full(1), 1.0, 0
        self.history, self.log, self.lock = [], logging.getLogger("trainer"), threading.Lock()
        self.data = np.array(["unread", "text"])

    @property
    def scaled(self):
        return self.w * self.scale

    def __call__(self, x):
        self.traces += 1
        self.log.debug("tracing")
        return lax.fori_loop(0, 1, lambda _, x: self.scaled * x, x)

    decorated = jaxmx.jit(__call__)
    static = jaxmx.jit(__call__, static_argnums=0)


SPELLINGS = {
    "decorated": lambda model: model.decorated,
    "static": lambda model: model.static,
    "bound": lambda model: jaxmx.jit(model.__call__),
    "callable": jaxmx.jit,
    "wrapped": lambda model: jaxmx.jit(jaxmx.autocast(jax.checkpoint(model.__call__))),
    "partial": lambda model: jaxmx.jit(functools.partial(Trainer.__call__, model)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_what_the_function_read_can_cause_another_trace(name):
    model = Trainer()
    f = SPELLINGS[name](model)
    for value in (2, 3, 4):
        model.w = full(value)
        model.history.append(f(X))
        np.testing.assert_array_equal(model.history[-1], value * X)
    model.w = X.copy()
    for _ in range(2):
        model.w += 1
        np.testing.assert_array_equal(f(X), model.w * X)
    assert model.traces == 1
    model.scale = 2.0
    np.testing.assert_array_equal(f(X), 2 * model.w * X)
    model.w = jnp.full(1, 7.0)
    np.testing.assert_array_equal(f(X), 14 * X)


def test_class_attributes_and_arrays_that_come_later():
    class Model:
        w, bias = full(1), None

        @jaxmx.jit
        def predict(self, x):
            y = self.w * x + type(self).w + getattr(self, "extra", 0)
            return y if self.bias is None else y + self.bias

    model = Model()
    np.testing.assert_array_equal(model.predict(X), X + 1)
    Model.w = full(2)
    np.testing.assert_array_equal(model.predict(X), 2 * X + 2)
    model.w, model.bias = full(3), full(10)
    np.testing.assert_array_equal(model.predict(X), 3 * X + 12)
    model.extra = full(100)
    np.testing.assert_array_equal(model.predict(X), 3 * X + 112)


def test_an_argument_that_gains_an_array():
    class Box:
        w = None

    box, f = Box(), jaxmx.jit(lambda box, x: x if box.w is None else box.w * x)
    np.testing.assert_array_equal(f(box, X), X)
    box.w = full(2)
    np.testing.assert_array_equal(f(box, X), 2 * X)


def test_a_closure_over_the_object_sees_its_new_arrays():
    model = Plain(full(2))
    model.scale = lambda x: model.w * x
    f = jaxmx.jit(lambda model, x: model.scale(x))
    np.testing.assert_array_equal(f(model, X), 2 * X)
    model.w = full(5)
    np.testing.assert_array_equal(f(model, X), 5 * X)


def test_code_that_needs_the_values_or_the_object_itself():
    model = types.SimpleNamespace(mask=np.array([True, False, True]), count=jnp.int32(1))
    masked = jaxmx.jit(lambda model, x: x[model.mask])
    sliced = jaxmx.jit(lambda model, x: x[: int(model.count)])
    copied = jaxmx.jit(lambda model, x: x * copy.copy(model).count.astype(x.dtype))
    for _ in range(2):
        np.testing.assert_array_equal(masked(model, X), X[model.mask])
        np.testing.assert_array_equal(sliced(model, X), X[: int(model.count)])
        np.testing.assert_array_equal(copied(model, X), X * int(model.count))
        model.mask[:2] = False, True
        model.count += 1


def test_dicts_keep_their_order_and_packed_weights_stay_packed():
    def run(model, x):
        for layer in model.w.values():
            x = x @ layer
        return x

    f, x = jaxmx.jit(run), np.ones((1, 32), np.float32)
    for value in (1, 2):
        packed = jaxmx.quantize(jnp.full((32, 2), value, jnp.float32), "mxfp4", axis=0)
        assert f(Plain({"z": packed, "a": jnp.ones((2, 1))}), x) == 64 * value


def test_objects_without_arrays_stay_static():
    @dataclasses.dataclass(frozen=True)
    class Config:
        power: int

    class Mode:
        pass

    train, traces = Mode(), collections.Counter()

    @jaxmx.jit
    def f(config, mode, x):
        traces[config] += 1
        return x**config.power if mode is train else x, config

    for power in (2, 3, 2):
        y, config = f(Config(power), train, X)
        np.testing.assert_array_equal(y, X**power)
        assert config == Config(power)
    assert traces == {Config(2): 1, Config(3): 1}
    np.testing.assert_array_equal(f(Config(2), Mode(), X)[0], X)


@pytest.mark.parametrize(
    "store",
    [
        lambda model, x: setattr(model, "w", x),
        lambda model, x: model.w.update(a=x),
        lambda model, x: vars(model).update(b=x),
        lambda model, x: object.__setattr__(model, "w", x),
    ],
)
def test_storing_a_traced_array_is_refused(store):
    with pytest.raises(jaxmx.JaxmxError, match="stores a traced array in Plain"):
        jaxmx.jit(store)(Plain({"a": full(1)}), X)


def test_a_compiled_method_checks_its_object():
    model = Trainer()
    compiled = model.decorated.lower(X).compile()
    model.w = full(4)
    np.testing.assert_array_equal(compiled(model, X), 4 * X)
    np.testing.assert_array_equal(jax.grad(lambda x: model.decorated(x).sum())(X), model.w)
    model.scale = 3.0
    with pytest.raises(TypeError, match="compiled for an object"):
        compiled(model, X)


def test_parameters_to_quantize_hide_no_array():
    def model(params, x):
        return x @ params["w"] @ params["head"].w

    w, x = jnp.eye(32), jnp.ones((4, 32))
    params = {"w": w, "head": Plain(w)}
    np.testing.assert_array_equal(jaxmx.jit(jaxmx.autocast(model))(params, x), x)
    for call in (
        lambda: jaxmx.quantize_params(model, params, x),
        lambda: jaxmx.report(model, params, params, x),
        lambda: jaxmx.autocast(model, weights="mxfp4")(params, x),
    ):
        with pytest.raises(jaxmx.JaxmxError, match=r"\['head'\] is a Plain.* at \.w;"):
            call()


def test_a_function_argument_sees_the_new_arrays_of_what_it_closes_over():
    model, apply = Plain(full(2)), jaxmx.jit(lambda function, x: function(x))

    def scale(x):
        return model.w * x

    np.testing.assert_array_equal(apply(scale, X), 2 * X)
    model.w = full(5)
    np.testing.assert_array_equal(apply(scale, X), 5 * X)


def test_a_method_sees_the_new_settings_of_a_part_that_holds_no_array():
    class Gain:
        def __init__(self):
            self.options, self.words = {"factor": 2.0}, dict.fromkeys(map(str, range(1000)))

    class Model:
        def __init__(self):
            self.w, self.gain = full(1), Gain()

        @jaxmx.jit
        def predict(self, x):
            return self.w * x * self.gain.options["factor"]

    model = Model()
    np.testing.assert_array_equal(model.predict(X), 2 * X)
    model.gain.options["factor"] = 3.0
    np.testing.assert_array_equal(model.predict(X), 3 * X)


def test_a_method_that_is_jitted_twice_sees_new_arrays():
    class Model:
        def predict(self, x):
            return self.w * x

    model = Model()
    predict = jaxmx.jit(jaxmx.jit(model.predict))
    for value in (2, 5):
        model.w = full(value)
        np.testing.assert_array_equal(predict(X), value * X)
