"""Compiled modules on disk. The cache only saves time: whatever is wrong with it is a miss."""

import contextlib
import hashlib
import os
import time
import warnings
from pathlib import Path

import platformdirs

from jaxmx.errors import JaxmxOSError, JaxmxValueError
from jaxmx.files import replacing

DEFAULT_LIMIT_MB = 1024
_SUFFIX = ".jaxmx-module"
# A half-written file this old was left by a process that was killed.
_ABANDONED_SECONDS = 24 * 3600
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    chosen = os.environ.get("JAXMX_CACHE_DIR")
    return Path(chosen).expanduser() if chosen else platformdirs.user_cache_path("jaxmx")


def load(key: str) -> bytes | None:
    path = cache_directory() / (key + _SUFFIX)
    try:
        stored = path.read_bytes()
    except OSError:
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
        with replacing(cache_directory() / (key + _SUFFIX)) as temporary:
            temporary.write_bytes(_digest(key, module) + module)
    except JaxmxOSError as error:
        cause = getattr(error.__cause__, "strerror", error)
        message = f"jaxmx cannot write its cache in {cache_directory()} ({cause})"
        warnings.warn(f"{message}; set JAXMX_CACHE_DIR to keep compiled modules", stacklevel=1)
    _evict(limit)


def _digest(key: str, module: bytes) -> bytes:
    return hashlib.sha256(key.encode() + module).digest()


def _limit_bytes() -> float:
    text = os.environ.get("JAXMX_CACHE_MB") or DEFAULT_LIMIT_MB
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 2**20
    raise JaxmxValueError(f"JAXMX_CACHE_MB must be a number of megabytes, not {text!r}")


def _evict(limit: float) -> None:
    """Remove the least recently used modules until the rest fit."""
    for path in cache_directory().glob("." + "[0-9a-f]" * 16 + ".partial"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()
    entries = []
    for path in cache_directory().glob("*" + _SUFFIX):
        with contextlib.suppress(OSError):  # another process may be evicting too
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()
