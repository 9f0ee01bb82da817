"""Waiting for IREE's threads without getting in their way.

The thread that finishes a call wakes the caller, and then sets a flag on which the caller spins.
If Linux runs the woken caller in that thread's place, the spin lasts until the next timer tick,
up to 4 ms. A thread under the batch policy never takes another's place as it wakes.
"""

import os
from collections.abc import Callable
from typing import Any


def without_preempting(invoke: Callable[..., None]) -> Callable[..., None]:
    if not hasattr(os, "SCHED_BATCH"):
        return invoke
    priority = os.sched_param(0)

    def wait_as_batch(*arguments: Any) -> None:
        try:
            # A policy that the user chose stays as it is.
            is_ours = os.sched_getscheduler(0) == os.SCHED_OTHER
            if is_ours:
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
        except OSError:  # some sandboxes forbid it
            is_ours = False
        try:
            invoke(*arguments)
        finally:
            if is_ours:
                os.sched_setscheduler(0, os.SCHED_OTHER, priority)

    return wait_as_batch
