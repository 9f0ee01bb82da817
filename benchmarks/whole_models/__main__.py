"""Whole models with mxfp4 weights under both jits, against f32, llama.cpp and ONNX Runtime.

    python -m benchmarks.whole_models [ROW ...] [--contenders NAME ...] [--rounds 11]

Rows and contenders are chosen by globs, such as 'encoder-*'. Every output is checked before it is
timed, and `--rounds 0` stops there.
"""

import argparse
import fnmatch
import sys
from typing import NamedTuple

import jax
import numpy as np

from benchmarks.timing import describe_machine, interleaved
from benchmarks.whole_models.contenders import CONTENDERS, UnavailableError, f32_call
from benchmarks.whole_models.rows import ROWS


class Outcome(NamedTuple):
    seconds: dict[str, float]
    wrong: set[str]


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def run_row(row, names, rounds):
    """A peer may have several settings. All are timed, and its best counts."""
    case = row.build()
    expected = f32_call(case)().astype(np.float64)
    calls, errors, wrong = {}, {}, set()
    for name in names:
        try:
            settings = CONTENDERS[name].prepare(case)
        except UnavailableError as reason:
            print(f"  {name} is left out: {reason}")
            continue
        for setting, call in settings.items():
            # Twice, since every call must do the same work on what the last one left.
            error = np.max([relative_error(call(), expected) for _ in range(2)])
            if error <= CONTENDERS[name].tolerance:
                calls[name, setting], errors[name, setting] = call, error
            else:
                print(f"  {name} {setting} is WRONG: its relative error is {error:.3f}")
                wrong.add(name)
    timed, best = interleaved(calls, rounds, turn_seconds=0.15) if rounds else {}, {}
    for (name, setting), error in errors.items():
        line = f"  {name:18}{setting:24}error {error:.4f}"
        if seconds := timed.get((name, setting)):
            best[name] = min(seconds, best.get(name, seconds))
            line += f"{seconds * 1e3:11.2f} ms"
        print(line, flush=True)
    return Outcome(best, wrong)


def cell(outcome, name, against):
    if name in outcome.wrong:
        return "wrong"
    if name not in outcome.seconds:
        return ""
    seconds = outcome.seconds[name]
    time = f"{seconds * 1e3:.{2 if seconds < 0.01 else 1 if seconds < 0.1 else 0}f} ms"
    if against not in outcome.seconds:
        return time
    return f"{outcome.seconds[against] / seconds:.2f}× ({time})"


def print_table(outcomes):
    names = [n for n in CONTENDERS if any(n in {*o.seconds, *o.wrong} for o in outcomes.values())]
    print("\n| model | against | goal |", " | ".join(names), "|")
    print("|---|---|--:|" + "--:|" * len(names))
    for row, outcome in outcomes.items():
        cells = [cell(outcome, name, row.against) for name in names]
        print(f"| {row.title} | {row.against} | {row.goal:g}× |", " | ".join(cells), "|")


def matching(parser, globs, names):
    for glob in globs:
        if not fnmatch.filter(names, glob):
            parser.error(f"{glob!r} matches none of {', '.join(names)}")
    return [name for name in names if any(fnmatch.fnmatch(name, glob) for glob in globs)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("rows", nargs="*", default=["*"], help=", ".join(ROWS))
    parser.add_argument("--contenders", nargs="+", default=["*"], help=", ".join(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=11)
    options = parser.parse_args()
    rows = matching(parser, options.rows, ROWS)
    contenders = matching(parser, options.contenders, CONTENDERS)

    print(describe_machine())
    outcomes = {}
    for name in rows:
        print(name, flush=True)
        outcomes[ROWS[name]] = run_row(ROWS[name], contenders, options.rounds)
    if options.rounds:
        print_table(outcomes)
    sys.exit(any(outcome.wrong for outcome in outcomes.values()))


if __name__ == "__main__":
    with jax.default_device(jax.devices("cpu")[0]):
        main()
