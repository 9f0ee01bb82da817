"""Loads, stores, asynchronous copies and barriers."""

import numpy as np

from tests.cuda.simulator.opcodes import FLOAT, INTEGER, instruction
from tests.cuda.simulator.parser import PtxError
from tests.cuda.simulator.threads import TYPES

ACCESS = (
    r"\.(?P<space>global|const|shared|local)(?:\.nc)?(?:\.L1::no_allocate)?(?:\.L2::128B)?"
    rf"(?:\.v[24])?\.(?P<kind>{INTEGER}|{FLOAT})"
)


def addresses(threads, address, indices):
    return threads.read(address.base, "s64")[indices] + address.offset


def names(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def load_bytes(threads, space, address, size):
    """`[threads, size]` bytes, which are zeros for the inactive threads."""
    indices = threads.active_indices()
    data = threads.memory[space].load(indices, addresses(threads, address, indices), size)
    if threads.active is None:
        return data
    everyone = np.zeros((threads.count, size), np.uint8)
    everyone[indices] = data
    return everyone


@instruction(rf"ld\.param(?:::entry)?\.(?P<kind>{INTEGER})")
def load_parameter(threads, target, address, *, kind):
    value = threads.read(address.base, "b64") >> 8 * address.offset
    threads.write(target, value.astype(TYPES[kind]))


@instruction(f"ld{ACCESS}")
def load(threads, targets, address, *, space, kind):
    targets, dtype = names(targets), TYPES[kind]
    values = load_bytes(threads, space, address, len(targets) * dtype.itemsize).view(dtype)
    for position, target in enumerate(targets):
        threads.write(target, values[:, position])


@instruction(f"st{ACCESS}")
def store(threads, address, sources, *, space, kind):
    indices = threads.active_indices()
    values = np.stack([threads.read(name, kind)[indices] for name in names(sources)], axis=1)
    threads.memory[space].store(indices, addresses(threads, address, indices), values.view("u1"))


@instruction(r"cp\.async\.(?P<cache>ca|cg)\.shared\.global")
def start_copy(threads, target, source, size, *, cache):
    if size not in (("16",) if cache == "cg" else ("4", "8", "16")):
        raise PtxError(f"cp.async.{cache} cannot copy {size} bytes")
    indices = threads.active_indices()
    data = load_bytes(threads, "global", source, int(size))[indices]
    threads.memory["shared"].start_copy(indices, addresses(threads, target, indices), data)


@instruction(r"cp\.async\.commit_group")
def commit_copies(threads):
    threads.memory["shared"].commit(threads.active_indices())


@instruction(r"cp\.async\.wait_group")
def wait_for_copies(threads, groups_left):
    threads.memory["shared"].wait(threads.active_indices(), int(groups_left))


@instruction(r"bar\.sync", r"barrier(?:\.cta)?\.sync(?:\.aligned)?", together="block")
def barrier(threads, number):
    if number != "0":
        raise PtxError("only barrier 0 is simulated")
    threads.memory["shared"].barrier(threads.active_indices())


@instruction(r"(?P<action>ld|st)\.(?P<kind>[bus]8)")
def access_stack(threads, first, second, *, action, kind):
    """A generic address is modelled only where it is plainly on the stack."""
    if (second if action == "ld" else first).base != "%SP":
        raise PtxError(f"{action}.{kind} of a generic address")
    (load if action == "ld" else store)(threads, first, second, space="local", kind=kind)
