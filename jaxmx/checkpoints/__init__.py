"""Reading and writing checkpoints: one module for each layout. See docs/checkpoints.md."""

from jaxmx.checkpoints.reading import describe_checkpoint, read_metadata
from jaxmx.checkpoints.trees import load_checkpoint, save_checkpoint

__all__ = ["describe_checkpoint", "load_checkpoint", "read_metadata", "save_checkpoint"]
