"""The native function that XLA calls to run a kernel. It never enters Python while it runs one.

A kernel is a few launches, whose workgroups are numbered straight through. The calling thread and
some of XLA's own take numbers from one counter. A workgroup waits only for those of earlier
launches, which running threads have already taken, so a helper that never starts holds up nobody.
"""

import ctypes
from ctypes import POINTER, Structure, c_int64, c_uint32, c_void_p
from typing import Any

from llvmlite import ir

from jaxmx.lowering.xla import ffi
from jaxmx.lowering.xla.native import Function, Place, Struct, Word, compile_module, load

# After this many looks at the counter, about 0.1 ms, a waiting thread takes short naps, which free
# its core for the thread that it awaits. Yielding would give a busy neighbour a whole time slice.
PATIENCE = 100_000
# A helper looks this many times, for about 15 µs, for the next kernel before it goes back to XLA's
# pool. Asking the pool again would wake one more thread, which then spins on a busy core.
LINGERING = 20_000
# A helper lingers at a seat, and a caller hands it a job by putting the job's address there.
SEATS, _EMPTY, _TAKEN = 64, 0, 1
_SEATS = ctypes.create_string_buffer(64 * SEATS)
_WRONG_COUNT = ctypes.create_string_buffer(b"jaxmx's kernel was given the wrong number of buffers")
_NO_MEMORY = ctypes.create_string_buffer(b"jaxmx's kernel is out of memory")
STATIC_MEMORY = (_SEATS, _WRONG_COUNT, _NO_MEMORY)


class LoadedLaunch(Structure):
    _fields_ = (
        ("function", c_void_p),
        ("start", c_int64),  # the number of its first workgroup
        ("stop", c_int64),
        ("width", c_int64),  # of its grid
        ("first_binding", c_int64),
    )


class LoadedKernel(Structure):
    """What XLA keeps as the state of a custom call."""

    _fields_ = (
        ("launches", POINTER(LoadedLaunch)),
        ("workgroups", c_int64),
        ("helpers", c_int64),  # the most that it has work for
        ("arguments", c_int64),
        ("results", c_int64),
        ("binding_count", c_int64),
        # For each binding of each launch, its place among the arguments and then the results.
        ("bindings", POINTER(c_int64)),
    )


class _Job(Structure):
    """One call. It is on the heap, since a helper may start after the call has returned."""

    _fields_ = (
        ("users", c_int64),
        ("taken", c_int64),
        ("finished", c_int64),
        ("kernel", POINTER(LoadedKernel)),
        ("addresses", c_void_p),  # the first of `binding_count`
    )


class _DispatchState(Structure):
    """IREE's `iree_hal_executable_dispatch_state_v0_t`, of which kernels read only one field."""

    _fields_ = (("sizes", c_int64 * 4), ("binding_ptrs", c_void_p), ("rest", c_int64 * 3))


class _WorkgroupState(Structure):
    """IREE's `iree_hal_executable_workgroup_state_v0_t`."""

    _fields_ = (("x", c_uint32), ("y", c_uint32), ("rest", c_int64 * 7))


class _Variable(Structure):
    _fields_ = (("value", c_int64),)


def build(type_id: int, answer_query: int) -> int:
    """The handler's address. It hands XLA's question about its version on to `answer_query`."""
    module = ir.Module()
    names = ("work", "leave", "help", "execute")
    work, leave, help, execute = (Function(module, name) for name in names)
    _write_work(work)
    _write_leave(leave)
    _write_help(help, work, leave)
    _write_execute(execute, work, leave, help, type_id, answer_query)
    return load(compile_module(module), "execute")


def build_no_operation() -> int:
    """A native function that does nothing, and so is safe to call even as Python exits."""
    module = ir.Module()
    Function(module, "nothing").give()
    return load(compile_module(module), "nothing")


def _libc(name: str) -> Any:
    return ctypes.cast(getattr(ctypes.CDLL(None), name), c_void_p).value


def _variable(f: Function, value: Any = 0) -> Any:
    return f.local(_Variable, value=value).field("value")


def _wait_for(f: Function, job: Struct, count: Any, looks: Any) -> None:
    looks.store(0)
    with f.repeat_while(lambda: job.field("finished").load_shared() < count):
        looks.store(looks.load() + 1)
        with f.when(looks.load() >= PATIENCE):
            f.call(_libc("usleep"), 1)


