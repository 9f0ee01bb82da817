import os

import pytest

from jaxmx.runtime.waiting import without_preempting

pytestmark = pytest.mark.skipif(not hasattr(os, "SCHED_BATCH"), reason="only Linux has the policy")


def test_the_callers_policy_is_batch_only_while_it_waits():
    before, seen = os.sched_getscheduler(0), []

    def fail():
        seen.append(os.sched_getscheduler(0))
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        without_preempting(fail)()
    assert seen == [os.SCHED_BATCH if before == os.SCHED_OTHER else before]
    assert os.sched_getscheduler(0) == before


def test_a_sandbox_that_forbids_the_policy_still_runs_the_call(monkeypatch):
    def forbid(*arguments):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", forbid)
    calls = []
    without_preempting(calls.append)("ran")
    assert calls == ["ran"]
