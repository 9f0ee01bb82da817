"""Reading an export's files, each checked against its manifest."""

import contextlib
import hashlib
import mmap
import os
from pathlib import Path

from jaxmx.checkpoints.entries import check_header_size
from jaxmx.checkpoints.reading import naming_errors
from jaxmx.errors import JaxmxValueError
from jaxmx.exports.manifest import MANIFEST, PROGRAM, Manifest
from jaxmx.files import PathLike, as_path


def is_export(path: Path) -> bool:
    """Whether a folder is meant as one, whole or not."""
    if (path / PROGRAM).exists():
        return True
    weights = (".safetensors", ".gguf", ".npz")
    return (path / MANIFEST).exists() and not any(
        f.suffix.lower() in weights for f in path.iterdir()
    )


class Folder:
    def __init__(self, path: PathLike) -> None:
        self.path = as_path(path)
        with self.reading():
            self.path.stat()
            if not self.path.is_dir():
                raise JaxmxValueError("it is a file, and an export is a folder")
            file = self._locate(MANIFEST)
            check_header_size(file.stat().st_size)
            self.manifest = Manifest.from_bytes(file.read_bytes())

    def map(self, name: str) -> mmap.mmap:
        """A file's bytes, in the page cache alone. They outlast a new export to this path."""
        expected = self.manifest.files[name]
        with self.reading(), self._locate(name).open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size != expected.bytes or not size:
                raise JaxmxValueError(
                    f"{name} is truncated or damaged: it has {size:,} bytes, and the manifest "
                    f"says {expected.bytes:,}; copy or export it again"
                )
            if hashlib.file_digest(file, "sha256").hexdigest() != expected.sha256:
                raise JaxmxValueError(
                    f"{name} is damaged: its checksum is not the manifest's; "
                    "copy or export it again"
                )
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        return naming_errors(self.path)

    def _locate(self, name: str) -> Path:
        file = self.path / name
        if not file.is_file():
            advice = "so it is no export" if name == MANIFEST else "copy or export it again"
            raise FileNotFoundError(f"it has no file {name}; {advice}")
        return file
