"""What only a whole process shows: imports, exit, fork, signals and a shared cache."""

import os
import subprocess
import sys
import textwrap

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="these need fork and signals")

PRELUDE = """
import os, signal, sys, threading, time, warnings
import jaxmx
loaded = {name for name in sys.modules if name.startswith("iree.compiler") or "." not in name}
import numpy as np
x = np.ones((256, 256), np.float32)
f = jaxmx.jit(lambda x: x @ x, target="cpu")
"""


@pytest.fixture
def start(tmp_path):
    started = []

    def start(script):
        settings = {
            "JAXMX_CACHE_DIR": str(tmp_path),
            "JAXMX_NUM_THREADS": "2",
            "JAX_PLATFORMS": "cpu",
        }
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | settings, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.kill()


def output_of(process):
    output, errors = process.communicate(timeout=240)
    assert (process.returncode, errors) == (0, "")
    return output.split()


def test_two_processes_fill_one_cache_and_a_third_needs_no_compiler(start, tmp_path):
    script = """
        kept = f(x)
        print(int(kept[0, 0]), "iree.compiler" in sys.modules)
        optional = {"iree.compiler", "gguf", "matplotlib", "optax", "flax", "equinox", "torch"}
        assert not loaded & optional, loaded & optional
    """
    first, second = start(script), start(script)
    assert output_of(first)[0] == output_of(second)[0] == "256"
    assert len(list(tmp_path.iterdir())) == 1
    assert output_of(start(script)) == ["256", "False"]


def test_a_forked_child_runs_what_its_parent_compiled(start):
    script = """
        f(x)
        warnings.simplefilter("ignore")  # JAX warns of every fork
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
        else:
            signal.alarm(100)
        print(int(np.asarray(f(x + bool(child)))[0, 0]), flush=True)
        if not child:
            del f
            os._exit(0)
    """
    assert output_of(start(script)) == ["256", "1024"]


def test_ctrl_c_stops_the_compiler_and_leaves_nothing_behind(start):
    script = """
        import subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)
        compilers, communicate = [], subprocess.Popen._communicate

        def interrupted(process, *arguments):
            if "iree-compile" in str(process.args[0]) and not compilers:
                compilers.append(process)
                process.send_signal(signal.SIGSTOP)  # a compile that never ends
                main = threading.get_ident()
                threading.Timer(0.1, signal.pthread_kill, (main, signal.SIGINT)).start()
            return communicate(process, *arguments)

        subprocess.Popen._communicate = interrupted
        try:
            f(x)
        except KeyboardInterrupt:
            print(compilers[0].wait(60), len(os.listdir(os.environ["JAXMX_CACHE_DIR"])))
        print(int(f(x)[0, 0]))
    """
    assert output_of(start(script)) == ["-9", "0", "256"]
