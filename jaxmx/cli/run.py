"""`jaxmx run`."""

import os
from typing import Annotated, Any

import numpy as np
import typer

from jaxmx.cli import arrays, terminal
from jaxmx.errors import JaxmxValueError
from jaxmx.exports.loading import Exported
from jaxmx.exports.tensors import spell
from jaxmx.files import as_file_path, check_not_input
from jaxmx.targets import TARGETS

MOST_PRINTED = 1024  # elements of a result

ExportPath = Annotated[str, typer.Argument(metavar="DIR", help="An export.")]
Inputs = Annotated[
    list[str] | None,
    typer.Option("--input", metavar="ARRAY", help="@x.npy or 2xf32=1,+inf, for each argument."),
]
EntryName = Annotated[
    str | None, typer.Option("--entry", metavar="NAME", help="Which of several entries.")
]
TargetName = Annotated[
    str, typer.Option("--target", metavar="TARGET", help=f"auto, {', '.join(TARGETS)}.")
]


def run(
    path: ExportPath,
    inputs: Inputs = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", "-o", metavar="FILE.npy", help="Save each result in turn."),
    ] = None,
    entry: EntryName = None,
    target: TargetName = "auto",
) -> None:
    """Run an export once, and print or save its results.

    \b
    Examples:
      jaxmx run model --input @x.npy --output y.npy
      jaxmx run model --input '3xf32=+inf,0x1.8p3,-qnan'
      jaxmx run model --entry decode --input 1xi32=42 --target sm_86
    """
    # IREE's tools write an @ before any file.
    files = [as_file_path(output.removeprefix("@")) for output in outputs or []]
    for file in files:
        arrays.check_output(file)
        check_not_input(file, filter(None, map(arrays.input_file, inputs or [])), "an input")
    function = Exported(path, target)._entry(entry)
    expected = function.output_buffers
    if files and not len(files) == len(set(map(os.path.realpath, files))) == len(expected):
        raise JaxmxValueError(
            f"{function.name} gives {len(expected)} results ({', '.join(map(spell, expected))}); "
            "give --output once for each, with different files"
        )
    results = function.run_buffers(parse_inputs(function, inputs or []))
    for place, result in enumerate(results):
        if files:
            arrays.write_npy(files[place], result)
            terminal.say(f"Saved {spell(result)} to {files[place]}")
        else:
            terminal.say(arrays.format_array(np.asarray(result), MOST_PRINTED))


def parse_inputs(function: Any, texts: list[str]) -> list[np.ndarray]:
    expected = function.input_buffers
    if len(texts) != len(expected):
        wanted = " ".join(f"--input {spell(buffer)}=..." for buffer in expected) or "no --input"
        raise JaxmxValueError(f"{function.name} takes {wanted}, but is given {len(texts)}")
    return list(map(arrays.parse_input, texts, expected))
