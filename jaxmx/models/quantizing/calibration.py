"""Measuring what each weight multiplies: the Hessians that GPTQ needs."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxmx import array_codec, jaxprs
from jaxmx.errors import JaxmxValueError
from jaxmx.formats import Format
from jaxmx.models.interpreter.contraction import Sides, as_matrices, as_numbers
from jaxmx.models.interpreter.evaluation import Interpreter
from jaxmx.models.interpreter.model import Model, split_arrays
from jaxmx.models.interpreter.packed import Packed
from jaxmx.tensor import MXTensor


class _ExactTensor(MXTensor):
    def __post_init__(self) -> None:
        """Its leaves are meant to be numbers."""


jax.tree_util.register_dataclass(_ExactTensor)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Probe(Packed):
    """An exact weight that travels as a packed one does.

    In place of codes its tensor holds the f32 values, and in place of scales the number of each
    block, so that after any scan, slice or gather a matmul still knows which rows it has.
    """

    def values(self) -> jax.Array:
        t = self.tensor
        return jnp.moveaxis(t.codes[..., : t.shape[t.axis]] * t.factor[..., None], -1, t.axis)


class Calibration:
    """Sums xᵀx over the inputs x that each set of a weight's rows is multiplied by."""

    def __init__(
        self, fn: Callable[..., Any], params: Any, probes: Mapping[str, tuple[str, Format, int]]
    ) -> None:
        """`probes` gives, by leaf, the name to sum under, the format and the block axis."""
        self._fn, self._probes = fn, probes
        self._arrays, self._rebuild = split_arrays(params)
        # By leaf, then by the numbers of the rows' first blocks and the length that is contracted.
        self._sums: dict[str, dict[tuple[bytes, int], np.ndarray]] = {}
        self._lock = threading.Lock()
        self._run = jax.jit(self._observe, static_argnums=2)

    def add(self, args: Sequence[Any]) -> None:
        jaxprs.refuse_hidden_arrays(tuple(args), "a calibration batch")
        arrays, rebuild = split_arrays(tuple(args))
        template = jax.tree.flatten(rebuild([0] * len(arrays)))
        self._run(self._arrays, arrays, (tuple(template[0]), template[1], _Unkeyed(rebuild)))
        jax.effects_barrier()

    def _observe(self, params: list[Any], arrays: list[Any], static: tuple[Any, ...]) -> None:
        model = Model(self._fn, (self._rebuild(params), *static[-1].value(arrays)))
        inputs = list(model.inputs)
        for place, name in enumerate(model.names):
            if name in self._probes:
                inputs[place] = self._probe(inputs[place], *self._probes[name])
        model.run(Interpreter(dot=self._dot), inputs)

    def _dot(self, operands: Sequence[Any], sides: Sides) -> jax.Array:
        """An f32 dot that sends what each probe meets to the host."""
        a, b = (x.values() if isinstance(x, Packed) else x.astype(jnp.float32) for x in operands)
        for x, side, other, other_side in zip(operands, sides, (b, a), sides[::-1], strict=True):
            if isinstance(x, Probe):
                first_blocks = jnp.expand_dims(x.tensor.scales[..., 0], x.tensor.axis)
                jax.debug.callback(
                    functools.partial(self._record, x.name),
                    as_matrices(first_blocks, side)[..., 0],
                    as_matrices(other, other_side),
                )
        return jax.lax.dot_general(a, b, as_numbers(sides))

    def _probe(self, weight: jax.Array, name: str, format: Format, axis: int) -> Probe:
        blocks = array_codec.in_blocks(jnp.moveaxis(weight, axis, -1).astype(jnp.float32), format)
        rows = blocks.shape[:-2]
        tensor = _ExactTensor(
            blocks.reshape(*rows, -1),
            jnp.arange(math.prod(blocks.shape[:-1]), dtype=jnp.int32).reshape(*rows, -1),
            jnp.full(rows, np.float32(1).view(np.uint32)),
            format.name,
            axis,
            -weight.shape[axis] % format.block,
        )
        return Probe(tensor, name, (weight.dtype,))

    def _record(self, name: str, first_blocks: Any, inputs: Any) -> None:
        with self._lock, np.errstate(all="ignore"):
            sums = self._sums.setdefault(name, {})
            for numbers, x in zip(np.asarray(first_blocks), np.asarray(inputs), strict=True):
                key = (np.unique(numbers).tobytes(), x.shape[1])
                if key in sums:
                    sums[key] += x.T @ x
                else:
                    sums[key] = x.T @ x

    def hessians(
        self, name: str, rows: int, length: int, format: Format
    ) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Each set of rows that met the same inputs, with their Hessian, or None if none did."""
        parts = []
        for (numbers, _), total in self._sums.pop(name, {}).items():
            if not np.isfinite(total).all():
                raise JaxmxValueError(
                    f"calibration gives NaN or infinity in the input of {name}; check the data"
                )
            row, block = np.divmod(np.frombuffer(numbers, np.int32), format.blocks(length))
            parts += [(row[block == b], b * format.block, total) for b in np.unique(block)]
        labels = np.zeros(rows, np.int64)
        for members, _, _ in parts:
            labels[members] += labels.max() + 1
            labels = np.unique(labels, return_inverse=True)[1]
        for label in np.unique(labels):
            group = np.flatnonzero(labels == label)
            met = [(start, total) for members, start, total in parts if group[0] in members]
            hessian = np.zeros((length, length)) if met else None
            for start, total in met:
                hessian[start : start + len(total), start : start + len(total)] += total  # type: ignore[index]
            yield group, hessian if hessian is not None and hessian.any() else None


@dataclasses.dataclass(frozen=True)
class _Unkeyed:
    """Part of a static argument that the rest of it determines."""

    value: Any = dataclasses.field(compare=False)
