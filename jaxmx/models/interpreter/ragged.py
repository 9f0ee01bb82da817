"""`ragged_dot` as one batched dot over tiles of rows, each of which belongs to one group."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Tiles(NamedTuple):
    """No index is ever out of range: the masks say which of them count."""

    groups: jax.Array  # [tiles]: never an empty group, unless all are
    rows: jax.Array  # [tiles, height]
    is_filled: jax.Array  # [tiles, height]
    slots: jax.Array  # [rows]: each row's place in the flattened tiles
    is_grouped: jax.Array  # [rows]

    def gather(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.is_filled[..., None], jnp.take(x, self.rows, 0, mode="clip"), 0)

    def scatter(self, tiled: jax.Array) -> jax.Array:
        rows = jnp.take(tiled.reshape(-1, tiled.shape[-1]), self.slots, 0, mode="clip")
        return jnp.where(self.is_grouped[:, None], rows, 0)


def tile(group_sizes: jax.Array, rows: int) -> Tiles:
    """Cover the rows with tiles of the mean group's height, which at most doubles the work."""
    groups = len(group_sizes)
    height = -(-rows // groups)
    count = min(rows, (rows + groups * (height - 1)) // height)
    ends = jnp.minimum(jnp.cumsum(group_sizes.astype(jnp.int32)), rows)
    starts = jnp.pad(ends[:-1], (1, 0))
    tiles = (ends - starts + height - 1) // height
    tile_ends = jnp.cumsum(tiles)
    # How far each group's rows move when the groups before it are padded to whole tiles.
    shifts = (tile_ends - tiles) * height - starts

    numbers = jnp.arange(count, dtype=jnp.int32)
    tile_groups = _group_of(jnp.minimum(numbers, tile_ends[-1] - 1), tile_ends)
    slots = jnp.arange(count * height, dtype=jnp.int32).reshape(count, height)
    tile_rows = slots - shifts[tile_groups][:, None]
    row_numbers = jnp.arange(rows, dtype=jnp.int32)
    return Tiles(
        tile_groups,
        tile_rows,
        tile_rows < ends[tile_groups][:, None],
        row_numbers + shifts[_group_of(row_numbers, ends)],
        row_numbers < ends[-1],
    )


def _group_of(positions: jax.Array, ends: jax.Array) -> jax.Array:
    return (positions[:, None] >= ends[None, :-1]).sum(axis=1, dtype=jnp.int32)
