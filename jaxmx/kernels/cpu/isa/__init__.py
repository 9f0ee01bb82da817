"""Instruction sets. Each is one file, behind the operations of `InstructionSet`."""

from jaxmx.kernels.cpu.isa import arm, x86
from jaxmx.kernels.cpu.isa.interface import InstructionSet
from jaxmx.targets import Target


def instruction_set(target: Target) -> InstructionSet:
    return (arm if target.is_arm else x86).instruction_set(target)
