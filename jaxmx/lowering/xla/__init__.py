"""How the primitives run under `jax.jit` on the CPU."""
