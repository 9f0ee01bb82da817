import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import jaxmx

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "mnist" / "data_parallel.py"


def train(out, processes):
    command = [sys.executable, SCRIPT, "--epochs=1", f"--processes={processes}", f"--out={out}"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)


def test_two_processes_train_what_one_does(tmp_path):
    runs = []
    for processes in (1, 2):
        result = train(tmp_path / str(processes), processes)
        assert result.returncode == 0, result.stderr
        loss, accuracy = map(float, re.findall(r"(?:loss|accuracy) ([\d.]+)", result.stdout))
        assert accuracy > 85
        checkpoint = tmp_path / str(processes) / "data-parallel.safetensors"
        runs.append((loss, jaxmx.load_checkpoint(checkpoint)))
    (loss, one), (parallel_loss, two) = runs
    assert abs(parallel_loss - loss) < 1e-3
    assert one.keys() == two.keys() and len(one) == 4
    # Sums in another order flip a few bf16 roundings. Biases start at 0, so they are all training.
    for name, expected in one.items():
        assert np.linalg.norm(two[name] - expected) < 2e-2 * np.linalg.norm(expected), name


def test_the_batch_must_split_evenly(tmp_path):
    result = train(tmp_path, 3)
    assert result.returncode == 2 and "--processes must divide the batch" in result.stderr
