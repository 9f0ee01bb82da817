"""From a traced program to an IREE module."""
