"""The user's own code: importing `FILE.py:NAME`, and reporting what goes wrong in it."""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import jaxmx
from jaxmx.compiler import cache
from jaxmx.errors import JaxmxError, JaxmxFileNotFoundError, JaxmxTypeError, JaxmxValueError
from jaxmx.files import as_path

_LIBRARIES = (
    Path(jaxmx.__file__).parent,
    *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "platlib")),
)


def source_file(reference: str) -> Path | None:
    """The file in `FILE.py:NAME`, or None for `package.module:NAME`."""
    source, _, name = reference.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise JaxmxValueError(f"{reference!r} names no function; write FILE.py:NAME or MODULE:NAME")
    is_module = all(part.isidentifier() for part in source.split("."))
    return as_path(source) if source.lower().endswith(".py") or not is_module else None


def import_function(reference: str) -> Callable[..., Any]:
    """The function that `FILE.py:NAME` or `package.module:NAME` names. NAME may have dots."""
    source, _, name = reference.rpartition(":")
    file = source_file(reference)
    found: Any = _import_file(file) if file else _import_module(source)
    for part in name.split("."):
        if not hasattr(found, part):
            raise JaxmxValueError(f"{source} has no {name}{_suggestions(found)}")
        found = getattr(found, part)
    if not callable(found):
        raise JaxmxTypeError(f"{name} in {source} is a {type(found).__name__}, not a function")
    return found


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise JaxmxFileNotFoundError(f"cannot read {path}: there is no such file")
    # As when Python runs the file, `__file__` is absolute and its siblings can be imported.
    path = path.absolute()
    sys.path.insert(0, str(path.resolve().parent))
    name = "_jaxmx_model" if path.stem in sys.modules or "." in path.stem else path.stem
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    # Cached bytecode goes by whole seconds, so it can miss an edit.
    exec(loader.source_to_code(path.read_bytes(), str(path)), vars(module))
    return module


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _suggestions(module: Any) -> str:
    members = inspect.getmembers(module, callable) if inspect.ismodule(module) else []
    own = [name for name, each in members if getattr(each, "__module__", "") == module.__name__]
    return f"; it defines {', '.join(own[:10])}" if own else ""


@contextlib.contextmanager
def keeping_folder() -> Iterator[Path]:
    """Yield the current folder, and come back to it: the user's code may go elsewhere."""
    start, chosen = Path.cwd(), os.environ.get(cache.DIRECTORY_VARIABLE)
    if chosen and not chosen.startswith("~"):
        os.environ[cache.DIRECTORY_VARIABLE] = str(start / chosen)
    try:
        yield start
    finally:
        os.chdir(start)
        if chosen:
            os.environ[cache.DIRECTORY_VARIABLE] = chosen


@contextlib.contextmanager
def reporting(doing: str, show_traceback: bool) -> Iterator[None]:
    """Turn any exception into one line, with the place in the user's code where it came up."""
    try:
        yield
    except (Exception, SystemExit) as error:
        if show_traceback:
            traceback.print_exception(error)
        places = [
            f" at {frame.filename}:{frame.lineno}"
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith("<")
            and not any(map(Path(frame.filename).is_relative_to, _LIBRARIES))
        ]
        if isinstance(error, JaxmxError) and not places:
            raise
        cause = next(iter(str(error).strip().splitlines()), "")[:400].rstrip(".")
        advice = "" if show_traceback else "; --traceback shows more"
        raise JaxmxValueError(
            f"cannot {doing}: {type(error).__name__}{''.join(places[-1:])}: {cause}{advice}"
        ) from error
