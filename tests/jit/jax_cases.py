"""JAX's own test cases for its primitives, under jaxmx.jit and under jax.jit.

    python -m tests.jit.jax_cases --seed 1 --count 1000 [--target sm_86] [--match conv]

A GPU target runs on the simulated card. The cases run in another process, which is replaced when
one of them kills it.
"""

import argparse
import collections
import contextlib
import faulthandler
import functools
import multiprocessing
import os
import re
import sys
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxmx
from tests.cuda.simulator import SimulatedGpu, build_driver
from tests.jit.agreement import describe_difference

AGREES, REFUSED, WRONG, CRASHED = VERDICTS = "agrees", "refused as documented", "wrong", "crashed"
MOST_SECONDS = 600  # then a case is taken to hang
MANUAL = Path(__file__).parents[2] / "docs" / "jit.md"


class Outcome(NamedTuple):
    verdict: str
    detail: str = ""


class Worker(contextlib.AbstractContextManager):
    """Calls functions in a process of its own."""

    def __init__(self):
        self.pool = None

    def call(self, function, *arguments):
        self.pool = self.pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self.pool.submit(function, *arguments).result()

    def outcome(self, function, *arguments):
        try:
            return self.call(function, *arguments)
        except BrokenProcessPool:
            self.pool = None
            return Outcome(CRASHED, "its process died")

    def __exit__(self, *error):
        if self.pool:
            self.pool.shutdown()


def outcomes(seed, count, target="cpu", match=""):
    """The name and the outcome of each case in a sample."""
    with Worker() as worker, tempfile.TemporaryDirectory() as folder:
        driver = None if target == "cpu" else build_driver(folder)
        for name in worker.call(_sample, seed, count, match):
            yield name, worker.outcome(_run, name, seed, target, driver, folder)


@functools.cache
def _cases():
    # Importing these changes JAX's settings, so only the worker does.
    jax.config.update("jax_platforms", "cpu")
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    return {case.fullname: case for case in all_harnesses if case.filter("cpu")}


def _sample(seed, count, match):
    """Most cases are scatters, so those of a primitive that has few are drawn more often."""
    names = sorted(name for name in _cases() if re.search(match, name))
    if not names:
        return []
    sizes = collections.Counter(_cases()[name].group_name for name in names)
    odds = np.array([sizes[_cases()[name].group_name] ** -0.5 for name in names])
    random = np.random.default_rng(seed)
    return random.choice(names, min(count, len(names)), False, odds / odds.sum()).tolist()


_simulated_gpu = functools.cache(SimulatedGpu)


def _run(name, seed, target, driver, folder):
    os.environ.setdefault("JAXMX_CACHE_DIR", folder)
    faulthandler.dump_traceback_later(MOST_SECONDS, exit=True)
    case = _cases()[name]
    # The arguments follow from the seed and the name, so that a case can be run again alone.
    arguments = case.dyn_args_maker(np.random.RandomState([seed, zlib.crc32(name.encode())]))
    card = _simulated_gpu(driver).plugged_in(89) if driver else contextlib.nullcontext()
    try:
        return judge(case.dyn_fun, arguments, target, card, _without_ties(case, arguments))
    finally:
        faulthandler.cancel_dump_traceback_later()
        jax.clear_caches()


def judge(function, arguments, target, card, comparable=lambda results: results):
    try:
        with card:
            found = jaxmx.jit(function, target=target)(*arguments)
            found = jax.tree.map(jax.numpy.asarray, found)
    except Exception as error:
        verdict = REFUSED if is_documented(str(error)) else CRASHED
        return Outcome(verdict, f"{type(error).__name__}: {error}")
    expected = jax.jit(function)(*arguments)
    if jax.tree.structure(found) != jax.tree.structure(expected):
        return Outcome(WRONG, f"its results are {jax.tree.structure(found)}")
    pairs = zip(*(jax.tree.leaves(comparable(x)) for x in (found, expected)), strict=True)
    differences = list(filter(None, (describe_difference(*pair) for pair in pairs)))
    return Outcome(WRONG, "; ".join(differences)) if differences else Outcome(AGREES)


def _without_ties(case, arguments):
    """A function that takes from results the order among equal values, where that is free."""

    def top_values(results):
        values, places = map(np.asarray, results)
        axis = case.params.get("reduction_dimension", -1)
        repeats = (np.diff(np.sort(places, axis), axis=axis) == 0).sum()
        return values, np.take_along_axis(np.asarray(arguments[0]), places, axis), repeats

    def sorted_ties(results):
        results, axis = [np.asarray(x) for x in results], case.params["dimension"]
        order = np.lexsort([x.astype(np.complex128) for x in reversed(results)], axis)
        keys = results[: case.params["num_keys"]]
        return keys, [np.take_along_axis(x, order, axis) for x in results]

    if case.group_name == "approx_top_k":
        return top_values
    if case.group_name == "sort" and not case.params["is_stable"]:
        return sorted_ties
    return lambda results: results


def is_documented(message):
    """Whether this is a refusal of something in the manual's table."""
    found = re.match(r"jaxmx\.jit cannot compile (\w+)( of complex numbers)?(?: at |: )", message)
    table = MANUAL.read_text().partition("### What is refused")[2].partition("\n#")[0]
    rows = [row for row in table.splitlines() if row.startswith("|")]
    return bool(found) and any(
        f"`{found[1]}`" in row and row.startswith("| complex") == bool(found[2]) for row in rows
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--target", choices=jaxmx.targets.TARGETS, default="cpu")
    parser.add_argument("--match", default="", help="a regular expression for the cases' names")
    counts = collections.Counter()
    for name, (verdict, detail) in outcomes(**vars(parser.parse_args())):
        counts[verdict] += 1
        print(f"{verdict}: {name}" + (f"\n    {detail}" if detail else ""), flush=True)
    print(", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS))
    sys.exit(bool(counts[WRONG] or counts[CRASHED] or not counts))


if __name__ == "__main__":
    main()
