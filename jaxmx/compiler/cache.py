"""Compiled modules on disk. The cache only saves time: whatever is wrong with it is a miss."""

import contextlib
import hashlib
import os
import warnings
from pathlib import Path

import platformdirs

from jaxmx.errors import JaxmxError, JaxmxValueError
from jaxmx.files import as_path, replacing

DIRECTORY_VARIABLE = "JAXMX_CACHE_DIR"
DEFAULT_LIMIT_MB = 1024
_SUFFIX = ".jaxmx-module"
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    return as_path(os.environ.get(DIRECTORY_VARIABLE) or platformdirs.user_cache_dir("jaxmx"))


def load(key: str) -> bytes | None:
    try:
        path = cache_directory() / (key + _SUFFIX)
        stored = path.read_bytes()
    except (OSError, JaxmxValueError):
        return None
    digest, module = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    if digest != _digest(key, module):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # marks it as recently used
    return module


def store(key: str, module: bytes) -> None:
    limit = _limit_bytes()
    try:
        # The digest catches what a loss of power would damage.
        with replacing(cache_directory() / (key + _SUFFIX), durable=False) as temporary:
            temporary.write_bytes(_digest(key, module) + module)
    except JaxmxError as error:
        # Without the entry's name, Python shows the warning only once.
        cause = getattr(error.__cause__, "strerror", error)
        where = f" in {cache_directory()}" if isinstance(error, OSError) else ""
        message = f"jaxmx cannot write its cache{where} ({cause})"
        warnings.warn(f"{message}; set {DIRECTORY_VARIABLE} to keep compiled modules", stacklevel=1)
    with contextlib.suppress(JaxmxValueError):
        _evict(cache_directory(), limit)


def _digest(key: str, module: bytes) -> bytes:
    return hashlib.sha256(key.encode() + module).digest()


def _limit_bytes() -> float:
    text = os.environ.get("JAXMX_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise JaxmxValueError(f"JAXMX_CACHE_MB must be a number of megabytes, not {text!r}")


def _evict(folder: Path, limit: float) -> None:
    """Remove the least recently used modules until the rest fit."""
    entries = []
    for path in folder.glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may be evicting too
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
