"""Running IREE's compiler, and the disk cache of what it made."""
