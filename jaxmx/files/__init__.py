"""Paths as people type them, and the one way in which jaxmx writes files and folders."""

from jaxmx.files.paths import PathLike, as_file_path, as_path, check_not_input, names_folder
from jaxmx.files.workspace import replacing, replacing_folder, write_errors

__all__ = [
    "PathLike",
    "as_file_path",
    "as_path",
    "check_not_input",
    "names_folder",
    "replacing",
    "replacing_folder",
    "write_errors",
]
