"""Writing a small native function in Python, over ctypes structures, and loading machine code.

Every value is a 64-bit integer, addresses too. This loads llvmlite.
"""

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir

WORD = ir.IntType(64)


class Function:
    """A function of one argument. Operations on its values append instructions to it."""

    def __init__(self, module: ir.Module, name: str) -> None:
        self.function = ir.Function(module, ir.FunctionType(WORD, [WORD]), name)
        self.code = ir.IRBuilder(self.function.append_basic_block())
        self.argument = Word(self, self.function.args[0])

    def word(self, value: Any) -> Any:
        if isinstance(value, Function):
            return self.code.ptrtoint(value.function, WORD)
        if isinstance(value, Struct):
            return value.address.value
        return value.value if isinstance(value, Word) else WORD(value)

    def local(self, kind: type[ctypes.Structure], **fields: Any) -> "Struct":
        """A structure on the stack, which is zero but for `fields`. Not for use in a loop."""
        memory = ir.ArrayType(ir.IntType(8), ctypes.sizeof(kind))
        place = self.code.alloca(memory)
        place.align = 16
        self.code.store(memory(None), place)
        struct = Word(self, self.code.ptrtoint(place, WORD)).points_to(kind)
        for name, value in fields.items():
            struct.field(name).store(value)
        return struct

    def call(self, target: Any, *arguments: Any) -> "Word":
        kind = ir.FunctionType(WORD, [WORD] * len(arguments)).as_pointer()
        callee = self.code.inttoptr(self.word(target), kind)
        return Word(self, self.code.call(callee, list(map(self.word, arguments))))

    def when(self, condition: Any) -> Any:
        return self.code.if_then(condition)

    @contextlib.contextmanager
    def repeat_while(self, condition: Callable[[], Any]) -> Iterator[None]:
        test, body, end = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(condition(), body, end)
        self.code.position_at_end(body)
        yield
        self.code.branch(test)
        self.code.position_at_end(end)

    def give(self, result: Any = 0) -> None:
        self.code.ret(self.word(result))


def _operation(name: str) -> Any:
    def method(self: "Word", other: Any) -> "Word":
        return Word(self.owner, getattr(self.owner.code, name)(self.value, self.owner.word(other)))

    return method


def _comparison(sign: str) -> Any:
    def method(self: "Word", other: Any) -> Any:
        return self.owner.code.icmp_signed(sign, self.value, self.owner.word(other))

    return method


class Word:
    def __init__(self, owner: Function, value: Any) -> None:
        self.owner, self.value = owner, value

    __add__, __sub__, __mul__ = map(_operation, ("add", "sub", "mul"))
    __floordiv__, __mod__ = map(_operation, ("udiv", "urem"))
    __lt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", ">=", "==", "!="))

    def points_to(self, kind: type[ctypes.Structure]) -> "Struct":
        return Struct(self, kind)

    def item(self, index: Any) -> "Place":
        """An element of the array of words at this address."""
        return Place(self + index * 8, 8)


class Place:
    """An unsigned integer in memory, of `size` bytes."""

    def __init__(self, address: Word, size: int) -> None:
        self.address, self._owner, self._kind = address, address.owner, ir.IntType(8 * size)
        self._pointer = self._owner.code.inttoptr(address.value, self._kind.as_pointer())

    def load(self) -> Word:
        return Word(self._owner, self._owner.code.zext(self._owner.code.load(self._pointer), WORD))

    def store(self, value: Any) -> None:
        code = self._owner.code
        code.store(code.trunc(self._owner.word(value), self._kind), self._pointer)

    def load_shared(self) -> Word:
        """A word that other threads add to. What they wrote before is then visible too."""
        return Word(self._owner, self._owner.code.load_atomic(self._pointer, "acquire", 8))

    def add_shared(self, amount: int) -> Word:
        """Add to such a word. Returns what it was before."""
        before = self._owner.code.atomic_rmw("add", self._pointer, WORD(amount), "acq_rel")
        return Word(self._owner, before)

    def swap_shared(self, expected: Any, value: Any) -> Word:
        """Store `value` in such a word if it holds `expected`. Returns what it held."""
        code, words = self._owner.code, map(self._owner.word, (expected, value))
        outcome = code.cmpxchg(self._pointer, *words, "acq_rel", "acquire")
        return Word(self._owner, code.extract_value(outcome, 0))


class Struct:
    """A structure in memory. Reading an attribute loads that field."""

    def __init__(self, address: Word, kind: type[ctypes.Structure]) -> None:
        self.address, self._kind = address, kind

    def field(self, name: str) -> Place:
        layout = getattr(self._kind, name)
        return Place(self.address + layout.offset, layout.size)

    def __getattr__(self, name: str) -> Any:
        kind: Any = next(field[1] for field in self._kind._fields_ if field[0] == name)
        if issubclass(kind, ctypes.Structure):
            return Struct(self.address + getattr(self._kind, name).offset, kind)
        value = self.field(name).load()
        return value.points_to(kind._type_) if hasattr(kind, "contents") else value


def compile_module(module: ir.Module) -> bytes:
    return _machine().emit_object(binding.parse_assembly(str(module)))


def load(object_file: bytes, symbol: str) -> int:
    """Link an object file into this process for good, and return the address of a symbol."""
    linking = binding.JITLibraryBuilder().add_object_img(object_file).add_current_process()
    library = linking.export_symbol(symbol).link(_linker(), f"library{next(_numbers)}")
    # Any of XLA's threads may be running its code, even as Python exits.
    library.detach()
    return library[symbol]


_numbers = itertools.count()


@functools.cache
def _machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(opt=1, reloc="pic")


@functools.cache
def _linker() -> Any:
    _machine()
    return binding.create_lljit_compiler(use_jit_link=True)
