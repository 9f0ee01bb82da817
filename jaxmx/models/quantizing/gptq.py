"""Quantizing a matrix so that its products, rather than its elements, change least.

Each row's factor and each block's scale are fixed first, by the least error weighted by the
Hessian's diagonal. Then columns are rounded in order of falling importance, and each makes up for
the errors before it (GPTQ, Frantar et al. 2022).
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxmx import array_codec, codec
from jaxmx.array_codec import OPS
from jaxmx.formats import E4M3, Format

FACTOR_STEPS = 8  # in an octave
DAMPING = 0.01  # of the Hessian's mean diagonal
PANEL = 32  # columns that are rounded between two matmuls
ROWS_AT_ONCE = 4096


def quantize_rows(
    weights: np.ndarray,
    hessian: np.ndarray | None,
    format: Format,
    rule: str,
    tensor_scale: Any,
    row_factors: bool,
) -> list[np.ndarray]:
    """The codes (one a byte), scale bytes and factors of f32 `[rows, length]`."""
    importance, feedback = np.ones(weights.shape[1], np.float32), None
    if hessian is not None:
        hessian = hessian / hessian.diagonal().mean()
        importance = (hessian.diagonal() + DAMPING).astype(np.float32)
        order = np.argsort(-importance, kind="stable").astype(np.int32)
        feedback = _feedback(hessian[np.ix_(order, order)])
    results = []
    for start in range(0, len(weights), ROWS_AT_ONCE):
        w = weights[start : start + ROWS_AT_ONCE]
        scales, factors = _search(w, importance, tensor_scale, format, rule, row_factors)
        if feedback is None:
            codes = _round_to_nearest(w, scales, factors, format)
        else:
            codes = _round_with_feedback(w, scales, factors, order, feedback, format)
        results.append((codes, scales, factors))
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]


def _feedback(hessian: np.ndarray) -> np.ndarray:
    """The strictly lower F with H = (I + F)ᵀ D (I + F): column k adds F[k] · the errors so far.

    These are GPTQ's updates, had with one Cholesky factorization and no inverse.
    """
    identity = np.eye(len(hessian))
    upper = np.linalg.cholesky(hessian[::-1, ::-1] + DAMPING * identity)[::-1, ::-1]
    return (upper / upper.diagonal() - identity).T.astype(np.float32, order="C")


def _round(w: jax.Array, scale: jax.Array, factor: jax.Array, format: Format) -> tuple[Any, Any]:
    """The nearest codes under these scale bytes and factors, and their values."""
    if format.scale == "e4m3":
        unit = codec.decode(OPS, E4M3, scale)
        codes = codec.encode(OPS, format.element, OPS.to_bits(w / factor / unit))
    else:
        codes = codec.encode(OPS, format.element, OPS.to_bits(w / factor), scale)
    return codes, codec.dequantize_block(OPS, format, codes, scale) * factor


@jax.jit(static_argnums=(3, 4, 5))
def _search(
    w: jax.Array, importance: Any, tensor_scale: Any, format: Format, rule: str, row_factors: bool
) -> tuple[jax.Array, jax.Array]:
    blocks = array_codec.in_blocks(w, format)
    importance = array_codec.in_blocks(importance[None], format)
    amax = abs(blocks).max(axis=-1, keepdims=True)
    is_e4m3 = format.scale == "e4m3"
    low, high = (1 << E4M3.mantissa_bits, E4M3.max_code) if is_e4m3 else (0, 254)
    steps = [0] if rule != "mse" else [0, -1, 1, -2, 2, 3, 4] if is_e4m3 else [0, 1, -1]
    start_rule = "floor" if rule == "mse" else rule

    def better(best: Any, candidate: Any) -> Any:
        wins = candidate[0] < best[0]
        return jax.tree.map(lambda new, old: jnp.where(wins, new, old), candidate, best)

    def under(factor: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        bits = OPS.to_bits(amax if is_e4m3 else amax / factor)
        _, start = codec.quantize_block(OPS, format, start_rule, bits, OPS.to_bits(factor))

        def try_step(best: Any, step: jax.Array) -> Any:
            scale = jnp.clip(start + step, low, high)
            miss = _round(blocks, scale, factor, format)[1] - blocks
            return better(best, (OPS.block_sum(miss * miss * importance), scale)), None

        unbeaten = (jnp.full_like(amax, jnp.inf), start)
        (error, scale), _ = lax.scan(try_step, unbeaten, jnp.array(steps, jnp.int32))
        return error.sum(axis=1, keepdims=True), scale, factor

    ones = jnp.ones((len(w), 1, 1), jnp.float32)
    best = under(ones * tensor_scale)
    if row_factors:
        factors = np.exp2(np.arange(1, FACTOR_STEPS, dtype=np.float32) / FACTOR_STEPS)
        best, _ = lax.scan(
            lambda best, factor: (better(best, under(ones * factor)), None),
            best,
            factors * tensor_scale,
        )
    return best[1][..., 0].astype(jnp.uint8), best[2][:, 0, 0]


@jax.jit(static_argnums=3)
def _round_to_nearest(w: Any, scales: Any, factors: Any, format: Format) -> jax.Array:
    blocks = array_codec.in_blocks(w, format)
    codes, _ = _round(blocks, scales[..., None].astype(jnp.int32), factors[:, None, None], format)
    return codes.reshape(len(w), -1)[:, : w.shape[1]].astype(jnp.uint8)


@jax.jit(static_argnums=5)
def _round_with_feedback(
    w: Any, scales: Any, factors: Any, order: Any, feedback: Any, format: Format
) -> jax.Array:
    rows, length = w.shape
    padding = -length % PANEL

    def in_panels(columns: jax.Array) -> jax.Array:
        padded = jnp.pad(columns, ((0, padding), (0, 0)), mode="edge")
        return padded.reshape(-1, PANEL, columns.shape[1])

    def round_panel(errors: jax.Array, panel: Any) -> Any:
        start, exact, scales, feedback = panel
        targets = exact + jnp.matmul(feedback, errors, precision="highest")
        within = lax.dynamic_slice_in_dim(feedback, start, PANEL, axis=1)

        def round_column(errors: jax.Array, column: Any) -> Any:
            place, exact, target, scale, within = column
            target = target + jnp.matmul(within, errors, precision="highest")
            codes, values = _round(target, scale.astype(jnp.int32), factors, format)
            errors = lax.dynamic_update_index_in_dim(errors, exact - values, place, 0)
            return errors, codes.astype(jnp.uint8)

        columns = (np.arange(PANEL), exact, targets, scales, within)
        new_errors, codes = lax.scan(round_column, jnp.zeros_like(exact), columns)
        return lax.dynamic_update_slice_in_dim(errors, new_errors, start, 0), codes

    panels = (
        np.arange(0, length, PANEL),
        in_panels(w.T[order]),
        in_panels(scales.T[order // format.block]),
        in_panels(jnp.pad(feedback, ((0, 0), (0, padding)))),
    )
    _, codes = lax.scan(round_panel, jnp.zeros((length + padding, rows), jnp.float32), panels)
    return codes.reshape(-1, rows)[jnp.argsort(order)].T
