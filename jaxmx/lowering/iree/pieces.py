"""Cutting a large program into pieces that run one after another.

Several of IREE's passes take time that grows with the square of a function's arguments and results,
even if it only calls other functions. So each piece is a public function, which the runtime calls.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jaxmx import jaxprs
from jaxmx.lowering.iree import donation, linking
from jaxmx.lowering.iree.closures import inline_calls
from jaxmx.lowering.iree.program import Program, is_key

# Sizes count an argument as 1, a result as 3, and an operation by `_size`.
LARGEST_WHOLE = 3000  # a decoding step of 30 transformer layers is below this
PIECE_SIZE = 600
_RESULT_SIZE = 3

# These cost nothing once fused, so each piece that needs one has its own.
_VIEWS = ("broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "transpose")
_HEAVY = (
    "dot",
    "fused",
    "reduce_",
    "conv_",
    "scatter",
    "dynamic_update",
    "scan",
    "while",
    "cond",
    "remat",
)


class Piece(NamedTuple):
    """Values have numbers: the whole program's inputs, then its results, then those in between."""

    program: Program
    inputs: list[int]
    outputs: list[int]
    last_reads: list[int]  # the values in between that no later piece needs


def cut(program: Program) -> list[Piece] | None:
    """The pieces, in order, or None if the program is best compiled whole."""
    ends = len(program.inputs) + _RESULT_SIZE * len(program.outputs)
    if not program.outputs or ends + _total_size(program.jaxpr) <= LARGEST_WHOLE:
        return None
    with jax.enable_x64(program.x64), jax.set_mesh(None):
        closed = inline_calls(program.jaxpr)
        if any(equation.effects for equation in closed.eqns):
            return None
        drafts = _Cutter(closed.jaxpr).drafts()
    return _connect(program, closed, drafts)


class Code(NamedTuple):
    as_text: Callable[[bool], str]  # StableHLO, with or without source locations
    names: list[str]  # of the function for each piece, or for the whole
    aliases: donation.Aliases


def lower(whole: Program, pieces: list[Piece] | None, *, kernels: bool) -> Code:
    """One module for all pieces, so that they share kernels. Equal pieces share a function."""
    if not pieces:
        main = whole.lower(kernels=kernels)
        return Code(lambda lines: main.as_text(debug_info=lines), ["main"], {"main": whole.aliases})
    known: dict[tuple[str, str], str] = {}
    names, functions, aliases = [], {}, {}
    for program in (piece.program for piece in pieces):
        lowered = program.lower(kernels=kernels)
        name = known.setdefault((lowered.as_text(), repr(program.aliases)), f"piece{len(known)}")
        names.append(name)
        functions[name], aliases[name] = lowered, program.aliases

    def as_text(lines: bool) -> str:
        texts = {name: each.as_text(debug_info=lines) for name, each in functions.items()}
        return linking.link(
            {name: linking.Function(x) for name, x in texts.items()}, locations=lines
        )

    return Code(as_text, names, aliases)


def _is_heavy(equation: JaxprEqn) -> bool:
    """Whether it makes a kernel of its own, where others fuse into the kernel that reads them."""
    name = equation.primitive.name
    return name != "reduce_precision" and any(part in name for part in _HEAVY)


def _size(equation: JaxprEqn) -> float:
    return 1 if _is_heavy(equation) else 1 / 8


def _total_size(jaxpr: Any) -> float:
    bodies = ((equation, jaxprs.called_jaxpr(equation)) for equation in jaxpr.eqns)
    return sum(_size(equation) if body is None else _total_size(body) for equation, body in bodies)


def _can_cross(aval: Any) -> bool:
    """Whether a function can take and give such a value."""
    if not isinstance(dtype := getattr(aval, "dtype", None), np.dtype):
        return dtype is not None and is_key(aval)
    is_plain = dtype.kind in "biuc" or dtype in (jnp.bfloat16, np.float16, np.float32, np.float64)
    return is_plain and jax.dtypes.canonicalize_dtype(dtype) == dtype


