"""Quantizing the operands of dots as a model runs, for training."""
