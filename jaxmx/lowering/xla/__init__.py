"""How the primitives run under `jax.jit`, and eagerly, on the CPU.

`rules.py` chooses between a generated kernel and portable StableHLO. A kernel becomes a custom
call (`adapter.py`), after XLA has shared the operands among the devices (`partitioning.py`). When
XLA builds its executable, `loading.py` compiles the kernel, and `handler.py` then runs it.
"""