def _write_work(f: Function) -> None:
    """Run workgroups until none is left to take."""
    job = f.argument.points_to(_Job)
    dispatch, workgroup = f.local(_DispatchState), f.local(_WorkgroupState)
    current, number, looks = _variable(f, job.kernel.launches), _variable(f), _variable(f)

    def take() -> Any:
        number.store(job.field("taken").add_shared(1))
        return number.load() < job.kernel.workgroups

    with f.repeat_while(take):
        with f.repeat_while(lambda: number.load() >= current.load().points_to(LoadedLaunch).stop):
            current.store(current.load() + ctypes.sizeof(LoadedLaunch))
        launch = current.load().points_to(LoadedLaunch)
        _wait_for(f, job, launch.start, looks)
        addresses = job.field("addresses").address
        dispatch.field("binding_ptrs").store(addresses.item(launch.first_binding).address)
        place = number.load() - launch.start
        workgroup.field("x").store(place % launch.width)
        workgroup.field("y").store(place // launch.width)
        f.call(launch.function, 0, dispatch, workgroup)
        job.field("finished").add_shared(1)
    f.give()


def _write_leave(f: Function) -> None:
    job = f.argument.points_to(_Job)
    with f.when(job.field("users").add_shared(-1) == 1):
        f.call(_libc("free"), job)
    f.give()


def _seat(f: Function, number: Word) -> Place:
    # Each is on a cache line of its own.
    return Place(number * 64 + ctypes.addressof(_SEATS), 8)


def _write_help(f: Function, work: Function, leave: Function) -> None:
    job, number, looks = _variable(f, f.argument), _variable(f), _variable(f)
    with f.repeat_while(lambda: job.load() != _TAKEN):
        f.call(work, job.load())
        f.call(leave, job.load())
        number.store(0)
        with f.repeat_while(lambda: _seat(f, number.load()).swap_shared(_EMPTY, _TAKEN) != _EMPTY):
            number.store(number.load() + 1)
            with f.when(number.load() == SEATS):
                f.give()
        seat = _seat(f, number.load())
        looks.store(0)
        with f.repeat_while(lambda: looks.load() < LINGERING):
            looks.store(looks.load() + 1)
            with f.when(seat.load_shared() != _TAKEN):
                looks.store(LINGERING)
        job.store(seat.swap_shared(_TAKEN, _EMPTY))
        with f.when(job.load() != _TAKEN):
            seat.swap_shared(job.load(), _EMPTY)
    f.give()


def _write_execute(
    f: Function, work: Function, leave: Function, help: Function, type_id: int, answer_query: int
) -> None:
    frame = f.argument.points_to(ffi.CallFrame)

    def request(kind: Any, **fields: Any) -> Struct:
        return f.local(kind, struct_size=ctypes.sizeof(kind), **fields)

    def refuse(condition: Any, code: int, message: Any) -> None:
        with f.when(condition):
            error = request(ffi.Error_Create_Args, errc=code, message=ctypes.addressof(message))
            f.give(f.call(frame.api.XLA_FFI_Error_Create, error))

    extension = frame.extension_start
    with f.when(extension.address != 0):  # noqa: SIM117
        with f.when(extension.extension_base.type == ffi.METADATA_EXTENSION):
            f.give(f.call(answer_query, frame))

    state = request(ffi.State_Get_Args, ctx=frame.ctx, stage=ffi.INSTANTIATE_STAGE, type_id=type_id)
    error = f.call(frame.api.XLA_FFI_State_Get, state)
    with f.when(error != 0):
        f.give(error)
    kernel = state.state.points_to(LoadedKernel)
    refuse(frame.args.size != kernel.arguments, ffi.INVALID_ARGUMENT, _WRONG_COUNT)
    refuse(frame.rets.size != kernel.results, ffi.INVALID_ARGUMENT, _WRONG_COUNT)

    job = f.call(_libc("calloc"), 1, kernel.binding_count * 8 + ctypes.sizeof(_Job)).points_to(_Job)
    refuse(job.address == 0, ffi.RESOURCE_EXHAUSTED, _NO_MEMORY)
    job.field("users").store(1)
    job.field("kernel").store(kernel)
    _find_addresses(f, frame, kernel, job)

    # Where XLA has no pool of threads, it answers with an error, and this thread works alone.
    threads, asked = _variable(f), _variable(f)
    counting = request(ffi.ThreadPool_NumThreads_Args, ctx=frame.ctx, num_threads=threads.address)
    scheduling = request(ffi.ThreadPool_Schedule_Args, ctx=frame.ctx, task=help, data=job)
    discarding = request(ffi.Error_Destroy_Args)

    def discard(error: Any) -> None:
        discarding.field("error").store(error)
        f.call(frame.api.XLA_FFI_Error_Destroy, discarding)

    error = f.call(frame.api.XLA_FFI_ThreadPool_NumThreads, counting)
    with f.when(error != 0):
        discard(error)
    with f.when(kernel.helpers < threads.load()):
        threads.store(kernel.helpers + 1)
    number, seats = _variable(f), _variable(f, threads.load() + -1)
    with f.when(seats.load() >= SEATS):
        seats.store(SEATS)
    with f.repeat_while(lambda: number.load() < seats.load()):
        job.field("users").add_shared(1)
        held = _seat(f, number.load()).swap_shared(_TAKEN, job)
        with f.when(held == _TAKEN):
            asked.store(asked.load() + 1)
        with f.when(held != _TAKEN):
            job.field("users").add_shared(-1)
        number.store(number.load() + 1)
    with f.repeat_while(lambda: asked.load() + 1 < threads.load()):
        asked.store(asked.load() + 1)
        job.field("users").add_shared(1)
        error = f.call(frame.api.XLA_FFI_ThreadPool_Schedule, scheduling)
        with f.when(error != 0):
            discard(error)
            f.call(leave, job)

    f.call(work, job)
    _wait_for(f, job, kernel.workgroups, _variable(f))
    f.give(f.call(leave, job))


def _find_addresses(f: Function, frame: Struct, kernel: Struct, job: Struct) -> None:
    number, buffer = _variable(f), _variable(f)
    with f.repeat_while(lambda: number.load() < kernel.binding_count):
        place = kernel.bindings.address.item(number.load()).load()
        with f.when(place < kernel.arguments):
            buffer.store(frame.args.args.item(place).load())
        with f.when(place >= kernel.arguments):
            buffer.store(frame.rets.rets.item(place - kernel.arguments).load())
        data = buffer.load().points_to(ffi.Buffer).data
        job.field("addresses").address.item(number.load()).store(data)
        number.store(number.load() + 1)
