"""Integer, bit and predicate instructions."""

import operator

import numpy as np

from tests.cuda.simulator.opcodes import ANY, INTEGER, instruction
from tests.cuda.simulator.threads import TYPES, literal


def divide(a, b):
    return (a - np.fmod(a, b)) // b


OPERATIONS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul.lo": operator.mul,
    "mad.lo": lambda a, b, c: a * b + c,
    "div": divide,
    "rem": np.fmod,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "popc": np.bitwise_count,
}


@instruction(rf"(?P<name>{'|'.join(OPERATIONS)})\.(?P<kind>{INTEGER}|pred)")
def operate(threads, target, *sources, name, kind):
    threads.write(target, OPERATIONS[name](*(threads.read(source, kind) for source in sources)))


@instruction(r"(?:mul|mad)\.(?P<part>wide|hi)\.(?P<kind>[us](?:16|32|64))")
def multiply_wide(threads, target, a, b, addend="0", *, part, kind):
    width = int(kind[1:])
    wide = object if width == 64 else TYPES[f"{kind[0]}{2 * width}"]
    product = threads.read(a, kind).astype(wide) * threads.read(b, kind).astype(wide)
    if part == "hi":
        threads.write(target, (product >> width).astype(TYPES[kind]) + threads.read(addend, kind))
    else:
        threads.write(target, product + threads.read(addend, f"{kind[0]}{2 * width}"))


@instruction(rf"sh(?P<direction>[lr])\.(?P<kind>{INTEGER})")
def shift(threads, target, source, amount, *, direction, kind):
    value = threads.read(source, kind)
    # NumPy, like PTX, shifts everything out when the count is the width.
    count = np.minimum(threads.read(amount, "u32"), 8 * value.itemsize).astype(value.dtype)
    threads.write(target, value << count if direction == "l" else value >> count)


def joined(threads, low, high):
    return threads.read(high, "b32").astype(np.uint64) << 32 | threads.read(low, "b32")


@instruction(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(threads, target, low, high, amount, *, direction, mode):
    count = threads.read(amount, "u32")
    count = count & 31 if mode == "wrap" else np.minimum(count, 32)
    both = joined(threads, low, high)
    threads.write(target, (both << count) >> 32 if direction == "l" else both >> count)


@instruction(r"bfe\.(?P<kind>[us](?:32|64))")
def extract_field(threads, target, source, start, length, *, kind):
    value = threads.read(source, kind)
    start, length = (threads.read(name, "u8").astype(value.dtype) for name in (start, length))
    spare = 8 * value.itemsize - length
    threads.write(target, ((value >> start) << spare) >> spare)


@instruction(r"bfi\.b32")
def insert_field(threads, target, field, into, start, length):
    start = threads.read(start, "u32") & 255
    mask = ((np.uint32(1) << (threads.read(length, "u32") & 255)) - 1) << start
    threads.write(
        target, threads.read(into, "b32") & ~mask | (threads.read(field, "b32") << start) & mask
    )


@instruction(r"clz\.(?P<kind>b32|b64)")
def count_leading_zeros(threads, target, source, *, kind):
    smeared = threads.read(source, kind)
    for distance in (1, 2, 4, 8, 16, 32):
        smeared = smeared | smeared >> distance
    threads.write(target, np.bitwise_count(~smeared))


@instruction(r"prmt\.b32")
def permute_bytes(threads, target, low, high, selector):
    pool, selector = joined(threads, low, high), threads.read(selector, "b32")
    result = np.zeros(threads.count, np.uint32)
    for position in range(4):
        choice = selector >> 4 * position
        byte = (pool >> (choice & 7) * 8).astype(np.uint32) & 255
        result |= np.where(choice & 8, (byte >> 7) * 255, byte) << 8 * position
    threads.write(target, result)


@instruction(r"lop3\.b32")
def logic_table(threads, target, a, b, c, table):
    a, b, c = (threads.read(name, "b32") for name in (a, b, c))
    result = np.zeros(threads.count, np.uint32)
    for row in range(8):
        if literal(table) >> row & 1:
            result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
    threads.write(target, result)


@instruction(rf"selp\.(?P<kind>{ANY})")
def select(threads, target, a, b, condition, *, kind):
    chosen = threads.read(condition, "pred")
    threads.write(target, np.where(chosen, threads.read(a, kind), threads.read(b, kind)))


@instruction(rf"cvt\.(?P<to>{INTEGER})\.(?P<kind>{INTEGER})")
def resize(threads, target, source, *, to, kind):
    threads.write(target, threads.read(source, kind).astype(TYPES[to]))


@instruction(rf"mov\.(?P<kind>{ANY})", r"cvta(?:\.to)?\.(?:global|local)\.(?P<kind>u64)")
def move(threads, target, source, *, kind):
    if isinstance(source, tuple):
        part = f"b{int(kind[1:]) // len(source)}"
        parts = np.stack([threads.read(name, part) for name in source], axis=1)
        threads.write(target, parts.view(TYPES[kind])[:, 0])
    elif isinstance(target, tuple):
        parts = threads.read(source, kind).view(TYPES[f"b{int(kind[1:]) // len(target)}"])
        for position, name in enumerate(target):
            threads.write(name, parts[position :: len(target)])
    else:
        threads.write(target, threads.read(source, kind))
