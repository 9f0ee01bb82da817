"""Writing files so that a failure never damages what was there."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from jaxmx.errors import JaxmxError, JaxmxOSError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place if the block succeeds."""
    final = Path(path).resolve()
    temporary = final.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        final.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        temporary.replace(final)
    except JaxmxError:
        raise
    except OSError as error:
        raise JaxmxOSError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
