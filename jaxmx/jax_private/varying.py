"""The mesh axes that a value varies over under `shard_map`."""

from typing import Any


def vary_alike(*values: Any) -> list[Any]:
    """Mark all values as varying over the same mesh axes."""
    from jax._src.core import auto_insert_reshard  # here, since `import jaxmx` loads this module

    return list(auto_insert_reshard(*values))
