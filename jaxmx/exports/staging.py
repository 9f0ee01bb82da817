"""What an export may replace, and writing its files."""

import contextlib
import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmx.checkpoints.entries import quoted
from jaxmx.errors import JaxmxFileExistsError, JaxmxValueError
from jaxmx.exports import manifest
from jaxmx.files import replacing_folder, write_errors

# What file browsers leave in any folder that they show.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


def check_replaceable(path: Path) -> None:
    """Only an empty folder, or an export and nothing else, may be replaced."""
    real = Path(os.path.realpath(path))
    with write_errors(path):
        if not real.exists():
            return
        if not real.is_dir():
            problem = "it is a file, and an export is a folder"
        elif real.samefile(Path.cwd()):
            problem = "it is the current folder, and an export replaces its folder whole"
        elif other := _first_stranger(real):
            problem = f"it holds {quoted(other)}, which is no part of an export"
        else:
            return
    raise JaxmxFileExistsError(f"cannot write {path}: {problem}; choose another path")


def _first_stranger(folder: Path) -> str | None:
    files = sorted(file for file in folder.iterdir() if file.name not in _LITTER or file.is_dir())
    # Other tools write a manifest.json or a model.mlir too, but not this.
    is_ours = (folder / manifest.PROGRAM).exists()
    strangers = [f.name for f in files if f.name not in manifest.FILES or f.is_dir()]
    return next(iter(strangers if strangers or is_ours else [f.name for f in files]), None)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` once it holds a whole export."""
    with replacing_folder(path) as folder:
        yield folder
        try:
            manifest.Manifest.from_bytes((folder / manifest.MANIFEST).read_bytes())
        except JaxmxValueError as error:
            raise JaxmxValueError(f"cannot write {path}: it would not load: {error}") from error
        # Something else may have been put there in the meantime.
        check_replaceable(path)


def write_file(path: Path, chunks: Iterable[Any]) -> manifest.File:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        return manifest.File(file.tell(), digest.hexdigest())
