"""What `import jaxmx` alone gives, and what it leaves unloaded."""

import subprocess
import sys

FRESH_IMPORT = """
import sys
import jaxmx

assert jaxmx.literals.parse_float("1.0", "f32") == 0x3F800000
loaded = {"iree", "gguf", "matplotlib", "optax", "torch"} & set(sys.modules)
assert not loaded, loaded
"""


def test_a_fresh_import_has_literals_and_loads_nothing_heavy():
    subprocess.run([sys.executable, "-c", FRESH_IMPORT], check=True, timeout=120)
