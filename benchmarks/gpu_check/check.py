"""Check and time jaxmx's CUDA kernels on this machine's GPU: `python check.py`.

It needs NumPy and the iree-base-runtime that requirements.txt names. With PyTorch installed, it
times bf16 cuBLAS beside each matmul. It exits 1 if a result is wrong.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path

import iree.runtime as rt
import numpy as np

FORMAT_VERSION = 1
ELEMENT_TYPES = {
    "float32": rt.HalElementType.FLOAT_32,
    "uint8": rt.HalElementType.UINT_8,
    "uint32": rt.HalElementType.UINT_32,
    "uint16": rt.HalElementType.BFLOAT_16,  # NumPy has no bf16
}


def make_input(recipe):
    """An array from its seed. A generator's raw bits are the same in every version of NumPy."""
    shape, kind = recipe["shape"], recipe["kind"]
    count = int(np.prod(shape))
    bits = np.random.PCG64(recipe["seed"]).random_raw(
        count if kind in ("f32", "bf16") else count // 8 + 1
    )
    if kind == "bytes":
        return (bits.view(np.uint8)[:count] & recipe["and"] | recipe["or"]).reshape(shape)
    if kind == "factor":
        return np.full(shape, recipe["value"], np.float32).view(np.uint32)
    values = ((bits >> 40).astype(np.float32) / 2**23 - 1) * np.float32(recipe["largest"])
    return (values if kind == "f32" else (values.view(np.uint32) >> 16).astype(np.uint16)).reshape(
        shape
    )


class Gpu:
    def __init__(self, index):
        self.device = rt.get_device(f"cuda://{index}")
        self.name = rt.get_driver("cuda").query_available_devices()[index]["name"]
        self.instance = rt.VmInstance()
        self.hal = rt.create_hal_module(self.instance, self.device)

    def upload(self, array):
        return self.device.allocator.allocate_buffer_copy(
            rt.MemoryType.DEVICE_LOCAL,
            rt.BufferUsage.DEFAULT,
            self.device,
            array,
            ELEMENT_TYPES[array.dtype.name],
        )

    def bind(self, path, views):
        """A function that runs the module on `views`, waits, and returns its result's view."""
        module = rt.VmModule.copy_buffer(self.instance, path.read_bytes())
        context, main = (
            rt.VmContext(self.instance, [self.hal, module]),
            module.lookup_function("main"),
        )

        def run():
            inputs, outputs = rt.VmVariantList(len(views)), rt.VmVariantList(1)
            for view in views:
                inputs.push_ref(view.ref)
            context.invoke(main, inputs, outputs)
            return outputs.get_as_object(0, rt.HalBufferView)

        return run


def worst_error(result, expected):
    """The largest error, as a share of what is allowed."""
    sample = result[np.ix_(expected["rows"], expected["columns"])].astype(np.float64)
    errors = np.abs(sample - expected["values"])
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = np.where(errors == 0, 0, errors / expected["limits"])
    return float(shares.max()) if np.isfinite(result).all() else float("inf")


def cublas_chains(shape, timing, index):
    """The same chains of bf16 matmuls in PyTorch, if it is there and sees the GPU."""
    try:
        import torch
    except ImportError:
        return []
    if not torch.cuda.is_available():
        return []
    options = {"device": f"cuda:{index}", "dtype": torch.bfloat16}
    size = shape[1]
    x = torch.randn(*shape, **options)
    weights = [torch.randn(size, size, **options) / size**0.5 for _ in range(timing["copies"])]

    def chain(steps):
        y = x
        for step in range(steps):
            y = torch.nn.functional.linear(y, weights[step % len(weights)])
        torch.cuda.synchronize(index)

    return [lambda: chain(1), lambda: chain(timing["steps"])]


def seconds_a_step(runs, steps, rounds):
    """`runs` are pairs of one step and a chain. Their difference leaves out the cost of a call."""
    times = [[] for _ in runs]
    for _ in range(rounds + 1):
        for run, taken in zip(runs, times, strict=True):
            start = time.perf_counter()
            run()
            taken.append(time.perf_counter() - start)
    medians = [statistics.median(taken[1:]) for taken in times]
    return [
        (chain - one) / (steps - 1) for one, chain in zip(medians[::2], medians[1::2], strict=True)
    ]


def run_case(gpu, folder, case, options):
    x, *weights = map(make_input, case["inputs"])
    views = [gpu.upload(array) for array in (x, *weights)]
    once = gpu.bind(folder / f"{case['name']}.vmfb", views)
    with np.load(folder / f"{case['name']}.npz") as expected:
        report = {"error": worst_error(rt.DeviceArray(gpu.device, once()).to_host(), expected)}
    if timing := case.get("timing"):
        # Steps take copies of the weights in turn, so that none is still in the L2 cache.
        copies = [gpu.upload(array) for _ in range(timing["copies"] - 1) for array in weights]
        runs = [once, gpu.bind(folder / f"{case['name']}.chain.vmfb", views + copies)]
        runs += cublas_chains(x.shape, timing, options.device) if weights else []
        own, *cublas = seconds_a_step(runs, timing["steps"], options.rounds)
        report |= {
            "us": own * 1e6,
            "GB/s": timing["bytes"] / own / 1e9,
            "TFLOP/s": timing["flops"] / own / 1e12,
        }
        if cublas:
            report |= {"cuBLAS us": cublas[0] * 1e6, "x cuBLAS": cublas[0] / own}
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=int, default=0, help="which GPU (default: 0)")
    parser.add_argument("--rounds", type=int, default=15, help="timed runs of each (default: 15)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    folder = Path(__file__).resolve().parent
    if not (folder / "cases.json").is_file():
        sys.exit(
            "cases.json is not beside this script; run the copy that write.py puts in its folder"
        )
    manifest = json.loads((folder / "cases.json").read_text())
    if manifest["version"] != FORMAT_VERSION:
        sys.exit(
            f"cases.json has version {manifest['version']}, and this script reads {FORMAT_VERSION}"
        )
    try:
        gpu = Gpu(options.device)
    except (RuntimeError, ValueError, IndexError) as error:
        sys.exit(f"cannot open GPU {options.device}: {str(error).splitlines()[0]}")

    columns = ("us", "GB/s", "TFLOP/s", "cuBLAS us", "x cuBLAS")
    print(f"{gpu.name}, with modules for {manifest['target']}")
    print(f"{'':<36}{'result':<8}{'error':>8}" + "".join(f"{name:>11}" for name in columns))
    failures = 0
    for case in manifest["cases"]:
        try:
            report = run_case(gpu, folder, case, options)
        except (RuntimeError, ValueError) as error:
            print(f"{case['name']:<36}FAILED  {str(error).splitlines()[0]}", flush=True)
            failures += 1
            continue
        passed = report["error"] <= 1
        failures += not passed
        figures = "".join(f"{report[name]:>11.2f}" for name in columns if name in report)
        print(
            f"{case['name']:<36}{'ok' if passed else 'WRONG':<8}{report['error']:>8.1%}{figures}",
            flush=True,
        )
    print(f"{len(manifest['cases']) - failures} of {len(manifest['cases'])} passed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
