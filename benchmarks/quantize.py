"""Time quantizing and dequantizing a 4096 × 4096 f32 matrix, against torchao.

python -m benchmarks.quantize
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import jaxmx
from benchmarks.timing import describe_machine, interleaved

TORCH_ELEMENTS = {"mxfp4": torch.float4_e2m1fn_x2, "mxfp8_e4m3": torch.float8_e4m3fn}


def compare(format: str, values: np.ndarray) -> dict[str, float]:
    x, x_torch, element = jnp.array(values), torch.from_numpy(values), TORCH_ELEMENTS[format]
    quantize = functools.partial(jaxmx.quantize, format=format)
    kernel, under_xla, dequantize = (
        jaxmx.jit(quantize),
        jax.jit(quantize),
        jaxmx.jit(jaxmx.dequantize),
    )
    packed, (scales, codes) = kernel(x), to_mx(x_torch, element, 32)

    def torch_dequantize() -> torch.Tensor:
        return to_dtype(codes, scales, element, 32, torch.float32)

    for result in (packed, under_xla(x)):
        np.testing.assert_array_equal(dequantize(result), torch_dequantize().numpy())
    return interleaved(
        {
            "quantize, torchao": lambda: to_mx(x_torch, element, 32),
            "quantize, jaxmx.jit": lambda: kernel(x),
            "quantize, jax.jit": lambda: jax.block_until_ready(under_xla(x)),
            "dequantize, torchao": torch_dequantize,
            "dequantize, jaxmx.jit": lambda: dequantize(packed),
        }
    )


def main() -> None:
    print(describe_machine())
    values = np.random.default_rng(0).standard_normal((4096, 4096), np.float32)
    for format in TORCH_ELEMENTS:
        seconds = compare(format, values)
        for name, time in seconds.items():
            peer = seconds[name.partition(",")[0] + ", torchao"]
            print(f"{format:11} {name:22} {time * 1e3:8.2f} ms {peer / time:7.1f}× torchao")


if __name__ == "__main__":
    main()
