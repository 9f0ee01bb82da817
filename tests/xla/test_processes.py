"""Executables with kernels outlive the process that compiled them."""

import os
import subprocess
import sys

SETUP = """
import sys
from pathlib import Path

import jax
import numpy as np
from jax.experimental import serialize_executable
from jax.sharding import NamedSharding, PartitionSpec as P

import jaxmx
from jaxmx.compiler import libraries

folder = Path(sys.argv[1])
jax.config.update("jax_num_cpu_devices", 2)
compiles, run = [], libraries.run_compiler
libraries.run_compiler = lambda *given: compiles.append(given) or run(*given)
x = np.ones((2, 512), np.float32)
codes, scales = np.full((160, 512), 2, np.uint8), np.full((160, 16), 127, np.uint8)
w = jaxmx.MXTensor.from_parts(codes, scales, "mxfp4").T
"""
CACHED = """
jax.config.update("jax_compilation_cache_dir", str(folder / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_raise_persistent_cache_errors", True)
split = jax.device_put(x, NamedSharding(jax.make_mesh((2,), ("d",)), P("d")))
hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
for rows in (x, split):
    compiled = jax.jit(lambda x, w: (x @ w, 2 * x @ w)).lower(rows, w).compile()
    assert "jaxmx.kernel" in compiled.as_text()
    assert [np.unique(np.asarray(y)).tolist() for y in compiled(rows, w)] == [[512], [1024]]
print(len(compiles), sum(hits))
"""
SAVE = """
compiled = jax.jit(jaxmx.matmul).lower(x, w).compile()
(folder / "executable").write_bytes(serialize_executable.serialize(compiled)[0])
"""
LOAD = """
trees = jax.tree.structure(((x, w), {})), jax.tree.structure(x)
stored, devices = (folder / "executable").read_bytes(), jax.devices()[:1]
for _ in range(2):
    try:
        loaded = serialize_executable.deserialize_and_load(stored, *trees, None, devices)
        print(*np.unique(np.asarray(loaded(x, w))))
    except jax.errors.JaxRuntimeError as error:
        print(error)
    jax.jit(jaxmx.matmul).lower(x[:1], w)  # any kernel at all registers the handler
"""
LATE = """
import threading

def work():
    threading.main_thread().join()
    print(*np.unique(np.asarray(jax.jit(jaxmx.matmul)(x, w))))

threading.Thread(target=work).start()
"""


def in_new_process(script, folder, cache="jaxmx", **variables):
    environment = os.environ | {"JAXMX_CACHE_DIR": str(folder / cache)} | variables
    command = [sys.executable, "-c", SETUP + script, folder]
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def test_jaxs_persistent_cache_serves_a_new_process(tmp_path):
    """Each kernel is compiled once, and again only if jaxmx's own cache has lost it."""
    for cache, expected in (("jaxmx", "2 0"), ("jaxmx", "0 2"), ("emptied", "2 2")):
        result = in_new_process(CACHED, tmp_path, cache)
        assert result.stdout.strip() == expected, result.stderr


def test_a_serialized_executable_runs_or_is_refused(tmp_path):
    assert in_new_process(SAVE, tmp_path).returncode == 0
    result = in_new_process(LOAD, tmp_path)
    assert result.returncode == 0, result.stderr
    refusal, value = result.stdout.splitlines()
    assert "jaxmx.kernel" in refusal
    assert value == "512.0"


def test_a_thread_that_outlives_the_main_one_can_compile(tmp_path):
    result = in_new_process(LATE, tmp_path)
    assert result.stdout.strip() == "512.0", result.stderr
