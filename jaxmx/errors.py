"""The errors that jaxmx raises. Each is also the builtin that a caller would catch."""


class JaxmxError(Exception):
    """The base of every error that jaxmx raises on purpose."""


class JaxmxValueError(JaxmxError, ValueError):
    """An argument or a file holds something that cannot be used."""


class JaxmxTypeError(JaxmxError, TypeError):
    """An argument is of the wrong kind."""


class JaxmxIndexError(JaxmxError, IndexError):
    """An index does not fit the tensor."""


class JaxmxOSError(JaxmxError, OSError):
    """A file could not be read or written."""


class JaxmxFileNotFoundError(JaxmxOSError, FileNotFoundError):
    """A file is missing."""


class JaxmxFileExistsError(JaxmxOSError, FileExistsError):
    """An output path holds something that must not be replaced."""


class JaxmxImportError(JaxmxError, ImportError):
    """An optional dependency is missing."""


class CompileError(JaxmxError, RuntimeError):
    """IREE cannot compile the program."""


class DeviceError(JaxmxError, RuntimeError):
    """The device is missing, or cannot run the module."""


class DeviceMemoryError(DeviceError, MemoryError):
    """The device is out of memory."""
