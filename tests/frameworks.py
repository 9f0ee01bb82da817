import pytest


def import_nnx():
    """NNX uses JAX's private names, so the newest Flax can lag behind the newest JAX."""
    import flax  # noqa: F401  (only a mismatch skips, and a missing Flax fails)

    return pytest.importorskip("flax.nnx", exc_type=ImportError)
