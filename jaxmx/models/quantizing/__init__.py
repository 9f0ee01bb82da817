"""Packing a trained model's weights."""
