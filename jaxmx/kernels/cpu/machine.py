"""What a CPU's vector unit offers, and the x86 instructions that portable MLIR cannot spell."""

from dataclasses import dataclass

from jaxmx.kernels.builder import Value, constant, emit, names
from jaxmx.targets import Target


@dataclass(frozen=True)
class Machine:
    lanes: int  # f32 values in a register
    registers: int
    features: frozenset[str] = frozenset()

    @classmethod
    def of(cls, target: Target) -> "Machine":
        if target.level == "aarch64":
            # Named after x86's feature for widening f16, which every aarch64 can do.
            return cls(4, 32, frozenset({"f16c"}))
        if "avx512bw" in target.features:
            return cls(16, 32, target.features)
        return cls(8 if "avx2" in target.features else 4, 16, target.features)

    def has(self, feature: str) -> bool:
        return feature in self.features


def _intrinsic(name: str, element: str, lanes: int, *operands: Value) -> Value:
    types = ", ".join(operand.type for operand in operands)
    call = f'llvm.call_intrinsic "llvm.x86.{name}"({names(operands)}) : ({types}) -> $T'
    return emit(call, element, lanes)


def _assembly(instruction: str, total: Value, a: Value, b: Value) -> Value:
    """`total` updated in place by an instruction of two more operands."""
    types = f"{total.type}, {a.type}, {b.type}"
    text = f'llvm.inline_asm "{instruction} $3, $2, $0", "=v,0,v,v" {total}, {a}, {b}'
    return emit(f"{text} : ({types}) -> $T", total.element, total.lanes)


def look_up_bytes(table: Value, indices: Value) -> Value:
    """Each byte picks from the 16 table bytes of its own 128-bit lane."""
    name = {32: "avx2.pshuf.b", 64: "avx512.pshuf.b.512"}[len(indices)]
    return _intrinsic(name, "i8", len(indices), table, indices)


def look_up_among_128(tables: list[Value], indices: Value) -> Value:
    """Each of 64 bytes picks from two tables of 64 bytes. The top index bit is ignored."""
    return _intrinsic("avx512.vpermi2var.qi.512", "i8", 64, tables[0], indices, tables[1])


def look_up_words(tables: list[Value], indices: Value) -> Value:
    """Each of 32 words picks from one or two tables of 32 words. Higher index bits are ignored."""
    if len(tables) == 1:
        return _intrinsic("avx512.permvar.hi.512", "i16", 32, tables[0], indices)
    return _intrinsic("avx512.vpermi2var.hi.512", "i16", 32, tables[0], indices, tables[1])


def times_power_of_two(values: Value, exponents: Value) -> Value:
    """values × 2**exponents for 16 lanes, where the exponents are floats of any size, or NaN."""
    all_lanes, current_rounding = constant(-1, "i16"), constant(4, "i32")
    operands = (values, exponents, values, all_lanes, current_rounding)
    return _intrinsic("avx512.mask.scalef.ps.512", "f32", 16, *operands)


def add_bf16_products(total: Value, a: Value, b: Value) -> Value:
    """Add to each f32 lane the products of the two bf16 in that i32 lane of `a` and `b`."""
    # LLVM's intrinsic takes bf16 vectors, which IREE would rewrite to another type.
    return _assembly("vdpbf16ps", total, a, b)


def add_byte_products(total: Value, unsigned: Value, signed: Value) -> Value:
    """Add to each i32 lane the products of that lane's four bytes."""
    return _assembly("vpdpbusd", total, unsigned, signed)


def byte_pair_products(unsigned: Value, signed: Value) -> Value:
    """The i16 sums of neighbouring bytes' products, saturated."""
    name = {32: "avx2.pmadd.ub.sw", 64: "avx512.pmaddubs.w.512"}[len(signed)]
    return _intrinsic(name, "i16", len(signed) // 2, unsigned, signed)


def word_pair_products(a: Value, b: Value) -> Value:
    """The i32 sums of neighbouring words' products."""
    name = {16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}[len(a)]
    return _intrinsic(name, "i32", len(a) // 2, a, b)
