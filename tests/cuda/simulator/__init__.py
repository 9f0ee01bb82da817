"""A simulated NVIDIA GPU, which IREE's real CUDA driver runs real modules on.

It needs NumPy and a C compiler. It models what a kernel computes and whether it may do so. It does
not model time, most races on global memory, or the tensor cores' internal rounding.
"""

from tests.cuda.simulator.driver import SimulatedGpu, build_driver, find_c_compiler
from tests.cuda.simulator.launch import Launch, launch
from tests.cuda.simulator.parser import PtxError

__all__ = ["Launch", "PtxError", "SimulatedGpu", "build_driver", "find_c_compiler", "launch"]
