"""Writing a checkpoint in a layout that is chosen by name."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from jaxmx.checkpoints import compressed_tensors, gguf, native
from jaxmx.checkpoints.entries import Entry, by_name
from jaxmx.checkpoints.reading import PathLike, as_path, container_of
from jaxmx.errors import JaxmxFileExistsError, JaxmxOSError, JaxmxTypeError, JaxmxValueError
from jaxmx.formats import Format

_WRITERS = {
    "jaxmx": native.write,
    gguf.LAYOUT: gguf.write,
    compressed_tensors.LAYOUT: compressed_tensors.write,
}


def get_layout(name: str) -> str:
    """Check the name of a layout that can be written, in any case."""
    if isinstance(name, str) and (layout := name.lower().replace("_", "-")) in _WRITERS:
        return layout
    raise JaxmxValueError(f"cannot write the layout {name!r}; choose from {', '.join(_WRITERS)}")


def row_multiple(layout: str, format: Format) -> int:
    """What the rows of a newly quantized tensor must be a multiple of, for `layout` to hold it."""
    if layout == "jaxmx":
        return 1
    # GGUF's nvfp4 has no tensor scale, and a new nvfp4 tensor always has one.
    formats = ("mxfp4",) if layout == gguf.LAYOUT else compressed_tensors.FORMAT_NAMES
    if format.name not in formats:
        raise JaxmxValueError(
            f"cannot quantize to {format.name} in the {layout} layout; choose "
            f"{' or '.join(formats)}, or the jaxmx layout"
        )
    return format.block


def write_entries(
    path: PathLike,
    entries: list[Entry],
    layout: str,
    metadata: Mapping[str, Any],
    on_progress: Callable[[int], None] = lambda nbytes: None,
) -> None:
    """Read and write one entry at a time. A failure leaves what was at `path` as it was."""

    def reporting(nbytes: int, read: Callable[[], Any]) -> Callable[[], Any]:
        def read_and_report() -> Any:
            data = read()
            on_progress(nbytes)
            return data

        return read_and_report

    write = _WRITERS[get_layout(layout)]
    if not isinstance(metadata, Mapping) or not all(isinstance(key, str) for key in metadata):
        raise JaxmxTypeError("metadata must be a dict with string keys")
    by_name(entries)
    _check_replaceable(as_path(path))
    entries = [entry.reading_through(partial(reporting, entry.nbytes)) for entry in entries]
    write(Path(path), entries, metadata)


def _check_replaceable(path: Path) -> None:
    try:
        if not path.exists() or (path.is_file() and path.stat().st_size == 0):
            return
        container = container_of(path)
    except OSError as error:
        raise JaxmxOSError(f"cannot write {path}: {error.strerror or error}") from error
    if container not in ("gguf", "safetensors"):
        found = "a folder" if path.is_dir() else "not a safetensors or GGUF file"
        raise JaxmxFileExistsError(
            f"cannot write {path}: it exists and is {found}; remove it, or choose another path"
        )
