"""A problem as a custom call: a target's name, and settings as JSON.

Exports store these calls, so this is a stored format: add settings only with defaults. A call
holds no size, since its operands' and results' types give them all. Those that exports of format 1
hold beside their settings are not read.
"""

import json
from collections.abc import Sequence
from typing import Any

from jaxmx.formats import FORMATS
from jaxmx.kernels.problems import Dequantize, Matmul, Operand, Problem, Quantize

TARGETS = {Matmul: "jaxmx.matmul", Quantize: "jaxmx.quantize", Dequantize: "jaxmx.dequantize"}

Shape = Sequence[int]


def to_call(problem: Problem) -> tuple[str, str]:
    """The custom call's target and its settings."""
    settings: dict[str, Any]
    if isinstance(problem, Matmul):
        settings = {
            name: {"kind": side.kind, "transposed": side.transposed, "stacked": bool(side.layers)}
            for name, side in (("a", problem.a), ("b", problem.b))
        }
    elif isinstance(problem, Quantize):
        settings = {"kind": problem.kind, "rule": problem.rule, "stochastic": problem.stochastic}
    else:
        settings = {"kind": problem.kind}
    return TARGETS[type(problem)], json.dumps(settings)


def from_call(
    target: str, text: str, operands: Sequence[Shape], results: Sequence[Shape]
) -> Problem:
    """The caller must still check all of the call's types against the problem's."""
    settings = json.loads(text)
    if target == TARGETS[Matmul]:
        return _matmul(settings, operands, results[0])
    if target == TARGETS[Quantize]:
        rows, length = operands[0]
        return Quantize(rows, length, settings["kind"], settings["rule"], settings["stochastic"])
    rows, length = results[0]
    return Dequantize(rows, length, settings["kind"])


def _matmul(settings: dict[str, Any], shapes: Sequence[Shape], result: Shape) -> Matmul:
    sides, lengths = [], []
    for name in ("a", "b"):
        stored, values = settings[name], shapes[0]
        layers = values[0] if stored.get("stacked") else None
        side = Operand(stored["kind"], stored["transposed"], layers)
        length = values[-2 if side.transposed else -1]
        if side.format and not side.transposed:
            length = length * 8 // FORMATS[side.kind].element.bits
        sides.append(side)
        lengths.append(length)
        shapes = shapes[len(side.tensors(1, 1, 1)) :]
    batch, m, n = result
    # A packed row is padded with zeros to whole blocks, so the shorter length loses nothing.
    return Matmul(batch, m, n, min(lengths), *sides)
