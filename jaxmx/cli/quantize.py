"""`jaxmx quantize`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.progress import Progress

from jaxmx.checkpoints.entries import Entry
from jaxmx.checkpoints.reading import open_checkpoint
from jaxmx.checkpoints.writing import destination, write_entries
from jaxmx.cli import terminal
from jaxmx.converting.originals import check_spares_original
from jaxmx.converting.planning import Plan
from jaxmx.errors import JaxmxValueError
from jaxmx.files import as_path
from jaxmx.formats import FORMATS, SCALE_RULES, get_format


def quantize(
    checkpoint: Annotated[
        str, typer.Argument(help="A safetensors, GGUF or .npz file, or a folder of shards.")
    ],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")
    ],
    format: Annotated[str, typer.Option(help=f"One of {', '.join(FORMATS)}.")] = "mxfp4",
    layout: Annotated[
        str | None,
        typer.Option(
            help="jaxmx, gguf or compressed-tensors.",
            show_default="gguf for a .gguf output, else jaxmx",
        ),
    ] = None,
    scale: Annotated[str, typer.Option(help=f"The scale rule: {', '.join(SCALE_RULES)}.")] = "mse",
    axis: Annotated[
        int | None,
        typer.Option(
            help="The input axis of each matrix, which the blocks run along: -1 for (out, in) "
            "as in PyTorch, 0 for (in, out) as in x @ w.",
            show_default="-1, or 0 for a Flax kernel",
        ),
    ] = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Leave these tensors alone. Repeatable."),
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="GLOB", help="Quantize these float tensors to --format. Repeatable."),
    ] = None,
) -> None:
    """Quantize a checkpoint's weight matrices, one tensor at a time.

    Embedding tables and the output matrix get mxint8. Norms, biases,
    masks, convolutions, integers, tensors that are already quantized,
    and the metadata are copied as they are.

    Examples:

    jaxmx quantize model.safetensors --format mxfp4 -o model-mxfp4.safetensors

    jaxmx quantize model-f16.gguf --keep output.weight -o model-mxfp4.gguf

    jaxmx quantize params.npz --format nvfp4 --axis 0 -o params.safetensors
    """
    path, (file, layout) = as_path(checkpoint), destination(output, layout or None)
    plan = Plan(get_format(format), layout, scale, axis, keep or [], include or [])
    with open_checkpoint(path) as source:
        check_spares_original(file, path, source)
        entries, packed, notes = plan.apply(source.entries)
        if not packed:
            cause = _why_nothing(entries, notes, plan)
            raise JaxmxValueError(f"{path} has nothing to quantize. {cause}")
        _write_with_progress(file, entries, layout, source.metadata)

    for note in notes:
        typer.echo(note, err=True)
    before = sum(entry.nbytes for entry in source.entries.values())
    formats = " and ".join(sorted({entry.type for entry in packed}))
    terminal.say(
        f"Quantized {len(packed)} of {len(entries)} tensors to {formats}: "
        f"{filesize.decimal(before)} became {filesize.decimal(file.stat().st_size)} in {file}"
    )
    terminal.show_packed(packed)


def _why_nothing(entries: list[Entry], notes: list[str], plan: Plan) -> str:
    if notes:
        return notes[0] + f" It left {len(notes) - 1} more." * (len(notes) > 1)
    if plan.keep:
        return "It has no dense weight that --keep does not match."
    if any(entry.format for entry in entries):
        return "Its weights are quantized already."
    return (
        f"No float matrix has a weight's name and an input axis of {plan.format.block} or more; "
        "see --axis and --include."
    )


def _write_with_progress(
    path: Path, entries: list[Entry], layout: str, metadata: dict[str, Any]
) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Quantizing", total=sum(entry.nbytes for entry in entries))
        write_entries(path, entries, layout, metadata, lambda n: progress.advance(task, n))
