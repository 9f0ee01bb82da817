"""Whatever happens to an export, the previous one stays whole."""

import shutil
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import jaxmx
from jaxmx.files import workspace
from tests.exports.helpers import contents, refuses

SIZE = 2**18
X = np.ones(SIZE, np.float32)

IN_ANOTHER_PROCESS = f"""
import os, resource, signal, sys
import jax.numpy as jnp, jaxmx
from jaxmx.exports import writing
if sys.argv[2] == "killed":
    def chunks(*args):
        yield b"IRPA"
        os.kill(os.getpid(), signal.SIGKILL)
    writing.archive_chunks = chunks
else:
    resource.setrlimit(resource.RLIMIT_FSIZE, ({SIZE}, {SIZE}))
try:
    jaxmx.export(jnp.add, jnp.ones({SIZE}), params=jnp.ones({SIZE}), path=sys.argv[1])
except jaxmx.JaxmxError as error:
    sys.exit(str(error))
"""


def export(path, value):
    jaxmx.export(jnp.add, X, params=value * X, path=path)


@pytest.fixture
def previous(tmp_path):
    export(tmp_path / "model", 2)
    return tmp_path / "model"


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_new_export_replaces_a_loaded_one(previous, can_exchange, monkeypatch):
    if not can_exchange:
        monkeypatch.setattr(workspace, "_exchange", lambda *folders: False)
    old = jaxmx.load(previous)
    (previous / "sm_86.vmfb").write_bytes(b"from an earlier export")
    export(previous, 5)
    assert (old(X)[-1], jaxmx.load(previous)(X)[-1]) == (3, 6)
    assert list(previous.parent.iterdir()) == [previous]
    assert not (previous / "sm_86.vmfb").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals and limits")
@pytest.mark.parametrize("fate", ["killed", "out of space"])
def test_an_export_that_stops_half_way(previous, fate):
    before = contents(previous)
    command = [sys.executable, "-c", IN_ANOTHER_PROCESS, previous, fate]
    result = subprocess.run(command, capture_output=True, text=True)
    assert contents(previous) == before
    if fate == "killed":
        assert result.returncode == -signal.SIGKILL
        assert len(list(previous.parent.iterdir())) == 2
        export(previous, 5)  # clears up after the killed one
    else:
        assert result.stderr == f"cannot write {previous}: File too large\n"
    assert list(previous.parent.iterdir()) == [previous]


def test_an_export_in_progress_is_not_cleared_up(previous):
    with workspace.replacing_folder(previous.with_name("other")) as folder:
        (folder / "model.mlir").write_text("half way")
        export(previous, 5)
    assert contents(previous.with_name("other")) == {"model.mlir": b"half way"}


def test_a_path_that_holds_something_else_is_kept(previous, tmp_path, monkeypatch):
    (previous / "notes.txt").write_text("mine")
    before = contents(previous)
    assert isinstance(refuses("holds 'notes.txt'", export, previous, 5), FileExistsError)
    refuses("it is a file", export, previous / "notes.txt", 5)
    refuses("cannot write", export, previous / "notes.txt" / "below", 5)
    assert contents(previous) == before

    website = tmp_path / "website"
    website.mkdir()
    shutil.copy(previous / "notes.txt", website / "manifest.json")
    refuses("holds 'manifest.json'", export, website, 5)
    monkeypatch.chdir(website)
    refuses("current folder", export, ".", 5)


def test_empty_folders_links_and_damaged_exports_are_written_over(previous, tmp_path):
    (previous / "manifest.json").write_text("{")
    (tmp_path / "link").symlink_to(previous)
    (tmp_path / "empty").mkdir()
    for name in ("link", "empty", "new/parents/too"):
        export(tmp_path / name, 5)
        assert jaxmx.load(tmp_path / name)(X)[0] == 6
    assert (tmp_path / "link").is_symlink()
