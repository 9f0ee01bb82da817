"""Limits on a pytree, checked before JAX flattens it."""

from typing import Any

import jax

from jaxmx.checkpoints import entries
from jaxmx.errors import JaxmxValueError
from jaxmx.tensor import is_mx

# JAX recurses through a tree, and a tree that overflows the stack leaves Python unusable.
MAX_DEPTH = 256


def check_tree(tree: Any, what: str, max_depth: int = MAX_DEPTH) -> None:
    """Stops at the first excess, so a tree that holds itself, or one part many times, is quick."""
    pending, leaves = [([tree], 0)], 0
    while pending:
        nodes, depth = pending.pop()
        if depth > max_depth:
            raise JaxmxValueError(f"{what} is nested more than {max_depth} deep")
        for node in nodes:
            if is_mx(node) or not jax.tree_util.is_tree_node(type(node)):
                leaves += 1
            elif children := list(jax.tree_util.flatten_one_level(node)[0]):
                pending.append((children, depth + 1))
        if leaves > entries.MAX_TENSORS:
            raise JaxmxValueError(
                f"{what} has {leaves:,} or more tensors, and the limit is {entries.MAX_TENSORS:,}"
            )
