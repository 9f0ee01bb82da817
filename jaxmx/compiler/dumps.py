"""JAXMX_DUMP names a folder, in which each compilation leaves the IR of every stage."""

import os
import tempfile
from pathlib import Path

from jaxmx.errors import JaxmxOSError
from jaxmx.files import as_path


class Dump:
    """One compilation's folder. Without JAXMX_DUMP there is none, and this does nothing."""

    def __init__(self, label: str) -> None:
        self.folder: Path | None = None
        if chosen := os.environ.get("JAXMX_DUMP"):
            parent = as_path(chosen)
            try:
                parent.mkdir(parents=True, exist_ok=True)
                self.folder = Path(tempfile.mkdtemp(prefix=f"{label}-", dir=parent))
            except OSError as error:
                raise JaxmxOSError(f"cannot write in JAXMX_DUMP, {parent}: {error}") from error

    def write(self, name: str, content: object) -> None:
        """`content` is printed only if there is a folder to print it in."""
        if self.folder:
            (self.folder / name).write_text(str(content), encoding="utf-8")

    @property
    def flags(self) -> list[str]:
        """These have the compiler add its own phases, and each kernel's LLVM IR and assembly."""
        if self.folder is None:
            return []
        return [
            f"--dump-compilation-phases-to={self.folder / '4-iree'}",
            f"--iree-hal-dump-executable-intermediates-to={self.folder / '5-native'}",
        ]
