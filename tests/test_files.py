"""The one way of writing, which checkpoints, exports, arrays, plots and the cache all take."""

import contextlib
import errno
import os
import stat
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import jaxmx
from jaxmx import files
from jaxmx.compiler import cache

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX permissions")

# Leaves out `import jaxmx`, which takes a second.
KILLED_WRITER = f"""
import os, signal, sys, types
sys.modules["jaxmx"] = package = types.ModuleType("jaxmx")
package.__path__ = {list(jaxmx.__path__)!r}
from jaxmx import files
with files.replacing("file") as file, files.replacing_folder("folder") as folder:
    file.write_text("half")
    (folder / "part").write_text("half")
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    previous = os.umask(0o022)
    yield
    os.umask(previous)


def write(path, text="new"):
    with files.replacing(path) as new:
        new.write_text(text)


def write_folder(path, names=("a",)):
    with files.replacing_folder(path) as new:
        for name in names:
            (new / name).write_text("new")


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def listing():
    return sorted(path.name for path in Path().iterdir())


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o444, 0o666, 0o755])
def test_a_file_keeps_its_mode_and_is_private_meanwhile(wanted):
    write("file", "old")
    assert mode("file") == 0o644
    Path("file").chmod(wanted)
    Path("link").symlink_to("file")
    with files.replacing("link") as new:
        new.write_text("new")
        assert (mode(new), mode(new.parent)) == (0o600, 0o700)
    assert (mode("file"), Path("file").read_text()) == (wanted, "new")
    assert listing() == ["file", "link"]


@pytest.mark.parametrize("wanted", [0o700, 0o2750, 0o555])
def test_a_folder_and_its_files_keep_their_modes(wanted):
    write_folder("folder", "ab")
    assert (mode("folder"), mode("folder/a")) == (0o755, 0o644)
    Path("folder/a").chmod(0o664)
    Path("folder/b").chmod(0o600)
    Path("folder").chmod(wanted)
    write_folder("folder", "abc")
    assert [mode(f"folder/{name}") for name in ".abc"] == [wanted, 0o664, 0o600, 0o600]
    assert listing() == ["folder"]


def test_the_owner_and_the_group_stay_or_the_group_loses_its_rights(monkeypatch):
    def forbidden(*args):
        raise PermissionError

    write("file")
    Path("file").chmod(0o664)
    try:
        os.chown("file", 1234, 5678)
    except OSError:
        pytest.skip("only root can give a file away")
    write("file")
    assert (Path("file").stat().st_uid, Path("file").stat().st_gid) == (1234, 5678)
    monkeypatch.setattr(os, "chown", forbidden)
    write("file")
    assert mode("file") == 0o644


def test_an_access_list_stays():
    # The owner may write and user 1234 may read, so the mode's group bits say 4 and mean nothing.
    rules = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    access = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    write("file")
    try:
        os.setxattr("file", "system.posix_acl_access", access)
    except (AttributeError, OSError):
        pytest.skip("this file system has no access lists")
    write("file")
    assert os.getxattr("file", "system.posix_acl_access") == access


@pytest.mark.parametrize(
    "next_write", [lambda: write("a"), lambda: write_folder("a"), lambda: cache.store("a", b"")]
)
def test_any_writer_removes_what_a_killed_one_left(next_write, monkeypatch):
    monkeypatch.setenv("JAXMX_CACHE_DIR", ".")
    write("file", "old")
    subprocess.run([sys.executable, "-c", KILLED_WRITER], check=False)
    assert len(listing()) == 3
    next_write()
    assert [name.partition(".")[0] for name in listing()] == ["a", "file"]
    assert Path("file").read_text() == "old"


def test_writers_at_work_leave_each_other_alone():
    with files.replacing("slow") as new, ThreadPoolExecutor(4) as pool:
        new.write_text("slow")
        list(pool.map(write, ["shared"] * 40))
    assert (listing(), Path("slow").read_text()) == (["shared", "slow"], "slow")


def test_a_file_system_without_locks(monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr("fcntl.flock", no_locks)
    with files.replacing("slow"):
        write("quick")
    assert listing() == ["quick", "slow"]


def test_an_interruption_leaves_nothing():
    write("file", "old")
    with contextlib.suppress(KeyboardInterrupt), files.replacing("file"):
        raise KeyboardInterrupt
    assert (listing(), Path("file").read_text()) == (["file"], "old")


def test_only_a_regular_file_is_replaced():
    os.mkfifo("pipe")
    Path("loop").symlink_to("loop")
    for name in ("pipe", "loop", "."):
        with pytest.raises(FileExistsError, match="not a regular file"):
            write(name)


def test_a_tilde_means_what_it_means_to_a_shell(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for typed, meant in [
        ("~/a", "home/a"),
        (Path("~/b"), "home/b"),
        ("./~/c", "~/c"),
        ("~d", "~d"),
    ]:
        write(files.as_path(typed))
        assert (tmp_path / meant).is_file()
    monkeypatch.setenv("JAXMX_CACHE_DIR", "~/cache/")
    assert cache.cache_directory() == tmp_path / "home/cache"


def test_a_cache_in_a_missing_home_only_warns(monkeypatch):
    monkeypatch.setenv("JAXMX_CACHE_DIR", "~no such user/cache")
    with pytest.warns(UserWarning, match="no home folder"):
        cache.store("a", b"")
    assert (cache.load("a"), listing()) == (None, [])


@pytest.mark.parametrize(
    ("typed", "message"),
    [("", "empty"), ("a\0", "NUL"), ("a/", "names a folder"), ("~no such user/a", "no home")],
)
def test_what_names_no_file(typed, message):
    with pytest.raises(jaxmx.JaxmxError, match=message):
        write(typed)
    assert not listing()
