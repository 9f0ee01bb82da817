"""Everyday programs, in groups that each compile as one function."""

from tests.jit.programs import indexing, networks, numbers

GROUPS = indexing.GROUPS | networks.GROUPS | numbers.GROUPS
