"""64-bit Arm, which portable MLIR reaches by itself."""

from jaxmx.kernels.cpu.isa.interface import InstructionSet

NEON = InstructionSet(lanes=4, registers=32, widens_f16=True)
