"""Peak memory of exporting, and of running, a model with 1 GB of f32 weights. Needs Linux.

python -m benchmarks.export_memory
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

MODEL = """
import functools, jax, numpy as np

def weights():
    random = np.random.default_rng(0)
    return {f"w{i}": random.random((4096, 4096), np.float32) for i in range(15)}

def apply(params, x):
    for w in params.values():
        x = jax.numpy.tanh(x @ w)
    return x

def __getattr__(name):
    if name != "closed_over":
        raise AttributeError(name)
    global closed_over
    closed_over = jax.jit(functools.partial(apply, weights()))
    return closed_over
"""
SAVE = "import jaxmx, model; jaxmx.save_checkpoint('f32.safetensors', model.weights())"
FROM_CHECKPOINT = "export model.py:apply --params f32.safetensors --input 1x4096xf32"
COMMANDS = {
    "export from a checkpoint": f"{FROM_CHECKPOINT} -o f32",
    "export with --format mxfp4": f"{FROM_CHECKPOINT} --format mxfp4 -o mxfp4",
    "export closed-over NumPy arrays": "export model.py:closed_over --input 1x4096xf32 -o f32",
    "run the f32 export": "run f32 --input 1x4096xf32=1",
    "run the mxfp4 export": "run mxfp4 --input 1x4096xf32=1",
}


def peak_bytes(arguments: list[str], folder: str) -> int:
    """The most that a Python process held at once, mapped files included."""
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, arguments)
    return 1024 * usage.ru_maxrss


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(MODEL)
        subprocess.run([sys.executable, "-c", SAVE], cwd=folder, check=True)
        print(f"{'the weights':34}{Path(folder, 'f32.safetensors').stat().st_size / 1e9:5.2f} GB")
        for title, command in COMMANDS.items():
            peak = peak_bytes(["-m", "jaxmx", *command.split()], folder)
            print(f"{title:34}{peak / 1e9:5.2f} GB", flush=True)


if __name__ == "__main__":
    main()
