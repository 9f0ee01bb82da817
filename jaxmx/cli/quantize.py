"""`jaxmx quantize`."""

import dataclasses
import fnmatch
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import filesize
from rich.console import Console
from rich.progress import Progress

from jaxmx.checkpoints.entries import Entry
from jaxmx.checkpoints.reading import open_checkpoint
from jaxmx.checkpoints.writing import get_layout, row_multiple, write_entries
from jaxmx.converting import quantizing
from jaxmx.errors import JaxmxFileExistsError, JaxmxValueError
from jaxmx.formats import FORMATS, SCALE_RULES, Format, get_format, get_scale_rule


def quantize(
    checkpoint: Annotated[
        Path, typer.Argument(help="A safetensors, GGUF or .npz file, or a folder of shards.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")],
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
        typer.Option(metavar="GLOB", help="Quantize these float tensors too. Repeatable."),
    ] = None,
) -> None:
    """Quantize a checkpoint's weight matrices, one tensor at a time.

    Norms, biases, convolutions, integers, tensors that are already
    quantized, and the metadata are copied as they are.

    Examples:

    jaxmx quantize model.safetensors --format mxfp4 -o model-mxfp4.safetensors

    jaxmx quantize model-f16.gguf --keep output.weight -o model-mxfp4.gguf

    jaxmx quantize params.npz --format nvfp4 --axis 0 -o params.safetensors
    """
    layout = get_layout(layout or ("gguf" if output.suffix.lower() == ".gguf" else "jaxmx"))
    plan = _Plan(get_format(format), layout, axis, keep or [], include or [])
    rule = get_scale_rule(scale, plan.format)

    with open_checkpoint(checkpoint) as source:
        if output.resolve() in [file.resolve() for file in source.files]:
            raise JaxmxFileExistsError(
                f"cannot write {output}: it is the checkpoint being read, and quantizing cannot "
                "be undone; choose another path"
            )
        plan.check_globs(source.entries)
        entries, done, notes = [], [], []
        for entry in source.entries.values():
            if (block_axis := plan.block_axis(entry)) is not None:
                if reason := plan.obstacle(entry, block_axis):
                    notes.append(f"Left {entry.name!r} as {entry.type}: {reason}.")
                else:
                    entry = quantizing.quantized(entry, plan.format, block_axis, rule)
                    done.append(entry)
            entries.append(entry)
        _write_with_progress(output, entries, layout, source.metadata)

    for note in notes:
        typer.echo(note, err=True)
    before = sum(entry.nbytes for entry in source.entries.values())
    typer.echo(
        f"Quantized {len(done)} of {len(entries)} tensors to {plan.format.name}: "
        f"{filesize.decimal(before)} became {filesize.decimal(output.stat().st_size)} in {output}"
    )


@dataclasses.dataclass
class _Plan:
    """Which tensors to quantize, and along which axis."""

    format: Format
    layout: str
    axis: int | None
    keep: list[str]
    include: list[str]

    def __post_init__(self) -> None:
        self.row_multiple = row_multiple(self.layout, self.format)
        if self.axis not in (None, -2, -1, 0, 1):
            raise JaxmxValueError(
                f"--axis must be -1 for (out, in) or 0 for (in, out), not {self.axis}"
            )
        if self.axis in (0, -2) and self.layout != "jaxmx":
            raise JaxmxValueError(
                f"the {self.layout} layout only blocks the last axis; with --axis {self.axis}, "
                "use --layout jaxmx"
            )

    def check_globs(self, names: Iterable[str]) -> None:
        for glob in (*self.keep, *self.include):
            if not any(_matches(name, [glob]) for name in names):
                raise JaxmxValueError(f"no tensor matches {glob!r}; jaxmx inspect lists the names")

    def block_axis(self, entry: Entry) -> int | None:
        """None for a tensor that is no weight, or is to be kept."""
        if not quantizing.holds_floats(entry) or not entry.shape or _matches(entry.name, self.keep):
            return None
        if self.axis is None:
            is_in_out = quantizing.is_flax_kernel(entry.name)
        else:
            # An embedding table is (token, feature) in either convention.
            is_in_out = self.axis in (0, -2) and not quantizing.is_embedding(entry.name)
        axis = -2 if is_in_out and len(entry.shape) > 1 else -1
        is_weight = quantizing.looks_like_weight(entry, self.format, axis)
        return axis if is_weight or _matches(entry.name, self.include) else None

    def obstacle(self, entry: Entry, axis: int) -> str | None:
        """Why a weight is not quantized after all."""
        if entry.encoded and not _matches(entry.name, self.include):
            return "it is already quantized; --include rounds it again"
        if axis != -1 and self.layout != "jaxmx":
            return f"{self.layout} only blocks the last axis; --axis -1 does so for a kernel too"
        if entry.shape[axis] % self.row_multiple:
            return f"{self.layout} needs rows that are a multiple of {self.row_multiple}"
        return None


def _matches(name: str, globs: list[str]) -> bool:
    """A glob matches a whole name, or the name of a layer above it."""
    return any(fnmatch.fnmatchcase(name, g + rest) for g in globs for rest in ("", "[./]*"))


def _write_with_progress(
    path: Path, entries: list[Entry], layout: str, metadata: dict[str, Any]
) -> None:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Quantizing", total=sum(entry.nbytes for entry in entries))
        write_entries(path, entries, layout, metadata, lambda n: progress.advance(task, n))
