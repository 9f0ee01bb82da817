"""IREE's pages of diagnostics as one line, with the operation and where the user wrote it.

This loads IREE's compiler.
"""

import contextlib
import re
import signal
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iree.compiler import ir
from jax.extend.mlir import ir as jax_ir
from jax.interpreters import mlir

from jaxmx.compiler.process import was_stopped
from jaxmx.errors import CompileError
from jaxmx.lowering.iree.isolation import distinct_operations, isolated, walk
from jaxmx.targets import Target

Compile = Callable[[bytes], subprocess.CompletedProcess[bytes]]
Located = Callable[[], str] | None

LONGEST_REASON = 160
# Without locations of its own, an operation is known by its line in the text that was parsed.
_TEXT_LINE = re.compile(r'(?:^-|"-"):(\d+):\d+', re.MULTILINE)
_FRAME = re.compile(r'"((?:[^"\\]|\\.)*)":(\d+):\d+')
_ERROR = re.compile(r"(?:error|LLVM ERROR): (?:\"-\":\d+:\d+: )?(.+)")


@contextlib.contextmanager
def explaining_syntax(stablehlo: str, with_locations: Located, target: Target) -> Iterator[None]:
    try:
        yield
    except ir.MLIRError as error:
        culprit = _describe(_text_lines(str(error)), stablehlo, with_locations)
        raise _error(culprit, target, f"it cannot parse it ({_reason(str(error))})") from None


def describe_second_try(first: subprocess.CompletedProcess[bytes], target: Target) -> str:
    reason = _reason(first.stderr.decode(errors="replace"))
    return (
        f"IREE failed on this function for {target.name} ({reason}), so jaxmx compiled it with "
        "fewer optimizations; its results are right, but it may be slower"
    )


def explain(
    result: subprocess.CompletedProcess[bytes],
    stablehlo: str,
    with_locations: Located,
    target: Target,
    compile: Compile,
) -> CompileError:
    if was_stopped(result):
        return CompileError(
            f"IREE's compiler was stopped by {signal.Signals(-result.returncode).name}; "
            "if nobody did that, the machine may be out of memory"
        )
    report = result.stderr.decode(errors="replace")
    first_error = re.split(r"\n(?=\S+: error: )", report[report.find("-:") :], maxsplit=1)[0]
    culprit = _describe(_text_lines(first_error), stablehlo, with_locations)
    # A crash, or an error of the linker's, points at nothing.
    culprit = culprit or _describe(_search(stablehlo, compile), stablehlo, with_locations)
    has_crashed = result.returncode != 1 and not _ERROR.search(report)
    return _error(culprit, target, "its compiler crashed" if has_crashed else _reason(report))


def _error(culprit: str | None, target: Target, reason: str) -> CompileError:
    return CompileError(
        f"IREE cannot compile {culprit or 'this function'} for {target.name}: {reason}; "
        "write it another way, or run it under jax.jit"
    )


def _reason(report: str) -> str:
    found = _ERROR.search(report)
    text = found[1] if found else next(iter(report.strip().splitlines()), "it gave no reason")
    # What follows is the operation, printed in full.
    text = re.split(r": (?:%|\"\w+\.)", text)[0]
    return text if len(text) <= LONGEST_REASON else text[:LONGEST_REASON] + "..."


def _text_lines(report: str) -> list[int]:
    """The lines of an operation and of the calls that lead to it."""
    return [int(line) for line in _TEXT_LINE.findall(report)]


def _search(stablehlo: str, compile: Compile) -> list[int]:
    """The lines of an operation that fails by itself, found by halving."""
    with ir.Context(), ir.Location.unknown():
        module = ir.Module.parse(stablehlo)
        suspects = distinct_operations(module)

        def fails(operations: Sequence[Any]) -> bool:
            return bool(operations) and compile(isolated(operations)).returncode != 0

        if not fails(suspects):
            return []
        while len(suspects) > 1:
            half = len(suspects) // 2
            suspects = suspects[:half] if fails(suspects[:half]) else suspects[half:]
        return _text_lines(str(suspects[0].location)) if fails(suspects) else []


def _describe(lines: list[int], stablehlo: str, with_locations: Located) -> str | None:
    """Name the operation on the first of these lines, with the first source line among them."""
    # JAX's parser knows the dialects that IREE's may have refused.
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        try:
            plain = jax_ir.Module.parse(stablehlo)
            located = jax_ir.Module.parse(with_locations()) if with_locations else plain
        except jax_ir.MLIRError:
            return None
        by_line = {
            line: twin
            for operation, twin in zip(walk(plain), walk(located), strict=False)
            for line in _text_lines(str(operation.location))
            if operation.name not in ("builtin.module", "func.func")
        }
        chain = [by_line[line] for line in lines if line in by_line]
        if not chain:
            return None
        chain += _callers(chain[-1], list(by_line.values()))
        frames = (frame for op in chain for frame in _FRAME.findall(str(op.location)))
        source = next((f" at {_unescape(path)}:{line}" for path, line in frames if path != "-"), "")
        return _name(chain[0]) + source


def _callers(operation: Any, operations: list[Any]) -> list[Any]:
    function = operation
    while function.parent and function.name != "func.func":
        function = function.parent
    if function.name != "func.func":
        return []
    name = function.attributes["sym_name"].value
    calls = (
        x for x in operations if x.name == "func.call" and x.attributes["callee"].value == name
    )
    call = next(calls, None)
    return [call, *_callers(call, operations)] if call else []


def _name(operation: Any) -> str:
    name = operation.name
    if name == "stablehlo.custom_call":
        name = f"the call to {operation.attributes['call_target_name'].value}"
    types = ", ".join(
        str(value.type).removeprefix("tensor<")[:-1] for value in list(operation.operands)[:3]
    )
    return f"{name} of {types}" if types else name


def _unescape(text: str) -> str:
    """MLIR prints the bytes of a path that are not ASCII in hexadecimal."""
    return re.sub(
        rb"\\([0-9A-F]{2}|.)",
        lambda m: bytes.fromhex(m[1].decode()) if len(m[1]) == 2 else m[1],
        text.encode(),
    ).decode(errors="replace")
