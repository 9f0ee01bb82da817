"""The `jaxmx` command. See docs/cli.md."""

import importlib.metadata
import sys
import warnings
from collections.abc import Sequence
from typing import Annotated

import typer

from jaxmx.cli.bench import bench
from jaxmx.cli.doctor import doctor
from jaxmx.cli.export import export
from jaxmx.cli.inspect import inspect
from jaxmx.cli.quantize import quantize
from jaxmx.cli.run import run
from jaxmx.cli.terminal import complain
from jaxmx.errors import JaxmxError

# Without markup, brackets in help stay text, and an example stays on one line.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for _command in (export, run, inspect, quantize, bench, doctor):
    app.command()(_command)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"jaxmx {importlib.metadata.version('jaxmx')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Quantize JAX models to MX formats, and compile them for CPUs and CUDA."""


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 after an error of one line, or with 2 after a mistake in usage."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", message)
        try:
            app(arguments, prog_name="jaxmx")
        except (JaxmxError, OSError, MemoryError) as error:
            complain("error", str(error) or "out of memory")
            sys.exit(1)
