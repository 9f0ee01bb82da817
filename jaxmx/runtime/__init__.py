"""Compiling, caching and running modules."""
