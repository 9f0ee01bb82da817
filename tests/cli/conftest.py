import sys
from typing import NamedTuple

import pytest

from jaxmx.cli import main


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


class Command:
    """Runs `jaxmx` in this process. Any exception but an exit fails the test."""

    def __init__(self, capsys):
        self._capsys = capsys

    def attempt(self, *arguments):
        with pytest.raises(SystemExit) as caught:
            main(list(map(str, arguments)))
        return Outcome(caught.value.code or 0, *self._capsys.readouterr())

    def __call__(self, *arguments):
        outcome = self.attempt(*arguments)
        assert (outcome.code, outcome.err) == (0, ""), outcome.err
        return outcome.out

    def error(self, *arguments):
        outcome = self.attempt(*arguments)
        assert (outcome.code, outcome.out) == (1, "")
        assert outcome.err.startswith("error: ") and outcome.err.count("\n") == 1
        return outcome.err


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """In an empty folder. Modules that a model imports from there are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    before = set(sys.modules)
    yield Command(capsys)
    for name in set(sys.modules) - before:
        if str(getattr(sys.modules[name], "__file__", "")).startswith(str(tmp_path)):
            del sys.modules[name]
