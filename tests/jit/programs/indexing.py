"""Gather, scatter, slices, sorting and reductions, with indices out of range and NaNs."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.jit.agreement import Group
from tests.jit.programs.numbers import normal

WILD = np.array([3, -1, 7, 100_000_000, 0, -9, 2**31 - 1, -(2**31), 5], np.int32)


def wild():
    return *normal((7, 5, 6)), WILD, np.array([1, 4, -2, 0, 6, 2, 9, 3, 1], np.int32), np.int32(2)


def with_ties(*shape):
    x = normal(shape)[0].round(1)
    x.flat[[3, 5, 11, 12, 17, 20, 30]] = [np.nan, np.inf, -0.0, 0.0, -np.inf, np.nan, -np.nan]
    return x


def ramp(x):
    return jnp.arange(x.size, dtype=x.dtype).reshape(x.shape)


def windows(scatter, mode):
    def program(x, i, j, n):
        numbers = lax.ScatterDimensionNumbers((1, 2), (1,), (0, 2))
        starts = jnp.stack([i, j], 1) if scatter is lax.scatter_add else jnp.stack([i, j], 1)[:4]
        return scatter(x, starts, jnp.ones((len(starts), 2, 3)), numbers, mode=mode)

    return program


GROUPS = {
    "gather": Group(
        wild,
        {
            "rows": lambda x, i, j, n: (x[i], x[i.reshape(3, 3)], x[i[3]], x[n]),
            "inner axes": lambda x, i, j, n: (x[:, i], x[..., i], x[i, :, j], x[i[:, None], j]),
            "fill": lambda x, i, j, n: (
                jnp.take(x, i, 1),
                x.at[i, j].get(mode="fill", fill_value=9),
            ),
            "wrap": lambda x, i, j, n: (
                jnp.take(x, i, mode="wrap"),
                jnp.take(x, i, 2, mode="clip"),
            ),
            "along": lambda x, i, j, n: jnp.take_along_axis(x[0], i[:5, None], 1),
            "batched": lambda x, i, j, n: jax.vmap(
                lambda x, i: (x[i], lax.dynamic_slice_in_dim(x, i, 2))
            )(x, i[:7]),
            "narrow indices": lambda x, i, j, n: (
                x.ravel()[(i + 200).astype("uint8")],
                x[i.astype("uint32")],
                x[i.astype("int8")],
            ),
            "from a slice": lambda x, i, j, n: (
                x[..., 1:][..., j],
                (x[:, 1:, 1:] * 2)[j, j, j],
                x[..., 1:][..., ::-1],
            ),
            "constant": lambda x, i, j, n: (x[np.array([1, 99])], jnp.arange(5.0)[i]),
            "keys": lambda x, i, j, n: jax.random.split(jax.random.key(n), 4)[i],
        },
    ),
    "slices": Group(
        wild,
        {
            "dynamic": lambda x, i, j, n: [
                lax.dynamic_slice(x, (k, n, -k), (2, 3, 4)) for k in i[2:8:2]
            ],
            "unsigned": lambda x, i, j, n: [
                lax.dynamic_slice_in_dim(x.ravel(), k, 3)
                for k in (i[1].astype("uint32"), (n + 130).astype("uint8"))
            ],
            "update": lambda x, i, j, n: [
                lax.dynamic_update_slice(x, x[:2, :2] * 2, (k, n, k)) for k in i[2:6]
            ],
            "own slice": lambda x, i, j, n: (
                lax.dynamic_update_slice(x, x[1:5], (n, 0, 0)),
                x.at[1:].set(x[:-1]),
                x.at[:, 1:].add(x[:, :-1]),
            ),
            "strided": lambda x, i, j, n: (
                x[::2, ::-1, 1::3],
                x.at[::2, :, ::-2].set(1),
                jnp.roll(x, n, 1),
            ),
            "pad": lambda x, i, j, n: (
                lax.pad(x, x[0, 0, 0], [(1, -2, 1), (-1, 0, 0), (0, 2, 2)]),
                jnp.pad(x[0], 2, "reflect"),
            ),
            "joins": lambda x, i, j, n: (
                jnp.stack([x, -x], -1),
                jnp.tile(x[0], (2, 3)),
                jnp.repeat(x, 2, 1),
                jnp.split(x, 2, 2),
            ),
            "triangles": lambda x, i, j, n: (
                jnp.tril(x),
                jnp.diagonal(x, 1),
                jnp.diag(x[0, 0]),
                jnp.trace(x[0]),
            ),
        },
    ),
    "scatter": Group(
        wild,
        {
            "set": lambda x, i, j, n: (
                x.at[i].set(ramp(x[i])),
                x.at[:, i].set(ramp(x[:, i])),
                x.at[i, :, j].set(ramp(x[i, :, j])),
            ),
            "none in range": lambda x, i, j, n: (
                x.at[j + 100].set(1.0),
                x.at[i[3]].set(1.0),
                x.at[:, i[5]].add(1.0),
            ),
            "one": lambda x, i, j, n: (
                x.at[n].set(1.0),
                x.at[:, n, 1].multiply(3.0),
                x.at[0, 0, 0].max(9.0),
            ),
            "add": lambda x, i, j, n: (
                x.at[j].add(x[i]),
                x.at[..., j].add(1.0),
                x.at[i, j].subtract(2.0),
            ),
            "others": lambda x, i, j, n: (
                x.at[j].multiply(x[i]),
                x.at[j].min(x[i]),
                x.at[j].max(x[i]),
                x.at[j].apply(jnp.tanh),
            ),
            "clip": lambda x, i, j, n: (
                x.at[i].add(1.0, mode="clip"),
                x.at[i[2:5]].set(1.0, mode="clip"),
            ),
            "windows": lambda *a: [
                windows(f, mode)(*a)
                for f in (lax.scatter, lax.scatter_add)
                for mode in ("drop", "clip")
            ],
            "batched": lambda x, i, j, n: jax.vmap(
                lambda x, i: (x.at[i].set(7.0), lax.dynamic_update_slice_in_dim(x, -x[:2], i, 0))
            )(x, i[:7]),
            "gradients": lambda x, i, j, n: jax.grad(
                lambda x: (x[i] ** 2).sum() + (x.at[j].set(x[0]) ** 3).sum()
            )(x),
            "counts": lambda x, i, j, n: (
                jnp.bincount(j, length=5),
                jax.ops.segment_sum(x, j[:7], 4),
                jax.ops.segment_max(x, j[:7], 4),
            ),
            "keys": lambda x, i, j, n: (
                jax.random.split(jax.random.key(n), 4).at[i].set(jax.random.key(1))
            ),
        },
    ),
    "sort": Group(
        lambda: (with_ties(5, 9), with_ties(2, 300)),
        {
            "short": lambda x, y: (jnp.sort(x), jnp.argsort(x, 0), jnp.argsort(x, descending=True)),
            "long": lambda x, y: (jnp.sort(y), jnp.argsort(y.T, 0)),
            "keys": lambda x, y: (
                jnp.lexsort(y.round()),
                lax.sort((x > 0, x.view("uint32"), x), num_keys=2),
            ),
            "top k": lambda x, y: (
                lax.top_k(x, 3),
                lax.top_k(y, 40),
                lax.top_k(y, 290),
                lax.top_k(y.view("uint32"), 1),
            ),
            "approximate": lambda x, y: [
                f(x[4], 3)[0] for f in (lax.approx_max_k, lax.approx_min_k)
            ],
            "users": lambda x, y: (
                jnp.median(x[4]),
                jnp.unique(x[4], size=5),
                jnp.searchsorted(jnp.sort(x[4]), y),
            ),
            "gradient": lambda x, y: jax.grad(
                lambda x: (lax.top_k(x, 2)[0] * jnp.sort(x)[:2]).sum()
            )(x[4]),
        },
    ),
    "reductions": Group(
        lambda: (with_ties(5, 9), with_ties(3, 256), *normal((4, 6, 50))),
        {
            "argmax": lambda x, y, z: [
                f(a, axis)
                for f in (jnp.argmax, jnp.argmin)
                for a, axis in ((x, 0), (x, 1), (y, 1), (y[1], 0), (z, None))
            ],
            "all equal": lambda x, y, z: (
                jnp.minimum(y[1], -jnp.inf).argmax(),
                (y[1] > 9).argmax(),
                jnp.nanargmax(x),
            ),
            "extremes": lambda x, y, z: (
                x.max(1),
                x.min(0),
                y.max(1),
                jnp.nanmax(x),
                z.max((0, 2)),
            ),
            "moments": lambda x, y, z: (
                z.var((0, 2)),
                z.mean(),
                z.prod(0),
                jnp.linalg.norm(z, axis=1),
                jax.nn.logsumexp(x, 1),
            ),
            "running": lambda x, y, z: (
                z.cumsum(),
                z.cumsum(1),
                lax.cumsum(z, 2, True),
                z.cumprod(0),
                lax.cummax(x, 1),
                lax.cummin(x, 0, True),
            ),
            "long sums": lambda x, y, z: [
                (z[0, 0, 0] ** 2 + jnp.arange(n) % 2).mean() for n in (2**22, 1_000_003)
            ],
            "running logs": lambda x, y, z: lax.cumlogsumexp(z, 2),
            "custom": lambda x, y, z: lax.reduce(
                (z, -z), (0.0, -jnp.inf), lambda a, b: (a[0] + b[0], lax.max(a[1], b[1])), (1,)
            ),
            "associative": lambda x, y, z: lax.associative_scan(jnp.add, z, axis=1),
        },
    ),
}
