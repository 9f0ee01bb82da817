"""Choosing a matmul's kernels, and adding up a sum that was split among blocks."""

import functools
import math
import operator

from jaxmx.kernels import builder
from jaxmx.kernels.cuda import blocks, ptx
from jaxmx.kernels.cuda.kernel import flat_dispatch, unravel
from jaxmx.kernels.cuda.plan import plan_matmul
from jaxmx.kernels.cuda.rows import Matrix
from jaxmx.kernels.cuda.streamed import streamed_matmul
from jaxmx.kernels.cuda.tile import Output, load_factor, scaled
from jaxmx.kernels.cuda.tiled import tiled_matmul
from jaxmx.kernels.launch import Launcher, Named
from jaxmx.kernels.problems import Dequantize, Matmul, Operand, Tensor


def matmul(launcher: Launcher, problem: Matmul) -> Named:
    a_count = 3 if problem.a.format else 1
    a, a_factors = _matrix(problem.a, launcher.operands[:a_count], problem.m, problem.k)
    b, b_factors = _matrix(problem.b, launcher.operands[a_count:], problem.n, problem.k)
    (result,) = problem.results
    if (bool(a.operand.format), a.rows) > (bool(b.operand.format), b.rows):
        weights, columns, output = a, b, Output(result, problem.n, 1, a_factors, b_factors)
    else:
        weights, columns, output = b, a, Output(result, 1, problem.n, b_factors, a_factors)
    if columns.operand.format:
        # Every row block reads the smaller operand, so it is decoded once, ahead of them.
        decoding = Dequantize(problem.batch * columns.rows, problem.k, columns.operand.kind)
        decoded = blocks.dequantize(launcher, decoding, *columns.tensors)
        columns = columns._replace(operand=Operand("f32"), tensors=[decoded])

    plan = plan_matmul(problem.batch, weights.rows, columns.rows, problem.k, weights.piece)
    multiply = streamed_matmul if plan.is_streamed else tiled_matmul
    if plan.splits == 1:
        return multiply(launcher, plan, weights, columns, output)
    parts = Tensor((plan.splits, *result.shape), "f32")
    unscaled = Output(parts, output.row_stride, output.column_stride)
    parts_of_sums = multiply(launcher, plan, weights, columns, unscaled)
    return _add_parts(launcher, parts_of_sums, result, a_factors, b_factors)


def _matrix(
    operand: Operand, tensors: list[Named], rows: int, length: int
) -> tuple[Matrix, Named | None]:
    return Matrix(operand, tensors[:2], rows, length), tensors[2] if operand.format else None


def _add_parts(
    launcher: Launcher,
    parts: Named,
    result: Tensor,
    a_factors: Named | None,
    b_factors: Named | None,
) -> Named:
    """In a fixed order, unlike atomic additions, so that every run gives the same bits."""
    count, splits = math.prod(result.shape), parts.tensor.shape[0]
    operands = [parts, *filter(None, (a_factors, b_factors))]
    with (
        flat_dispatch(launcher, "add", operands, [result], count) as kernel,
        builder.when(kernel.thread_in_grid < count),
    ):
        batch, m, n = unravel(kernel.thread_in_grid, result.shape)
        first = kernel.inputs[parts].at(kernel.thread_in_grid, 4)
        terms = [ptx.load(first + split * count * 4, 4)[0].view("f32") for split in range(splits)]
        factors = load_factor(kernel, a_factors, batch, m), load_factor(kernel, b_factors, batch, n)
        total = scaled(functools.reduce(operator.add, terms), *factors)
        ptx.store(kernel.outputs[0].at(kernel.thread_in_grid, 4), [total])
    return kernel.results[0]
