"""Memory over many calls, and how time and memory grow with ten times the job.

    python benchmarks/scaling.py [calls] [weights] [layers] [tensors]

Each size runs in a fresh process with an empty cache. Time is CPU time, the compiler's included.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

CALLS = 100_000


def status_megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def calls() -> None:
    import jax.numpy as jnp
    import numpy as np

    import jaxmx

    w = jaxmx.quantize(jnp.ones((32, 32)), "mxfp4", axis=0)

    @jaxmx.jit(donate_argnums=0)
    def step(cache, x, noise, position):
        y = jnp.tanh((x + noise) @ w)
        return cache.at[position].set(y[0]), y

    cache, x, noise = jnp.zeros((64, 32)), jnp.ones((1, 32)), np.ones((1, 32), np.float32)
    for number in range(CALLS + 1):
        cache, x = step(cache, x, noise, number % 64)
        if number in (CALLS // 100, CALLS // 10, CALLS):
            print(f"after {number:>7,} calls: {status_megabytes('VmRSS'):7.1f} MB resident")


def prepare(job: str, size: int, folder: Path):
    """Make the job's data, and return the work that is measured."""
    import jax
    import jax.numpy as jnp

    import jaxmx

    def model(layers, x):
        for w in layers:
            x = jnp.tanh(x @ w)
        return x

    if job == "tensors":
        tensor = jaxmx.quantize(jnp.ones((64, 64)), "mxfp4")
        tree, path = {f"layer{i}": tensor for i in range(size)}, folder / "model.safetensors"
        return lambda: (jaxmx.save_checkpoint(path, tree), jaxmx.load_checkpoint(path))
    shapes = [(1024, size)] if job == "weights" else [(256, 256)] * size
    dense = jax.block_until_ready([jnp.ones(shape) for shape in shapes])

    def quantize_and_run():
        packed = jaxmx.jit(lambda ws: [jaxmx.quantize(w.T, "mxfp4").T for w in ws])(dense)
        return jaxmx.jit(model)(packed, jnp.ones((1, shapes[0][0])))

    return quantize_and_run


def measure(job: str, size: int) -> None:
    work = prepare(job, size, Path(os.environ["JAXMX_CACHE_DIR"]))
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = status_megabytes("VmRSS"), sum(os.times()[:4])
    work()
    seconds, grown = sum(os.times()[:4]) - start, status_megabytes("VmHWM") - before
    print(json.dumps([seconds, grown]))


def growth(job: str, size: int) -> None:
    rows = []
    for count in (size, 10 * size):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, __file__, "--measure", job, str(count)]
            output = subprocess.check_output(command, env=os.environ | {"JAXMX_CACHE_DIR": cache})
        rows.append(json.loads(output))
        print(f"{job:>8} {count:>7,}: {rows[-1][0]:6.2f} s, {rows[-1][1]:7.1f} MB more at the peak")
    time, memory = (large / max(small, 0.01) for small, large in zip(*rows, strict=True))
    print(f"{'':>17} {time:6.1f} ×  {memory:7.1f} ×")


SIZES = {"weights": 8192, "layers": 12, "tensors": 300}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        measure(sys.argv[2], int(sys.argv[3]))
    else:
        for name in sys.argv[1:] or ["calls", *SIZES]:
            calls() if name == "calls" else growth(name, SIZES[name])
