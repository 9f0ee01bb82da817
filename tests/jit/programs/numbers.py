"""Elementwise functions at their edges, and every kind of element."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.jit.agreement import Group

SIZES = [
    0,
    1e-30,
    1e-8,
    1e-4,
    0.49999997,
    0.5,
    0.9999,
    1,
    1.0001,
    1.5,
    2,
    2.5,
    3,
    np.pi,
    10,
    20,
    80,
]
SIZES += [88.5, 104, 255, 256, 1e3, 1e5, 8388609, 2**31, 3e9, 2**32, 1e20, 3e38, np.inf]
EDGES = np.array([*SIZES, *(-float(size) for size in SIZES), np.nan])
UNARY = (
    "abs acos acosh asin asinh atan atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor "
    "is_finite log log1p logistic round rsqrt sign sin sinh sqrt square tan tanh"
)
INTEGERS = ("int8", "uint8", "int16", "int32", "uint32")


def edges(dtype):
    random = np.random.default_rng(0)
    wide = random.normal(size=100) * 2.0 ** random.integers(-20, 100, 100)
    with np.errstate(over="ignore"):
        return (np.concatenate([EDGES, random.normal(size=100) * 3, wide]).astype(dtype),)


def pairs(values):
    return tuple(x.ravel() for x in np.meshgrid(values, values))


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def stacked(*functions):
    return lambda *arguments: jnp.stack([f(*arguments) for f in functions])


def integer_edges(dtype):
    limits = np.iinfo(dtype)
    values = [0, 1, 2, 7, 8, 31, 32, 33, 100, limits.max, limits.min, -1, -2, -7]
    return pairs(np.array([value % 2**64 for value in values], np.uint64).astype(dtype))


def integer_arithmetic(a, b):
    binary = named(lax, "div rem shift_left shift_right_arithmetic shift_right_logical max min mul")
    binary |= named(jnp, "floor_divide mod less true_divide")
    unary = named(lax, "clz population_count neg sign") | named(
        jnp, "abs float32 bool_ int32 invert"
    )
    return {name: f(a, b) for name, f in binary.items()} | {name: f(a) for name, f in unary.items()}


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(1)
    return tuple(random.normal(size=shape).astype(dtype) for shape in shapes)


def narrow(dtype):
    def programs(x, w, long):
        x, w, long = (y.astype(dtype) for y in (x, w, long))
        return {
            "dot": (x @ w, x[0] @ w, jnp.dot(x, w, preferred_element_type=jnp.float32)),
            "gradient": jax.grad(lambda w: jax.nn.gelu(x @ w).astype(jnp.float32).sum())(w),
            "softmax": jax.nn.softmax(x),
            "sums": (long.sum(), jnp.cumsum(long * 0 + 1)[-1] > 2000),
            "order": (jnp.sort(x), x.argmax(1), x.max(0)),
            "functions": (jnp.sin(x), jnp.abs(x) ** x, jnp.rint(x * 4), x % 0.75, x.astype(int)),
            "scatter": x.at[jnp.array([1, 99, 3])].add(x[:3]),
        }

    return programs


def complex_pairs():
    a, b, c, d = normal(*[(6, 8)] * 4)
    return (a + 1j * b).astype(np.complex64), (c + 1j * d).astype(np.complex64)


GROUPS = {
    "f32 functions": Group(
        lambda: edges(np.float32),
        named(lax, UNARY)
        | named(jnp, "rint trunc log2 log10 signbit sinc")
        | named(jax.nn, "softplus silu relu elu log_sigmoid")
        | {"powers": lambda x: (x**3, x**-2, x**0, x**0.5, 2**x), "times zero": lambda x: x * 0}
        | {"erf_inv": lambda x: lax.erf_inv(x / 4)},
        relative=1e-5,
    ),
    "f32 pairs": Group(
        lambda: pairs(EDGES.astype(np.float32)),
        named(lax, "pow atan2 rem max min div nextafter lt ne")
        | named(jnp, "logaddexp hypot copysign mod fmax")
        | {"clamp": lambda a, b: lax.clamp(a, b, 2.0), "mask": lambda a, b: a * (b > 0)},
        relative=1e-5,
    ),
    "casts": Group(
        lambda: edges(np.float32),
        {name: lambda x, name=name: x.astype(name) for name in (*INTEGERS, "bool")}
        | {
            name: lambda x, name=name: x.astype(name).view("uint16") * (x == x)
            for name in ("bfloat16", "float16")
        }
        | {
            "narrower bits": lambda x: lax.bitcast_convert_type(x, jnp.uint8),
            "wider bits": lambda x: x[:256].view(jnp.uint8)[1:-3].view(jnp.int32),
            "reduce_precision": lambda x: lax.reduce_precision(x, 5, 10),
        },
        relative=1e-9,
    ),
    "special functions": Group(
        lambda: (np.linspace(0.1, 30, 50, dtype=np.float32),),
        named(lax, "lgamma digamma bessel_i0e bessel_i1e")
        | named(jax.scipy.special, "ndtr log_ndtr")
        | {"igamma": lambda x: lax.igamma(x, x[::-1])},
    ),
    "f64 functions": Group(
        lambda: edges(np.float64),
        named(lax, UNARY)
        | named(jnp, "rint int64 uint64 float32")
        | {"erf_inv": lambda x: lax.erf_inv(x / 4)},
        x64=True,
        relative=1e-12,
    ),
    "f64 pairs": Group(
        lambda: pairs(EDGES), named(lax, "pow atan2 rem max nextafter"), True, 1e-12
    ),
    "x64": Group(
        lambda: (*normal((6, 8), dtype=np.float64), np.array([0, 5, -1, 2**40, -(2**35)])),
        {
            "dot": lambda x, i: jax.nn.softmax(x @ x.T),
            "index": lambda x, i: (x[i], x.at[i].add(1.0), lax.dynamic_slice_in_dim(x, i[3], 2)),
            "order": lambda x, i: (jnp.sort(i), x.argsort(), x.argmax(0), x.cumsum(1)),
            "random": lambda x, i: jax.random.normal(jax.random.key(i[3]), (5,)),
            "loop": lambda x, i: lax.fori_loop(0, i[1], lambda n, x: x * 0.5 + n, x),
            "integers": lambda x, i: integer_arithmetic(i[:, None] + 0 * i, i + 0 * i[:, None]),
        },
        x64=True,
    ),
    "integers": Group(
        lambda: ({name: integer_edges(name) for name in INTEGERS},),
        {name: lambda x, name=name: integer_arithmetic(*x[name]) for name in INTEGERS},
        relative=1e-6,
    ),
    "integer arrays": Group(
        lambda: (np.random.default_rng(0).integers(0, 256, (6, 8), np.uint8), *normal((8, 4))),
        {
            "pixels": lambda u, w: (u.astype(jnp.float32) @ w, u @ w, (u > 99) @ w),
            "widened": lambda u, w: (u.astype(jnp.int32) @ u.T.astype(jnp.int32), u @ u.T),
            "preferred": lambda u, w: [
                jnp.dot(a, b.T, preferred_element_type=kind)
                for a, b, kind in [
                    (u, u, "int32"),
                    (u.view("int8"),) * 2 + ("int32",),
                    (u, u, "float32"),
                ]
            ],
            "reductions": lambda u, w: (u.max(0), u.min(), u.sum(1), u.prod(0), u.argmax(1)),
            "running": lambda u, w: (lax.cummax(u, 1), lax.cumsum(u, 0), jnp.sort(u), u**3),
            "scatter": lambda u, w: (u.at[u[0] % 6].max(u.T[:, :1]), u.at[u[0] % 6].min(130)),
            "bits": lambda u, w: (
                jnp.unpackbits(u),
                jnp.packbits(u > 99),
                jnp.bitwise_xor.reduce(u),
            ),
            "windows": lambda u, w: lax.reduce_window(
                u, np.uint8(0), lax.max, (2, 2), (2, 2), "VALID"
            ),
            "pad": lambda u, w: jnp.pad(u, 1, constant_values=200),
        },
    ),
    "booleans": Group(
        lambda: tuple(x > 0 for x in normal((6, 8), (6, 8))),
        {
            "logic": lambda a, b: (
                a & b,
                a ^ b,
                ~a,
                a + b,
                a * b,
                a < b,
                jnp.maximum(a, b),
                a == b,
            ),
            "reductions": lambda a, b: (
                a.any(0),
                a.all(1),
                a.sum(),
                a.argmax(1),
                a.max(0),
                a.min(),
            ),
            "dot": lambda a, b: a @ b.T,
            "moves": lambda a, b: (
                a.T,
                a[::-1, 1::2],
                jnp.concatenate([a, b]),
                jnp.pad(a, 1),
                a[2],
            ),
            "indexed": lambda a, b: (
                a[a.sum(1)],
                a.at[a.sum(1) - 2].max(b),
                a.at[b.sum()].set(True),
            ),
            "set": lambda a, b: a.at[jnp.arange(3) * a.sum() % 7].set(b[0]),
            "order": lambda a, b: (jnp.sort(a), a.cumsum(0), jnp.nonzero(a, size=9)),
            "same": lambda a, b: (a, True, jnp.ones(3, bool), jnp.tri(4, dtype=bool)),
        },
    ),
    "empty and scalar": Group(
        lambda: (*normal((0, 4), (3, 4), ()), np.zeros(0, np.int32)),
        {
            "elementwise": lambda e, x, s, i: (e, jnp.exp(e) + s, e.T, i // i),
            "reductions": lambda e, x, s, i: (
                e.sum(0),
                e.sum(1),
                e.max(initial=s),
                e.prod(),
                e.mean(),
                e.any(),
            ),
            "dots": lambda e, x, s, i: (e.T @ e, e @ x.T, jnp.dot(s, s)),
            "joins": lambda e, x, s, i: (jnp.concatenate([e, x, e]), jnp.pad(e, 1), x[1:1]),
            "indexed": lambda e, x, s, i: (
                x[i],
                x.at[i].set(e),
                x.at[i].add(1),
                lax.dynamic_update_slice(x, e, (1, 0)),
            ),
            "order": lambda e, x, s, i: (jnp.sort(e), e.cumsum(0), e.argmax(1), lax.top_k(x, 0)),
            "loops": lambda e, x, s, i: (
                lax.scan(lambda c, y: (c + y.sum(), y), s, e),
                lax.scan(lambda c, y: ((c[0] + 1, c[1] + y), c[0]), (e, x[0]), x),
                lax.cond(s > 0, lambda: (e, s), lambda: (e + 1, -s)),
            ),
            "scalars": lambda e, x, s, i: (
                s,
                s.sum(),
                s[None],
                jnp.sin(s),
                s.at[()].set(2),
                s > 0,
                3,
                2.5,
            ),
        },
    ),
    "narrow floats": Group(
        lambda: normal((8, 64), (64, 16), (5000,)),
        {"bf16": narrow(jnp.bfloat16), "f16": narrow(jnp.float16)},
    ),
    "complex": Group(
        complex_pairs,
        named(lax, "add sub mul div eq")
        | {
            name: lambda a, b, f=f: f(a)
            for name, f in named(
                jnp, "abs angle conj exp log sqrt real imag square negative sum sign"
            ).items()
        }
        | {
            "dot": lambda a, b: a @ b.T,
            "moves": lambda a, b: (a.T, a[::-1], jnp.concatenate([a, b]), a[a.real.argmax(0)]),
            "select": lambda a, b: jnp.where(a.real > 0, a, 1j),
            "rotary": lambda a, b: (lax.complex(a.real, b.real) * jnp.exp(1j * a.imag * 100)).imag,
            "scatter": lambda a, b: a.at[a.real.argmax(0)].add(1j),
            "order": lambda a, b: (jnp.sort(a), a.cumsum(0)),
        },
    ),
}
