"""Formulas over rows, alone or around the matmuls that share an input."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from jaxmx.kernels.problems import formulas
from jaxmx.kernels.problems.common import Shapes, Tensor
from jaxmx.kernels.problems.formulas import Formula
from jaxmx.kernels.problems.matmul import Operand


@dataclass(frozen=True)
class Rows:
    """A formula over `[rows, length]`, such as a norm or a softmax."""

    target: ClassVar[str] = "jaxmx.rows"

    formula: Formula
    arrays: tuple[Tensor, ...]
    result: Tensor

    def __post_init__(self) -> None:
        formulas.check_views(formulas.views_of(self.formula), self.arrays)

    @property
    def name(self) -> str:
        rows, length = self.result.shape
        return f"rows_{rows}x{length}_{formulas.digest(self)}"

    @property
    def operands(self) -> dict[str, Tensor]:
        return formulas.named_arrays(self.arrays)

    @property
    def results(self) -> list[Tensor]:
        return [self.result]

    @property
    def settings(self) -> dict[str, Any]:
        elements = [tensor.element for tensor in self.arrays]
        return {"formula": self.formula, "arrays": elements, "result": self.result.element}

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        return cls(
            formulas.stored_formula(settings["formula"]),
            formulas.stored_arrays(settings["arrays"], operands),
            *formulas.stored_arrays([settings["result"]], results),
        )


class Product(NamedTuple):
    """`finish` makes the result, `[m, n]`, from the product with the weights."""

    weights: Operand
    finish: Formula
    result: Tensor


@dataclass(frozen=True)
class Layer:
    """`source` makes an input of `[m, k]`, which is rounded once and multiplied by each weight.

    A product's formula may also read its own place in earlier results, which follow the arrays.
    """

    target: ClassVar[str] = "jaxmx.layer"

    k: int
    source: Formula
    rounding: tuple[str, ...]  # a format and a scale rule, or nothing for bf16
    products: tuple[Product, ...]
    arrays: tuple[Tensor, ...]

    def __post_init__(self) -> None:
        views = formulas.views_of(self.source, *(product.finish for product in self.products))
        formulas.check_views(views, [*self.arrays, *self.results])

    @property
    def m(self) -> int:
        return self.results[0].shape[0]

    @property
    def name(self) -> str:
        widths = "_".join(str(result.shape[1]) for result in self.results)
        return f"layer_{self.m}x{self.k}_to_{widths}_{formulas.digest(self)}"

    @property
    def operands(self) -> dict[str, Tensor]:
        return formulas.named_arrays(self.arrays) | {
            f"weights{number}_{part}": tensor
            for number, (weights, _, result) in enumerate(self.products)
            for part, tensor in weights.tensors(1, result.shape[1], self.k).items()
        }

    @property
    def results(self) -> list[Tensor]:
        return [product.result for product in self.products]

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "k": self.k,
            "source": self.source,
            "rounding": self.rounding,
            "products": [
                {"weights": vars(weights), "finish": finish, "result": result.element}
                for weights, finish, result in self.products
            ],
            "arrays": [tensor.element for tensor in self.arrays],
        }

    @classmethod
    def from_call(cls, settings: dict[str, Any], operands: Shapes, results: Shapes) -> Self:
        products = tuple(
            Product(
                Operand(**stored["weights"]),
                formulas.stored_formula(stored["finish"]),
                Tensor(tuple(shape), stored["result"]),
            )
            for stored, shape in zip(settings["products"], results, strict=True)
        )
        source, rounding = formulas.stored_formula(settings["source"]), tuple(settings["rounding"])
        arrays = formulas.stored_arrays(settings["arrays"], operands)
        return cls(settings["k"], source, rounding, products, arrays)
