"""Write a folder that checks and times the CUDA kernels on another machine.

    python -m benchmarks.gpu_check.write FOLDER

This needs no GPU. Copy the folder to a machine that has one, and run `python check.py` there.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import shutil
import tempfile
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
from rich.progress import track

import jaxmx
from benchmarks.gpu_check import check
from jaxmx import packing
from jaxmx.formats import FORMATS
from jaxmx.runtime import reference
from jaxmx.runtime.selfcheck import KINDS
from jaxmx.targets import CUDA_TARGETS

# Checked in full. K is a whole number of blocks, since the codes are random bytes.
RAGGED = [(1, 139, 1248), (5, 139, 1248), (16, 70, 9056), (130, 139, 1248)]
# Of a large result, this many rows and columns are compared, and the rest must be finite.
SAMPLE = (32, 1024)
# Four mxfp4 matrices of 8192 × 8192 are twice an RTX 4090's L2 cache.
COPIES = 4


def spread(count, most):
    return np.unique(np.linspace(0, count - 1, min(count, most)).round().astype(int))


def weight_recipes(kind, n, k):
    """Weights that keep the size of what they multiply, so that a long chain stays finite."""
    if kind == "bf16":
        return [{"kind": "bf16", "shape": [n, k], "seed": 1, "largest": (3 / k) ** 0.5}]
    format = FORMATS[kind]
    blocks = format.blocks(k)
    # With this bit clear, no 8-bit code is NaN or infinite.
    mask = 0xF7 if format.element.has_nan else 0xFF
    codes = {
        "kind": "bytes",
        "shape": [n, blocks * format.block_bytes],
        "seed": 1,
        "and": mask,
        "or": 0,
    }
    scales = {
        "kind": "bytes",
        "shape": [n, blocks],
        "seed": 2,
        "and": 3,
        "or": 56 if format.scale == "e4m3" else 124,
    }
    some = [check.make_input(recipe)[:64] for recipe in (codes, scales)]
    factor = 1 / np.sqrt(k * np.mean(packed_values(*some, format) ** 2))
    return [
        codes,
        scales,
        {"kind": "factor", "shape": [n], "seed": 0, "value": float(np.float32(factor))},
    ]


def packed_values(codes, scales, format):
    return reference.values(packing.unpack(codes, format).reshape(len(codes), -1), scales, format)


def as_operand(kind, arrays):
    if kind == "bf16":
        return arrays[0].view(ml_dtypes.bfloat16)
    return jaxmx.MXTensor(*arrays, kind)


@dataclasses.dataclass
class Writer:
    folder: Path
    target: str
    steps: int

    def module(self, name, function, *args):
        compiled = jaxmx.jit(function, target=self.target).lower(*args).compile()
        (self.folder / f"{name}.vmfb").write_bytes(compiled.vmfb)

    def chain(self, name, step, x, copies, steps):
        def run(x, copies):
            for number in range(steps):
                x = step(x, copies[number % len(copies)])
            return x

        self.module(f"{name}.chain", run, x, copies)

    def matmul(self, kind, m, n, k, *, timed):
        name = f"{kind}_{m}x{n}x{k}"
        recipes = [
            {"kind": "f32", "shape": [m, k], "seed": 0, "largest": 1},
            *weight_recipes(kind, n, k),
        ]
        x, *arrays = map(check.make_input, recipes)
        weights = as_operand(kind, arrays)
        rows, columns = map(spread, (m, n), SAMPLE if timed else (m, n))
        if kind == "bf16":
            exact = weights[columns].astype(np.float64)
        else:
            codes, scales, factor = (array[columns] for array in arrays)
            exact = packed_values(codes, scales, FORMATS[kind]) * factor.view(np.float32)[:, None]
        values, limits = reference.matmul(reference.as_bf16(x[rows]), exact)
        self.expect(name, rows, columns, values, limits)

        def step(x, w):
            return jaxmx.dot_general(x, w, (((1,), (1,)), ((), ())))

        self.module(name, step, x, weights)
        if not timed:
            return {"name": name, "inputs": recipes}
        steps = self.steps if m <= 64 else max(2, self.steps // 8)
        self.chain(name, step, x, [weights] * COPIES, steps)
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(weights))
        timing = {"steps": steps, "copies": COPIES, "bytes": size, "flops": 2 * m * n * k}
        return {"name": name, "inputs": recipes, "timing": timing}

    def round_trip(self, kind, size):
        """Quantize and then dequantize, which must be exact."""
        name, format = f"{kind}_round_trip_{size}x{size}", FORMATS[kind]
        recipe = {"kind": "f32", "shape": [size, size], "seed": 0, "largest": 5}
        x = check.make_input(recipe)
        rows, columns = map(spread, (size, size), SAMPLE)
        values = reference.values(*reference.quantize(x[rows], format), format)[:, columns]
        self.expect(name, rows, columns, values, np.zeros_like(values))

        def step(x, _=None):
            tensor_scale = 1.0 if format.scale == "e4m3" else None
            return jaxmx.dequantize(jaxmx.quantize(x, kind, tensor_scale=tensor_scale))

        steps = max(2, self.steps // 8)
        self.module(name, step, x)
        self.chain(name, step, x, [None], steps)
        moved = 2 * x.size * (4 + format.bits_per_element / 8)
        return {
            "name": name,
            "inputs": [recipe],
            "timing": {"steps": steps, "copies": 1, "bytes": moved, "flops": 0},
        }

    def expect(self, name, rows, columns, values, limits):
        np.savez_compressed(
            self.folder / f"{name}.npz",
            rows=rows,
            columns=columns,
            values=values,
            limits=limits.astype(np.float32),
        )


def write(folder, options):
    writer, size, cases = Writer(folder, options.target, options.steps), options.size, []
    for kind in track(options.formats, "Compiling"):
        cases += [writer.matmul(kind, *shape, timed=False) for shape in RAGGED]
        cases += [writer.matmul(kind, m, size, size, timed=True) for m in options.batches]
        cases += [writer.round_trip(kind, size)] if kind in FORMATS else []
    manifest = {"version": check.FORMAT_VERSION, "target": options.target, "cases": cases}
    (folder / "cases.json").write_text(json.dumps(manifest, indent=1))
    runtime = importlib.metadata.version("iree-base-runtime")
    (folder / "requirements.txt").write_text(f"numpy\niree-base-runtime=={runtime}\n")
    shutil.copy(check.__file__, folder)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where to write; it must not exist yet")
    parser.add_argument(
        "--target", choices=CUDA_TARGETS, default="sm_86", help="later cards run it too"
    )
    parser.add_argument("--formats", nargs="+", choices=KINDS, default=KINDS, metavar="FORMAT")
    parser.add_argument("--size", type=int, default=8192, help="K and N of the timed matmuls")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16, 2048], help="their M")
    parser.add_argument("--steps", type=int, default=64, help="matmuls in a timed chain")
    options = parser.parse_args(arguments)
    if options.folder.exists():
        parser.error(f"{options.folder} already exists")
    if options.size < 32 or options.size % 32 or options.steps < 2 or min(options.batches) < 1:
        parser.error("--size must be a multiple of 32, --steps at least 2 and --batches positive")
    options.folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.folder.parent) as scratch:
        partial = Path(scratch, "partial")
        partial.mkdir()
        write(partial, options)
        partial.rename(options.folder)
    size = sum(path.stat().st_size for path in options.folder.iterdir())
    print(f"Wrote {size / 1e6:.1f} MB. On the GPU machine, in {options.folder.name}:")
    print("  pip install -r requirements.txt && python check.py")


if __name__ == "__main__":
    main()
