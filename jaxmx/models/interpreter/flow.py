"""Following a fact about each value through a jaxpr, into its calls, branches and loops."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from jax.extend.core import JaxprEqn, Literal

from jaxmx.jax_private.versions import scan_counts

PLAIN_CALLS = ("closed_call", "call", "eval_jaxpr", "composite", "fused")
_CALLS = (*PLAIN_CALLS, "jit", "remat2", "shard_map", "custom_jvp_call", "custom_vjp_call")

Fact = TypeVar("Fact")
Visitor = Callable[[JaxprEqn, list[Fact]], None]


def body_of(equation: JaxprEqn) -> Any:
    if "fusion" in equation.params:
        return equation.params["fusion"].body
    return equation.params.get("call_jaxpr") or equation.params["jaxpr"]


def open_jaxpr(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)


class Flow(abc.ABC, Generic[Fact]):
    """A subclass says how facts start and change. Joining must only ever add to a fact."""

    @abc.abstractmethod
    def of_constant(self, atom: Any) -> Fact:
        """The fact of a literal, or of the variable of a closed-over array."""

    @abc.abstractmethod
    def of_result(self, equation: JaxprEqn, operands: list[Fact]) -> Fact: ...

    @abc.abstractmethod
    def join(self, facts: Sequence[Fact]) -> Fact: ...

    @abc.abstractmethod
    def fit(self, fact: Fact, aval: Any) -> Fact:
        """The part of a fact that can hold for a value of this shape and type."""

    def trace(
        self, jaxpr: Any, inputs: Sequence[Fact], visit: Visitor[Fact] | None = None
    ) -> Callable[[Sequence[Any]], list[Fact]]:
        """Give a function from the jaxpr's atoms to their facts.

        `visit` sees each equation that has no body, with what is finally known of its operands.
        """
        jaxpr = open_jaxpr(jaxpr)
        known: dict[Any, Fact] = {}

        def record(variables: Sequence[Any], facts: Sequence[Fact]) -> None:
            for variable, fact in zip(variables, facts, strict=True):
                known[variable] = self.fit(fact, variable.aval)

        def read(atoms: Sequence[Any]) -> list[Fact]:
            return [
                self.fit(self.of_constant(x), x.aval) if isinstance(x, Literal) else known[x]
                for x in atoms
            ]

        record(jaxpr.constvars, list(map(self.of_constant, jaxpr.constvars)))
        record(jaxpr.invars, inputs)
        for equation in jaxpr.eqns:
            record(equation.outvars, self._of_results(equation, read(equation.invars), visit))
        return read

    def outputs(
        self, jaxpr: Any, inputs: Sequence[Fact], visit: Visitor[Fact] | None = None
    ) -> list[Fact]:
        return self.trace(jaxpr, inputs, visit)(open_jaxpr(jaxpr).outvars)

    def in_loop(self, body: Any, inputs: Sequence[Fact], carry: slice) -> list[Fact]:
        """The facts of a loop body's inputs, over all of its turns."""
        inputs = list(inputs)
        while True:
            outputs = self.outputs(body, inputs)
            joined = list(map(self.join, zip(inputs[carry], outputs, strict=False)))
            if joined == inputs[carry]:
                return inputs
            inputs[carry] = joined

    def _of_results(
        self, equation: JaxprEqn, operands: list[Fact], visit: Visitor[Fact] | None
    ) -> list[Fact]:
        name, params = equation.primitive.name, equation.params
        if name in _CALLS:
            return self.outputs(body_of(equation), operands, visit)
        if name == "cond":
            branches = [self.outputs(branch, operands[1:], visit) for branch in params["branches"]]
            return list(map(self.join, zip(*branches, strict=True)))
        if name == "scan":
            constants, carried = scan_counts(equation)
            carry = slice(constants, constants + carried)
            inputs = self.in_loop(params["jaxpr"], operands, carry)
            return inputs[carry] + self.outputs(params["jaxpr"], inputs, visit)[carried:]
        if name == "while":
            start, carry = params["cond_nconsts"], slice(params["body_nconsts"], None)
            inputs = self.in_loop(params["body_jaxpr"], operands[start:], carry)
            if visit:
                self.trace(params["cond_jaxpr"], operands[:start] + inputs[carry], visit)
                self.trace(params["body_jaxpr"], inputs, visit)
            return inputs[carry]
        if name == "optimization_barrier":
            return operands
        if visit:
            visit(equation, operands)
        return [self.of_result(equation, operands)] * len(equation.outvars)
