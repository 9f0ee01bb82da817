"""Timing contenders in turns, so that drift and background load hit them all alike."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from jaxmx.targets import get_target, thread_count

PAUSE_SECONDS = 0.02
MOST_PAUSES = 100
# A shared machine slows down for seconds at a time, so many short turns are fairer than a few long.
ROUNDS = 31


def interleaved(
    contenders: dict[str, Callable[[], object]], rounds: int = ROUNDS, turn_seconds: float = 0.08
) -> dict[str, float]:
    """Each call's median seconds in its median turn. It must not return before it has finished."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            _wait_until_idle()
            # The first half warms up. Pages that lay untouched for seconds are slow once.
            times = _repeat(call, turn_seconds)
            samples[name].append(statistics.median(times[len(times) // 2 :]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _wait_until_idle() -> None:
    """A contender's threads may spin on after its last call, and would slow the next one down."""
    for _ in range(MOST_PAUSES):
        before = time.process_time()
        time.sleep(PAUSE_SECONDS)
        if time.process_time() - before < PAUSE_SECONDS / 4:
            return
    raise RuntimeError("some thread of this process never stops working, so no timing is fair")


def _repeat(call: Callable[[], object], seconds: float) -> list[float]:
    times, deadline = [], time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < 2:
        call()
        times.append(time.perf_counter() - start)
    return times


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    model = names[0] if names else platform.processor()
    return f"{model}, {thread_count()} threads, kernels for {get_target('cpu').level}"
