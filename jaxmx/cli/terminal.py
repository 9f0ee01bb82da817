"""Writing for people. Text from a file or a user never becomes markup or a control code."""

from collections.abc import Iterable, Sequence
from typing import Any

import rich.progress
import typer
from rich.cells import cell_len
from rich.console import Console


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def say(line: str = "") -> None:
    typer.echo(printable(line))


def complain(kind: str, message: object) -> None:
    line = " ".join(part.strip() for part in str(message).splitlines())
    typer.echo(f"{kind}: {printable(line)}", err=True)


def track(items: Sequence[Any], title: str) -> Iterable[Any]:
    """The items, with a progress bar if this is a terminal."""
    console = Console(stderr=True)
    is_shown = console.is_terminal
    return rich.progress.track(items, title, console=console, transient=True, disable=not is_shown)


def show_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Aligned columns that never cut a name short. Those in `right` are flush right."""
    cells = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        line = "  ".join(gap + cell if i in right else cell + gap for i, (cell, gap) in pairs)
        typer.echo(f"  {line}".rstrip())
