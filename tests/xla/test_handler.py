"""The native handler agrees with XLA's header, and refuses what it cannot run."""

import ctypes
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxmx
from jaxmx.lowering.xla import ffi
from tests.xla.programs import weights

CONSTANTS = {
    "XLA_FFI_API_MAJOR": ffi.VERSION[0],
    "XLA_FFI_Extension_Metadata": ffi.METADATA_EXTENSION,
    "XLA_FFI_ExecutionStage_INSTANTIATE": ffi.INSTANTIATE_STAGE,
    "XLA_FFI_AttrType_STRING": ffi.STRING_ATTRIBUTE,
    "XLA_FFI_Error_Code_INVALID_ARGUMENT": ffi.INVALID_ARGUMENT,
    "XLA_FFI_Error_Code_RESOURCE_EXHAUSTED": ffi.RESOURCE_EXHAUSTED,
    "XLA_FFI_Error_Code_FAILED_PRECONDITION": ffi.FAILED_PRECONDITION,
}
# Each old name, and its name in newer headers.
RENAMED = {
    "XLA_FFI_Extension_Base": "XLA_FFI_InternalExtension",
    "XLA_FFI_Error_GetMessage": "XLA_FFI_Error_GetDetails",
    "XLA_FFI_ExecutionContext_Get": "XLA_FFI_InvokeContext_Get",
}


def test_every_field_is_where_the_header_has_it(tmp_path):
    claims = dict(CONSTANTS)
    structures = [x for x in vars(ffi).values() if isinstance(x, type) and hasattr(x, "_fields_")]
    for kind in structures:
        name = f"struct XLA_FFI_{kind.__name__}"
        for field, _ in kind._fields_:
            claims[f"offsetof({name}, {field})"] = getattr(kind, field).offset
            claims[f"sizeof((({name}*)0)->{field})"] = getattr(kind, field).size
        if kind.__name__.endswith("_Args"):  # jaxmx fills these in, so it needs all of each
            claims[f"sizeof({name})"] = ctypes.sizeof(kind)
    assert len(structures) > 15
    source = tmp_path / "claims.c"
    lines = [f'_Static_assert({claim} == {value}, "{claim}");' for claim, value in claims.items()]
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    aliases = [f"#define {old} {new}" for old, new in RENAMED.items() if new in header]
    source.write_text("\n".join(['#include "xla/ffi/api/c_api.h"', *aliases, *lines]))
    command = ["cc", "-fsyntax-only", f"-I{jax.ffi.include_dir()}", source]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.fixture
def call():
    """A real kernel's attributes, its arguments and its result."""
    w, _ = weights(np.random.default_rng(0), 256, 160)
    x = np.ones((2, 256), np.float32)
    text = jax.jit(jaxmx.matmul).lower(x, w).as_text()
    kernel, problem = re.search(r'kernel = "(\w+)", problem = "([^"]+)"', text).groups()
    attributes = {"kernel": kernel, "problem": problem.replace("\\\\", "\\").replace("\\22", '"')}
    return attributes, [x, *jax.tree.leaves(w)], jax.ShapeDtypeStruct((2, 160), np.float32)


def test_a_wrong_count_of_buffers_is_an_error(call):
    attributes, arguments, result = call
    assert jax.ffi.ffi_call("jaxmx.kernel", result)(*arguments, **attributes).shape == (2, 160)
    for given, results in ((arguments[:3], result), (arguments, [result] * 2)):
        with pytest.raises(jax.errors.JaxRuntimeError, match="wrong number of buffers"):
            jax.block_until_ready(jax.ffi.ffi_call("jaxmx.kernel", results)(*given, **attributes))


def test_a_kernel_of_another_version_is_refused(call):
    attributes, arguments, result = call
    attributes["kernel"] += "0"
    with pytest.raises(jax.errors.JaxRuntimeError, match="another version of jaxmx"):
        jax.ffi.ffi_call("jaxmx.kernel", result)(*arguments, **attributes)
