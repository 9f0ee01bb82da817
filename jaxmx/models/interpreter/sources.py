"""What each value of a jaxpr derives from, which tells weights from activations."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Literal

from jaxmx.jax_private.versions import scan_counts

DOTS = frozenset({"dot_general", "ragged_dot_general", "mx_dot_general"})
CALLS = frozenset({"jit", "closed_call", "call", "eval_jaxpr", "remat2", "shard_map"})
CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})


class Source(NamedTuple):
    params: bool = False  # the function's first argument
    data: bool = False  # any other argument, or a closed-over array
    picked: bool = False  # a weight that data chose, such as an expert
    leaves: frozenset[str] = frozenset()  # the leaves behind a weight
    matrices: frozenset[str] = frozenset()  # those that never shrank to a vector on the way
    swapped: frozenset[str] = frozenset()  # those whose last two axes have changed places

    @property
    def is_weight(self) -> bool:
        return self.params and not self.data


CONSTANT = Source()
DATA = Source(data=True)
ACTIVATION = Source(params=True, data=True)


def of_leaf(name: str) -> Source:
    return Source(params=True, leaves=frozenset({name}), matrices=frozenset({name}))


def join(sources: Iterable[Source]) -> Source:
    result = CONSTANT
    for source in sources:
        result = Source(*(a | b for a, b in zip(result, source, strict=True)))  # type: ignore[operator]
    return Source(result.params, data=True) if result.data else result


def is_matrix(shape: Sequence[int]) -> bool:
    return sum(size != 1 for size in shape) >= 2


def body_of(equation: JaxprEqn) -> Any:
    return equation.params.get("call_jaxpr") or equation.params["jaxpr"]


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


class Sources:
    """The source of every variable in one jaxpr, given those of its inputs."""

    def __init__(self, jaxpr: Any, inputs: Sequence[Source]) -> None:
        jaxpr = open_jaxpr(jaxpr)
        self._known = dict.fromkeys(jaxpr.constvars, DATA)
        self._record(jaxpr.invars, inputs)
        for equation in jaxpr.eqns:
            self._record(equation.outvars, _of_results(equation, self.of(equation.invars)))
        self.outputs = self.of(jaxpr.outvars)

    def of(self, atoms: Sequence[Any]) -> list[Source]:
        return [
            (DATA if np.ndim(atom.val) else CONSTANT)
            if isinstance(atom, Literal)
            else self._known[atom]
            for atom in atoms
        ]

    def _record(self, variables: Sequence[Any], sources: Sequence[Source]) -> None:
        for variable, source in zip(variables, sources, strict=True):
            if source.matrices and not is_matrix(getattr(variable.aval, "shape", ())):
                source = source._replace(matrices=frozenset())
            self._known[variable] = source


def in_loop(body: Any, inputs: Sequence[Source], carry: slice) -> list[Source]:
    """The sources of a loop body's inputs, over all of its turns."""
    inputs = list(inputs)
    while True:
        outputs = Sources(body, inputs).outputs
        joined = list(map(join, zip(inputs[carry], outputs, strict=False)))
        if joined == inputs[carry]:
            return inputs
        inputs[carry] = joined


def _of_results(equation: JaxprEqn, operands: list[Source]) -> list[Source]:
    name, params = equation.primitive.name, equation.params
    if name in CALLS or name in CUSTOM_CALLS:
        return Sources(body_of(equation), operands).outputs
    if name == "cond":
        branches = [Sources(branch, operands[1:]).outputs for branch in params["branches"]]
        return list(map(join, zip(*branches, strict=True)))
    if name == "scan":
        constants, carried = scan_counts(equation)
        carry = slice(constants, constants + carried)
        inputs = in_loop(params["jaxpr"], operands, carry)
        return inputs[carry] + Sources(params["jaxpr"], inputs).outputs[carried:]
    if name == "while":
        carry = slice(params["body_nconsts"], None)
        return in_loop(params["body_jaxpr"], operands[params["cond_nconsts"] :], carry)[carry]
    if name == "optimization_barrier":
        return operands
    result = join(operands)
    picks = name in ("gather", "dynamic_slice") and is_matrix(params["slice_sizes"])
    if picks and operands[0].is_weight and result.data:
        result = operands[0]._replace(picked=True)
    elif name == "transpose" and result.matrices:
        *_, second_last, last = params["permutation"]
        if second_last > last:
            result = result._replace(swapped=result.swapped ^ result.matrices)
    elif result.params and (name in DOTS or name == "conv_general_dilated"):
        # Only a product of weights, such as a merged adapter, is still a weight.
        of_weights = not result.picked and all(source.params for source in operands)
        result = result if of_weights else ACTIVATION
    return [result] * len(equation.outvars)
