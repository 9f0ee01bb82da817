"""Kernels, generated as MLIR for each static problem."""
