import re
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "mnist" / "mx_training.py"


def test_the_example_learns_as_well_in_mxfp8_as_in_bf16(tmp_path):
    command = [sys.executable, SCRIPT, "--epochs", "4"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    accuracies = {name: float(value) for name, value in re.findall(r"(\w+) +([\d.]+)%", output)}
    assert accuracies["bf16"] > 90
    assert abs(accuracies["mxfp8_e4m3"] - accuracies["bf16"]) < 1  # the sample is small
