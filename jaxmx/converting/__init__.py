"""Quantizing whole checkpoints."""
