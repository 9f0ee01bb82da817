"""Every use of JAX's private API."""

from typing import Any

from jax._src import core


def vary_alike(*values: Any) -> list[Any]:
    """Under `shard_map`, mark all values as varying over the same mesh axes."""
    return list(core.auto_insert_reshard(*values))
