"""Which formats `autocast` quantizes to in flight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxmx.models.interpreter.contraction import Sides
from jaxmx.models.interpreter.packed import is_packed
from jaxmx.models.interpreter.sources import Source
from jaxmx.models.paths import Rules
from jaxmx.models.training.in_flight import Plan, Quantizer, quantized_dot


@dataclasses.dataclass(frozen=True, eq=False)
class Policy:
    weights: Quantizer
    activations: Quantizer
    gradients: Quantizer
    rules: Rules

    def multiply(
        self, operands: Sequence[Any], sides: Sides, sources: Sequence[Source]
    ) -> jax.Array | None:
        chosen = self.choose(operands, sources)
        if not chosen or not sides[0].contracted:
            return None
        # Blocks follow those of a packed operand, or else the weight's last contracted axis.
        lead = max((0, 1), key=lambda i: (is_packed(operands[i]), sources[i].is_weight, i))
        axes = sides[lead].contracted
        pair = axes.index(operands[lead].axis if is_packed(operands[lead]) else max(axes))
        return quantized_dot(Plan(sides, *chosen, pair), operands)

    def for_input(self, operands: Sequence[Any], sources: Sequence[Source]) -> Quantizer:
        chosen = self.choose(operands, sources)
        return chosen[0][0] if chosen else self.activations._replace(format=None)

    def choose(
        self, operands: Sequence[Any], sources: Sequence[Source]
    ) -> tuple[tuple[Quantizer, ...], Quantizer] | None:
        """The quantizers of a dot's operands and of its gradient, or None for a plain dot."""
        if not any(source.is_weight for source in sources):
            return None
        quantizers = []
        for x, source in zip(operands, sources, strict=True):
            quantizer = self.weights if source.is_weight else self.activations
            names = source.matrices or source.leaves
            matched = set(map(self.rules.first_match, names))
            glob = next((glob for glob in self.rules.formats if glob in matched), None)
            if glob is not None:
                if self.rules.formats[glob] is None:
                    return None
                quantizer = quantizer._replace(format=self.rules.formats[glob])
            quantizers.append(quantizer._replace(format=None) if is_packed(x) else quantizer)
        if not any(quantizer.format for quantizer in (*quantizers, self.gradients)):
            return None
        return tuple(quantizers), self.gradients
