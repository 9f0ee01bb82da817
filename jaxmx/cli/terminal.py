"""Writing for people. Text from a file or a user never becomes markup or a control code."""

import os
import shlex
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

import rich.progress
import typer
from rich.cells import cell_len
from rich.console import Console

# Python calls these unprintable, but names hold them and they control nothing: the tab, and the
# spaces and joiners of no width.
_HARMLESS = "\t\u200b\u200c\u200d\u2060\ufeff"


def _is_harmless(character: str) -> bool:
    is_space = unicodedata.category(character) == "Zs"
    return character.isprintable() or is_space or character in _HARMLESS


def printable(text: object) -> str:
    return "".join(c if _is_harmless(c) else ascii(c)[1:-1] for c in str(text))


def shell_line(words: Iterable[str]) -> str:
    """A command that can be printed as it is, and that a shell reads as these words."""

    def quote(word: str) -> str:
        if all(map(_is_harmless, word)):
            return shlex.quote(word)
        plain = (b for b in range(32, 127) if chr(b) not in "\\'!")
        spellings = {b: f"\\{b:03o}" for b in range(256)} | {b: chr(b) for b in plain}
        return f"$'{''.join(spellings[byte] for byte in os.fsencode(word))}'"

    return " ".join(map(quote, words))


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


def show_packed(tensors: Iterable[Any]) -> None:
    show_table([tensor.name, list(tensor.shape), tensor.type] for tensor in tensors)


def show_table(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Aligned columns that never cut a name short. Those in `right` are flush right."""
    cells = [[printable(cell).replace("\t", r"\t") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        pairs = enumerate(zip(row, gaps, strict=True))
        line = "  ".join(gap + cell if i in right else cell + gap for i, (cell, gap) in pairs)
        typer.echo(f"  {line}".rstrip())
