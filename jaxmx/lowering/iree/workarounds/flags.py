"""The compiler's flags that avoid a fault. Those that only save time or memory are not here."""

from jaxmx.lowering.iree.workarounds.registry import register

# A flag and a pass together. `passes/second_try.py` describes the fault.
UNTANGLE = register("second_try.untangle", second_try=True)

_FLAGS = {
    # To fold constants, IREE compiles their kernels for the CPU, and it crashes on one that was
    # written for CUDA. With this flag, constants are computed once, when the module is loaded.
    register("flags.const_eval"): "--iree-opt-const-eval=false",
    UNTANGLE: "--iree-dispatch-creation-fuse-multi-use=false",
    # CUDA's fast reductions reject a sum that IREE has rewritten as a subtraction.
    register("flags.reduction_distribution", second_try=True): (
        "--iree-codegen-llvmgpu-use-reduction-vector-distribution=false"
    ),
}


def workaround_flags(*, second_try: bool) -> list[str]:
    """Those of every compilation, or else those that a second try adds."""
    chosen = (entry for entry in _FLAGS if entry.second_try == second_try)
    return [_FLAGS[entry] for entry in chosen if entry.is_on]