def _variables(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


@dataclasses.dataclass
class _Draft:
    equations: list[JaxprEqn] = dataclasses.field(default_factory=list)
    made: set[Any] = dataclasses.field(default_factory=set)
    taken: dict[Any, None] = dataclasses.field(default_factory=dict)  # from outside, in order
    results: list[int] = dataclasses.field(default_factory=list)  # places in the whole program's
    size: float = 0


class _Cutter:
    """Heavy equations keep their order. Any other waits for its first reader, to fuse with it.

    An optimizer makes several passes over all leaves, and this brings each leaf's steps together.
    """

    def __init__(self, jaxpr: Any) -> None:
        self._jaxpr = jaxpr
        self._makers = {value: equation for equation in jaxpr.eqns for value in equation.outvars}
        self._places: dict[Any, list[int]] = {}  # of the results that no piece gives yet
        for place, atom in enumerate(jaxpr.outvars):
            self._places.setdefault(id(atom), []).append(place)
        self._placed: set[Any] = set()
        self._drafts = [_Draft()]

    def drafts(self) -> list[_Draft]:
        # With like results side by side, many pieces come out equal, and are compiled once.
        results = sorted(self._jaxpr.outvars, key=lambda x: (x.aval.shape, str(x.aval.dtype)))
        for atom in [*self._heavy_values(), *results]:
            if self._drafts[-1].size >= PIECE_SIZE:
                self._drafts.append(_Draft())
            for equation in self._makers_of([atom], self._placed.__contains__):
                self._placed.update(equation.outvars)
                if not self._is_repeated(equation):
                    # Only a very long chain is cut where it could have fused.
                    if self._drafts[-1].size >= 2 * PIECE_SIZE:
                        self._drafts.append(_Draft())
                    self._add(equation)
            if id(atom) in self._places:
                self._provide([atom])
                self._give(atom)
        return [draft for draft in self._drafts if draft.size]

    def _heavy_values(self) -> list[Any]:
        """A result of each heavy equation that the program needs."""
        needed, found = set(_variables(self._jaxpr.outvars)), []
        for equation in reversed(self._jaxpr.eqns):
            if used := [value for value in equation.outvars if value in needed]:
                needed.update(_variables(equation.invars))
                found += used[:1] if _is_heavy(equation) else []
        return found[::-1]

    def _is_repeated(self, equation: JaxprEqn) -> bool:
        can_cross = all(_can_cross(value.aval) for value in equation.outvars)
        return equation.primitive.name in _VIEWS or not can_cross

    def _makers_of(self, atoms: Iterable[Any], has: Callable[[Any], bool]) -> Iterator[JaxprEqn]:
        """The equations that lead to `atoms`, in order. Note each, so that `has` knows of it."""
        pending = [(value, False) for value in reversed(_variables(atoms))]
        while pending:
            value, is_ready = pending.pop()
            if value not in self._makers or has(value):
                continue
            if is_ready:
                yield self._makers[value]
            else:
                operands = reversed(_variables(self._makers[value].invars))
                pending += [(value, True), *((operand, False) for operand in operands)]

    def _provide(self, atoms: Iterable[Any]) -> None:
        """Make values available in the last piece."""
        draft = self._drafts[-1]

        def needs_no_repeat(value: Any) -> bool:
            return value in draft.made or not self._is_repeated(self._makers[value])

        for equation in self._makers_of(atoms, needs_no_repeat):
            self._append(equation)
        self._take(atoms)

    def _add(self, equation: JaxprEqn) -> None:
        self._provide(equation.invars)
        self._append(equation)
        for value in equation.outvars:
            self._give(value)

    def _append(self, equation: JaxprEqn) -> None:
        draft = self._drafts[-1]
        self._take(equation.invars)
        draft.equations.append(equation)
        draft.made.update(equation.outvars)
        draft.size += _size(equation)

    def _take(self, atoms: Iterable[Any]) -> None:
        draft = self._drafts[-1]
        for value in _variables(atoms):
            if value not in draft.made and value not in draft.taken:
                draft.taken[value] = None
                draft.size += 1

    def _give(self, atom: Any) -> None:
        places = self._places.pop(id(atom), [])
        self._drafts[-1].results += places
        self._drafts[-1].size += _RESULT_SIZE * len(places)


def _connect(whole: Program, closed: Any, drafts: list[_Draft]) -> list[Piece]:
    jaxpr, first_result = closed.jaxpr, len(whole.inputs)
    first_between = first_result + len(whole.outputs)
    constants = dict(zip(jaxpr.constvars, closed.consts, strict=True))
    numbers = {value: number for number, value in enumerate(jaxpr.invars)}
    last_reader = {value: draft for draft in drafts for value in draft.taken}
    # The donated arguments, and later what has taken over their memory.
    donated = {alias.argument for alias in whole.aliases.values()}
    pieces, count = [], first_between
    for draft in drafts:
        taken = [value for value in draft.taken if value not in constants]
        inputs = [numbers[value] for value in taken]
        given = [jaxpr.outvars[place] for place in draft.results]
        outputs = [first_result + place for place in draft.results]
        for atom, number in zip(given, outputs, strict=True):
            if not isinstance(atom, Literal):
                numbers.setdefault(atom, number)
        for value in (value for equation in draft.equations for value in equation.outvars):
            if value in last_reader and value not in numbers:
                numbers[value], count = count, count + 1
                given.append(value)
                outputs.append(numbers[value])

        used = [value for value in draft.taken if value in constants]
        body = jaxpr.replace(
            constvars=used,
            invars=taken,
            outvars=given,
            eqns=draft.equations,
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        body = ClosedJaxpr(body, [constants[value] for value in used])
        last = [place for place, value in enumerate(taken) if last_reader[value] is draft]
        planned = donation.plan(body, [place for place in last if inputs[place] in donated])
        aliases = {place: alias for place, alias in planned.items() if alias.how != "release"}
        donated.update(outputs[place] for place in aliases if outputs[place] >= first_between)
        last_reads = [inputs[place] for place in last if inputs[place] >= first_between]
        program = dataclasses.replace(whole, jaxpr=body, captured=[], aliases=aliases)
        pieces.append(Piece(program, inputs, outputs, last_reads))
    return pieces
