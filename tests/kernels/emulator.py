"""Running a function's kernels as Arm code, under qemu-user.

The kernels are linked with a small program that maps its standard input. That file holds every
array, and a list of the workgroups to run.
"""

import mmap
import shutil
import struct
import subprocess

import jax
import numpy as np
from jax.extend.core import Literal
from llvmlite import binding

from jaxmx.compiler.libraries import QUERY, Library
from jaxmx.kernels import cpu
from jaxmx.kernels.launch import Launch
from jaxmx.lowering import calls
from jaxmx.targets import cpu_target, iree_tool

QEMU = shutil.which("qemu-aarch64") or shutil.which("qemu-aarch64-static")
# Each has its level's features and not the next one's, so a stray instruction stops the program.
CPUS = {"aarch64": "cortex-a72", "aarch64-dotprod": "neoverse-n1", "aarch64-i8mm": "max"}
BASE, SIZE = 1 << 32, 1 << 26  # of the mapping

# The file starts with the address of the first job. A job is the address of the next, the number
# of a launch, and the addresses of IREE's dispatch and workgroup states.
_PROGRAM = f"""
declare ptr @{QUERY}(i32, ptr)

; mov x8, x6; svc 0; ret. llvmlite has no assembler for other CPUs than its own.
@system_call = constant [3 x i32] [i32 u0xAA0603E8, i32 u0xD4000001, i32 u0xD65F03C0],
  section ".text.system_call", align 4

define void @_start() {{
start:
  call void @system_call(i64 {BASE}, i64 {SIZE}, i64 3, i64 17, i64 0, i64 0, i64 222)  ; mmap
  %library = call ptr @{QUERY}(i32 6, ptr null)
  %field = getelementptr ptr, ptr %library, i64 4
  %functions = load ptr, ptr %field
  %first = load ptr, ptr inttoptr (i64 {BASE} to ptr)
  br label %run
run:
  %place = phi ptr [%first, %start], [%next, %run]
  %job = load {{ptr, i64, ptr, ptr}}, ptr %place
  %next = extractvalue {{ptr, i64, ptr, ptr}} %job, 0
  %launch = extractvalue {{ptr, i64, ptr, ptr}} %job, 1
  %dispatch = extractvalue {{ptr, i64, ptr, ptr}} %job, 2
  %workgroup = extractvalue {{ptr, i64, ptr, ptr}} %job, 3
  %entry = getelementptr ptr, ptr %functions, i64 %launch
  %function = load ptr, ptr %entry
  call i32 %function(ptr null, ptr %dispatch, ptr %workgroup)
  %is_last = icmp eq ptr %next, null
  br i1 %is_last, label %end, label %run
end:
  call void @system_call(i64 0, i64 0, i64 0, i64 0, i64 0, i64 0, i64 93)  ; exit
  unreachable
}}
"""


class Emulator:
    def __init__(self, level, folder):
        self.level, self.folder, self.launches = level, folder, {}

    def jit(self, function):
        """A first pass finds the problems, so that one compilation serves them all."""

        def run(*args):
            jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
            leaves = jax.tree.leaves(args)
            jax.eval_shape(lambda: _evaluate(jaxpr, leaves, self._note))
            self._link()
            results = _evaluate(jaxpr, leaves, self._solve)
            return jax.tree.unflatten(jax.tree.structure(shapes), results)

        return run

    def _note(self, problem, operands):
        steps = cpu.generate(problem, cpu_target(self.level)).steps
        self.launches |= {step.name: step for step in steps if isinstance(step, Launch)}
        return [np.zeros(tensor.shape, calls.DTYPES[tensor.element]) for tensor in problem.results]

    def _link(self):
        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
        target = binding.Target.from_triple("aarch64-linux-gnu")
        machine = target.create_target_machine(codemodel="small")
        kernels = Library(list(self.launches.values()), cpu_target(self.level))
        (self.folder / "kernels.o").write_bytes(kernels.object_file())
        (self.folder / "start.o").write_bytes(machine.emit_object(binding.parse_assembly(_PROGRAM)))
        linker = iree_tool("iree.compiler", "_mlir_libs", "iree-lld")
        command = [linker, "-flavor", "gnu", "-static", "start.o", "kernels.o", "-o", "program"]
        subprocess.run(command, cwd=self.folder, check=True)

    def _solve(self, problem, operands):
        schedule = cpu.generate(problem, cpu_target(self.level))
        values = {schedule.operands[name]: np.asarray(x) for name, x in operands.items()}
        for step in schedule.steps:
            if isinstance(step, Launch):
                values |= self._run(step, values)
            else:
                source = values[step.source].reshape(step.source.tensor.shape)
                values[step.result] = source.swapaxes(-1, -2)
        return [values[array] for array in schedule.results]

    def _run(self, launch, values):
        outputs = {}
        for array, _ in launch.outputs:
            outputs[array] = np.empty(array.tensor.shape, calls.DTYPES[array.tensor.element])
            outputs[array].view(np.uint8).fill(0xFF)  # what a kernel leaves unwritten is NaN
        with (self.folder / "memory").open("w+b") as file:
            file.truncate(SIZE)
            with mmap.mmap(file.fileno(), SIZE) as memory:

                def place(data):
                    memory.seek(start := memory.tell() // 64 * 64 + 64)
                    memory.write(data)
                    return BASE + start

                def words(*numbers):
                    return place(struct.pack(f"<{len(numbers)}Q", *numbers))

                read = [place(values[array].tobytes()) for array, _ in launch.inputs]
                written = [place(x.tobytes()) for x in outputs.values()]
                dispatch, job = words(0, 0, 0, 0, words(*read, *written)), 0
                number = list(self.launches).index(launch.name)
                for x, y in np.ndindex(launch.grid):
                    job = words(job, number, dispatch, words(x | y << 32, 0))
                memory[:8] = struct.pack("<Q", job)
                command = [QEMU, "-cpu", CPUS[self.level], self.folder / "program"]
                subprocess.run(command, stdin=file, cwd=self.folder, check=True)
                for x, address in zip(outputs.values(), written, strict=True):
                    memory.seek(address - BASE)
                    x.flat = np.frombuffer(memory.read(x.nbytes), x.dtype)
        return outputs


def _evaluate(closed, arguments, solve):
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom):
        return atom.val if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        primitive, operands = equation.primitive, list(map(read, equation.invars))
        if primitive in calls.RULES:
            results = calls.RULES[primitive](solve, *operands, **equation.params)
        elif primitive.name == "jit":
            results = _evaluate(equation.params["jaxpr"], operands, solve)
        else:
            results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        values.update(zip(equation.outvars, jax.tree.leaves(results), strict=True))
    return list(map(read, jaxpr.outvars))
