"""What `import jaxmx` alone gives, and what it leaves unloaded."""

import re
import subprocess
import sys
from pathlib import Path

import jaxmx

FRESH_IMPORT = """
import sys
import jaxmx

assert jaxmx.literals.parse_float("1.0", "f32") == 0x3F800000
loaded = {"iree", "gguf", "llvmlite", "matplotlib", "optax", "torch"} & set(sys.modules)
assert not loaded, loaded
private = {name.split(".")[-1] for name in sys.modules if name.startswith("jaxmx.jax_private.")}
assert private <= {"varying", "versions"}, private
"""


def test_a_fresh_import_has_literals_and_loads_nothing_heavy():
    subprocess.run([sys.executable, "-c", FRESH_IMPORT], check=True, timeout=120)


def test_only_jax_private_asks_what_this_jax_has():
    """ruff bans JAX's version number elsewhere, but cannot see a probe for one of its names."""
    # hasattr, or getattr with a default.
    probe = re.compile(r"hasattr\(\s*(jax|jnp|lax)\b|getattr\(\s*(jax|jnp|lax)\b([^,()]*,){2}")
    files = Path(jaxmx.__file__).parent.rglob("*.py")
    probing = {file for file in files if probe.search(file.read_text(encoding="utf-8"))}
    assert {file.parent.name for file in probing} == {"jax_private"}
