"""Writing an export's folder so that a crash or a full disk leaves the previous one whole."""

import contextlib
import ctypes
import hashlib
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxmx.checkpoints.entries import quoted
from jaxmx.errors import JaxmxError, JaxmxFileExistsError, JaxmxOSError
from jaxmx.exports import manifest

_STAGING = ".jaxmx-partial-"
# What file browsers leave in any folder that they show.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_replaceable(path: Path) -> None:
    """Only an empty folder, or an export and nothing else, may be replaced."""
    with _writing(path):
        if not path.exists():
            return
        if not path.is_dir():
            problem = "it is a file, and an export is a folder"
        elif path.samefile(Path.cwd()):
            problem = "it is the current folder, and an export replaces its folder whole"
        elif other := _first_stranger(path):
            problem = f"it holds {quoted(other)}, which is no part of an export"
        else:
            return
    raise JaxmxFileExistsError(f"cannot write {path}: {problem}; choose another path")


def _first_stranger(folder: Path) -> str | None:
    files = sorted(file for file in folder.iterdir() if file.name not in _LITTER)
    # Other tools write a manifest.json or a model.mlir too, but not this.
    is_ours = (folder / manifest.PROGRAM).exists()
    strangers = [f.name for f in files if f.name not in manifest.FILES or f.is_dir()]
    return next(iter(strangers if strangers or is_ours else [f.name for f in files]), None)


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which takes the place of `path` if the block succeeds."""
    final = Path(os.path.realpath(path))
    staging = final.with_name(_STAGING + secrets.token_hex(8))
    try:
        with _writing(path):
            final.parent.mkdir(parents=True, exist_ok=True)
            _remove_abandoned(final.parent)
            staging.mkdir()
            with _claim(staging):
                yield staging
                check_replaceable(path)
                _put_in_place(staging, final)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def write_file(path: Path, chunks: Iterable[Any]) -> manifest.File:
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for chunk in chunks:
            digest.update(chunk)
            file.write(chunk)
        file.flush()
        os.fsync(file.fileno())
        return manifest.File(file.tell(), digest.hexdigest())


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except JaxmxError:
        raise
    except OSError as error:
        raise JaxmxOSError(f"cannot write {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def _claim(folder: Path) -> Iterator[bool]:
    """Lock a folder until the block or the process ends. Yields whether that worked."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, is_locked = os.open(folder, os.O_RDONLY), False
    try:
        with contextlib.suppress(OSError):  # it is in use, or this file system has no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_locked = True
        yield is_locked
    finally:
        os.close(descriptor)


def _remove_abandoned(parent: Path) -> None:
    """A killed export cannot remove its own files, which may be gigabytes."""
    for folder in parent.glob(_STAGING + "*"):
        with contextlib.suppress(OSError), _claim(folder) as is_free:
            # An empty one may be about to be claimed.
            if is_free and any(folder.iterdir()):
                shutil.rmtree(folder)


def _put_in_place(staging: Path, final: Path) -> None:
    if not final.exists():
        staging.rename(final)
    elif not _exchange(staging, final):
        previous = final.with_name(f"{final.name}.previous-{secrets.token_hex(4)}")
        final.rename(previous)
        try:
            staging.rename(final)
        except BaseException:
            previous.rename(final)
            raise
        shutil.rmtree(previous, ignore_errors=True)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, where the system can. Python has no call for it."""
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if (rename := getattr(library, "renameat2", None)) is None:
        return False
    here = _CURRENT_FOLDER
    return bool(rename(here, bytes(first), here, bytes(second), _RENAME_EXCHANGE) == 0)
