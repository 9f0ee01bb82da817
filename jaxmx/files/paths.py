"""What a path that somebody typed means."""

import os
from collections.abc import Iterable
from pathlib import Path

from jaxmx.errors import JaxmxFileExistsError, JaxmxTypeError, JaxmxValueError

PathLike = str | os.PathLike[str]


def as_path(path: PathLike) -> Path:
    """Check a path, and expand a leading `~` as a shell does."""
    if not isinstance(path, str | os.PathLike):
        raise JaxmxTypeError(f"path must be a str or a Path, not {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise JaxmxValueError("the path holds a NUL character" if text else "the path is empty")
    # Path.expanduser would also expand ./~, and fail on a file named ~draft.
    expanded = os.path.expanduser(text)  # noqa: PTH111
    result = Path(expanded)
    if not str(result).startswith("~"):
        return result
    is_in_folder = len(result.parts) > 1 or names_folder(text) or text == "~"
    if expanded.startswith("~") and is_in_folder and not os.path.lexists(result.parts[0]):
        raise JaxmxValueError(
            f"there is no home folder {result.parts[0]!r}; for a folder so named, write ./{text}"
        )
    # Path drops a leading ./, so the result would be expanded if it came here again.
    return result.absolute()


def names_folder(path: PathLike) -> bool:
    """Whether a path ends in a slash, or in a slash and a dot. `Path` forgets both."""
    return os.fsdecode(path).replace(os.sep, "/").endswith(("/", "/."))


def as_file_path(path: PathLike) -> Path:
    """The path of a file to write."""
    result = as_path(path)
    if names_folder(path):
        raise JaxmxValueError(f"cannot write {path}: it names a folder; add a file's name")
    return result


def check_not_input(output: Path, inputs: Iterable[Path], what: str) -> None:
    """Refuse to replace an input, or a folder above one, under whatever name it has."""
    if (replaced := _identity(output)) is None:
        return
    for each in inputs:
        real = Path(os.path.realpath(each))
        if replaced in map(_identity, (real, *real.parents)):
            verb = "is" if replaced == _identity(real) else "holds"
            raise JaxmxFileExistsError(
                f"cannot write {output}: it {verb} {what}; choose another path"
            )


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        # As for a write, a folder on the way need not exist: new/../file is file.
        status = Path(os.path.realpath(path)).stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
