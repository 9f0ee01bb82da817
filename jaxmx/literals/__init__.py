"""Exact float literals for every MLIR float type. See docs/literals.md."""

from jaxmx.literals.parse import parse_float
from jaxmx.literals.printer import format_float
from jaxmx.literals.rewrite import rewrite_mlir

__all__ = ["format_float", "parse_float", "rewrite_mlir"]
