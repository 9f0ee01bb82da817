"""The table of opcodes. One that matches no pattern in full is an error."""

import functools
import re

from tests.cuda.simulator.parser import PtxError

INTEGER = r"[bus](?:8|16|32|64)"
FLOAT = r"f(?:16|32|64)"
ANY = rf"{INTEGER}|{FLOAT}|pred"

_TABLE = []


def instruction(*patterns, together=None):
    """Register `function(threads, *operands, **groups)`, which a "warp" or "block" runs as one."""

    def register(function):
        _TABLE.extend((re.compile(pattern), function, together) for pattern in patterns)
        return function

    return register


@functools.cache
def look_up(opcode):
    for pattern, function, together in _TABLE:
        if match := pattern.fullmatch(opcode):
            return functools.partial(function, **match.groupdict()), together
    raise PtxError(f"unknown instruction {opcode}")
