"""64-bit Arm: NEON, with its dot-product and i8mm extensions."""

from jaxmx.kernels.builder import Value
from jaxmx.kernels.cpu.isa.interface import InstructionSet, intrinsic
from jaxmx.targets import Target


def instruction_set(target: Target) -> InstructionSet:
    return Arm(
        lanes=4,
        registers=32,
        widens_f16=True,
        has_byte_tables=True,
        has_signed_byte_dots="dotprod" in target.features,
        has_byte_matrices="i8mm" in target.features,
    )


class Arm(InstructionSet):
    def look_up_bytes(self, table: Value, indices: Value) -> Value:
        return intrinsic("aarch64.neon.tbl1", "i8", 16, table, indices)

    def add_signed_byte_products(self, total: Value, a: Value, b: Value) -> Value:
        return intrinsic("aarch64.neon.sdot", "i32", 4, total, a.view("i8"), b.view("i8"))

    def add_byte_matrix_product(self, total: Value, a: Value, b: Value) -> Value:
        return intrinsic("aarch64.neon.smmla", "i32", 4, total, a.view("i8"), b.view("i8"))
