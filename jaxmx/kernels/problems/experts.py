"""Matmuls by matrices that each row's routing picks from a stack."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

from jaxmx.kernels.problems.common import Shapes, Tensor
from jaxmx.kernels.problems.matmul import Matmul, Operand


@dataclass(frozen=True)
class Experts:
    """y[batch, c, m, n] = Σₖ a[batch, m, k] × b[chosen[batch, c], n, k], as `product` has it.

    `b` is a stack of `product.b.layers` matrices, in runs of `experts`: those of one layer of a
    model. A number out of range takes the nearest matrix.

    With no `choices`, it is ragged, and the batch is 1. The rows of `a` then come in groups of
    the given `sizes`, one for each expert from number `first` on. Rows past the last are zero.
    """

    target: ClassVar[str] = "jaxmx.experts"

    product: Matmul  # its `a` is neither transposed nor stacked
    experts: int
    choices: int | None

    @property
    def name(self) -> str:
        routing = f"{self.choices}_chosen" if self.choices else "ragged"
        return f"experts_{routing}_of{self.experts}_{self.product.name.removeprefix('matmul_')}"

    @property
    def operands(self) -> dict[str, Tensor]:
        product = self.product
        a = product.a.tensors(product.batch, product.m, product.k)
        b = product.b.tensors(1, product.n, product.k)
        if self.choices:
            routing = {"chosen": Tensor((product.batch * self.choices,), "i32")}
        else:
            routing = {"sizes": Tensor((self.experts,), "i32"), "first": Tensor((1,), "i32")}
        return (
            {f"a_{part}": x for part, x in a.items()}
            | {f"b_{part}": x for part, x in b.items() if part != "index"}
            | routing
        )

    @property
    def results(self) -> list[Tensor]:
        product = self.product
        return [Tensor((product.batch * (self.choices or 1), 1, product.m, product.n), "f32")]

    @property
    def settings(self) -> dict[str, Any]:
        a, b = self.product.a, self.product.b
        routing = {"experts": self.experts} if self.choices else {"ragged": True}
        return {"a": a.kind, "b": b.kind, "transposed": b.transposed} | routing

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        a = Operand(settings["a"])
        stack = operands[len(a.tensors(1, 1, 1))]
        b = Operand(settings["b"], settings["transposed"], stack[0])
        batch, (picks, _, m, n) = operands[0][0], results[0]
        # A packed row is padded with zeros to whole blocks, so the shorter length loses nothing.
        k = min(a.length(operands[0]), b.length(stack))
        product = Matmul(batch, m, n, k, a, b)
        if settings.get("ragged"):
            return cls(product, operands[-2][0], None)
        return cls(product, settings["experts"], picks // batch)
