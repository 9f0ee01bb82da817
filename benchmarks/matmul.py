"""Time matmuls by packed weights against f32 under jax.jit, torchao and ggml.

python -m benchmarks.matmul [--shape 4096x14336] [--shape 576x1536x30] [--only REGEX]
"""

import argparse
import re
from pathlib import Path

from benchmarks import ceilings
from benchmarks.contenders import Shape, Workload
from benchmarks.timing import ROUNDS, describe_machine, interleaved

BASELINE = "jax.jit f32"
MEMORY, MULTIPLY_ADDS = "memory probe", "multiply-add probe"


def measure(shape: Shape, only: str, rounds: int) -> dict[str, tuple[float, str]]:
    """Each contender's seconds a call, and its share of the ceiling that it is nearest to."""
    contenders = []
    for name, build in Workload(shape).contenders().items():
        if name.startswith(BASELINE) or re.search(only, name):
            try:
                contenders.append(build(name))
            except ImportError as error:
                print(f"{name} is left out: {error}")
    (stream, streamed), (multiply, multiplied) = (
        ceilings.memory_probe(),
        ceilings.multiply_add_probe(),
    )
    calls = {c.name: c.call for c in contenders} | {MEMORY: stream, MULTIPLY_ADDS: multiply}
    seconds = interleaved(calls, rounds)
    bandwidth, peak = streamed / seconds[MEMORY], multiplied / seconds[MULTIPLY_ADDS]

    spellings = [c for c in contenders if c.name.startswith(BASELINE)]
    fastest = min(spellings, key=lambda contender: seconds[contender.name])
    print(
        f"{shape}: {bandwidth / 1e9:.0f} GB/s, {peak / 1e9:.0f} G f32 FMA/s; best is {fastest.name}"
    )
    results = {}
    for contender in [fastest, *contenders[len(spellings) :]]:
        time = seconds[contender.name]
        share, ceiling = max(
            (contender.weight_bytes / time / bandwidth, "mem"),
            (shape.m * shape.n * shape.k * shape.layers / time / peak, "FMA"),
        )
        results[BASELINE if contender is fastest else contender.name] = (
            time,
            f"{share:.0%} {ceiling}",
        )
    return results


def print_table(columns: dict[Shape, dict[str, tuple[float, str]]]) -> None:
    print("\nSpeed-up over f32 (milliseconds, share of memory bandwidth or of the f32 FMA peak)\n")
    print("| |", " | ".join(map(str, columns)), "|\n|---" + "|---" * len(columns) + "|")
    for name in next(iter(columns.values())):
        cells = [
            f"{column[BASELINE][0] / column[name][0]:.2f}× "
            f"({column[name][0] * 1e3:.2f}, {column[name][1]})"
            for column in columns.values()
        ]
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


def save_chart(columns: dict[Shape, dict[str, tuple[float, str]]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = list(next(iter(columns.values())))
    figure = Figure(
        figsize=(2.5 + 2.6 * len(columns), 1.2 + 0.26 * len(names)), layout="constrained"
    )
    panels = figure.subplots(1, len(columns), sharey=True, squeeze=False)[0]
    colours = ["tab:blue" if name.startswith("jaxmx") else "tab:gray" for name in names]
    for axes, (shape, column) in zip(panels, columns.items(), strict=True):
        bars = axes.barh(names, [column[BASELINE][0] / column[n][0] for n in names], color=colours)
        axes.bar_label(bars, fmt="%.2f×", padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.6, zorder=0)
        axes.margins(x=0.2, y=0.01)
        axes.set_title(str(shape), fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"Speed-up over f32 under jax.jit ({describe_machine()})", fontsize=10)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
    print(f"\nThe chart is {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", action="append", help="KxN, or KxNxLAYERS (default 4096x4096)")
    parser.add_argument("--m", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--only", default="", help="a pattern for the contenders to keep")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--chart", type=Path, default=Path("build/matmul.png"))
    options = parser.parse_args()
    print(describe_machine())
    for place, text in enumerate(options.shape or ["4096x4096"]):
        shapes = [Shape(m, *map(int, text.split("x"))) for m in options.m]
        columns = {shape: measure(shape, options.only, options.rounds) for shape in shapes}
        print_table(columns)
        if place == 0:
            save_chart(columns, options.chart)


if __name__ == "__main__":
    main()
