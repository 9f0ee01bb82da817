"""The folder that travels to a GPU machine, run on the simulator without JAX or jaxmx."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks.gpu_check import write

ON_THE_SIMULATOR = """
import runpy, sys
sys.modules.update(dict.fromkeys(["jax", "jaxmx", "torch", "iree.compiler"]))
from tests.cuda.simulator import SimulatedGpu

library, script, *cards = sys.argv[1:]
sys.argv = [script, "--rounds=1"]
with SimulatedGpu(library).plugged_in(*map(int, cards)):
    runpy.run_path(script, run_name="__main__")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu_check") / "out"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(write, "RAGGED", write.RAGGED[:1])
        write.main(
            [
                str(folder),
                "--formats",
                "bf16",
                "mxfp8_e5m2",
                "--size=128",
                "--batches=16",
                "--steps=5",
            ]
        )
    return folder


def run_check(stand_in, folder, *cards):
    command = [sys.executable, "-c", ON_THE_SIMULATOR, stand_in.path, folder / "check.py", *cards]
    root = Path(__file__).resolve().parents[2]
    return subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=120, check=False
    )


def test_the_script_passes_and_then_notices_one_wrong_value(stand_in, folder):
    result = run_check(stand_in, folder, "86")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "5 of 5 passed" in result.stdout

    path = folder / "mxfp8_e5m2_16x128x128.npz"
    expected = dict(np.load(path))
    expected["values"][3, 7] += 1e-3
    np.savez(path, **expected)
    result = run_check(stand_in, folder, "86")
    assert result.returncode == 1
    assert [line.split()[0] for line in result.stdout.splitlines() if "WRONG" in line] == [
        path.stem
    ]


def test_with_no_gpu_the_script_says_so(stand_in, folder):
    result = run_check(stand_in, folder)
    assert result.returncode == 1
    assert result.stderr.startswith("cannot open GPU 0")


def test_an_existing_folder_is_left_alone(folder, capsys):
    with pytest.raises(SystemExit):
        write.main([str(folder)])
    assert "already exists" in capsys.readouterr().err
