"""An export, loaded on a device."""

import warnings
from typing import Any

import iree.runtime as rt
import jax
import jax.numpy as jnp
import numpy as np

from jaxmx.checkpoints.entries import quoted
from jaxmx.errors import DeviceError, DeviceMemoryError, JaxmxTypeError, JaxmxValueError
from jaxmx.exports import manifest, modules, statics, structure
from jaxmx.exports.folder import Folder
from jaxmx.exports.tensors import Tensor, buffers_of, convert, is_tensor, named_leaves
from jaxmx.files import PathLike
from jaxmx.jax_private.tracing import is_outside_transformations
from jaxmx.lowering.iree import linking
from jaxmx.lowering.iree.program import is_key
from jaxmx.plain_objects import refuse_arrays_in
from jaxmx.runtime.choosing import choose_target, device_for
from jaxmx.runtime.executable import Module
from jaxmx.runtime.interface import vm_instance
from jaxmx.runtime.stages import flat_function
from jaxmx.targets import CUDA_TARGETS, Target, target_name
from jaxmx.tensor import is_mx

# The kinds of dtype that each kind of Python number may stand for.
_KINDS = {bool: "b", int: "iufcV", float: "fcV", complex: "c"}


class Exported:
    """What `jaxmx.load` gives: `entries` by name, on `target`. Calling it calls the main one."""

    def __init__(self, path: PathLike, target: str) -> None:
        self._folder = folder = Folder(path)
        chosen = folder.manifest.target(_choose(folder, target))
        module = _load_module(folder, chosen)
        self.target = chosen.name
        self.entries = {}
        for name, entry in folder.manifest.entries.items():
            with folder.reading():
                _check_agreement(module, name, entry, chosen)
            self.entries[name] = Function(module, name, entry)

    def __call__(self, *args: Any) -> Any:
        return self._entry(None)(*args)

    def _entry(self, name: str | None) -> "Function":
        if name is None and len(self.entries) == 1:
            (name,) = self.entries
        if (function := self.entries.get("main" if name is None else name)) is None:
            raise JaxmxValueError(
                f"{self._folder.path} has no entry {quoted(name or 'main')}; choose one of its "
                f"entries: {', '.join(self.entries)}"
            )
        return function

    def __repr__(self) -> str:
        return f"Exported({', '.join(self.entries)} on {self.target})"


class Function:
    """One entry. Arguments are matched by their paths, so a dict can stand in for a dataclass."""

    def __init__(self, module: Module, name: str, entry: manifest.Entry) -> None:
        self.name, self._entry = name, entry
        self.input_buffers, self.output_buffers = (
            [jax.core.ShapedArray(each.shape, each.dtype) for each in buffers_of(side)]
            for side in (entry.inputs, entry.outputs)
        )
        # As IREE's tools call it: from a list of plain arrays to another, with no checks.
        self.run_buffers = flat_function(module, name, self.input_buffers, self.output_buffers)
        self._build = structure.builder(entry.result, len(entry.outputs))
        self._buffers = [tensor.buffers for tensor in entry.inputs]
        # For each structure of arguments that has been seen, its leaves' names.
        self._names: dict[Any, list[str]] = {}
        # The functions that have passed as static arguments. Describing one takes a while.
        self._accepted: dict[str, Any] = {}

    def __call__(self, *args: Any) -> Any:
        if not is_outside_transformations():
            raise JaxmxTypeError(
                "an export is compiled code, so call it outside jit, grad and vmap"
            )
        leaves, tree = jax.tree.flatten(args, is_leaf=is_mx)
        if tree not in self._names:
            self._check_structure(args)
            self._names[tree] = list(named_leaves(args))
        named = dict(zip(self._names[tree], leaves, strict=True))
        buffers = []
        for tensor, expected in zip(self._entry.inputs, self._buffers, strict=True):
            buffers += self._split(tensor, expected, named.pop(tensor.name, None))
        for name, leaf in named.items():
            self._check_static(name, leaf)
        results = iter(self.run_buffers(buffers))
        return self._build(tensor.assemble(results) for tensor in self._entry.outputs)

    def _split(self, tensor: Tensor, expected: list[Any], value: Any) -> list[Any]:
        """Check one argument, and give its buffers."""
        first, what = expected[0], f"argument {quoted(tensor.name)} of {self.name}"
        if not is_tensor(value) or isinstance(value, jax.ShapeDtypeStruct):
            found = "missing" if value is None else f"a {type(value).__name__}"
            raise JaxmxTypeError(f"{what} must be {tensor}, but it is {found}")
        if first.dtype.name == tensor.type and not is_mx(value):
            if _passes_for(value, first.dtype):
                value = convert(np.asarray(value), first.dtype, what)
            if getattr(value, "dtype", None) == first.dtype and value.shape == first.shape:
                return [value]
        elif _is_composite(value) and Tensor.of(tensor.name, value) == tensor:
            parts = jax.tree.leaves(value) if is_mx(value) else [jax.random.key_data(value)]
            if [(x.shape, x.dtype) for x in parts] == [(x.shape, x.dtype) for x in expected]:
                return parts
        is_same_shape = getattr(value, "shape", ()) == tensor.shape
        error = JaxmxTypeError if is_same_shape else JaxmxValueError
        raise error(f"{what} must be {tensor}, but it is {_describe(value)}")

    def _check_structure(self, args: tuple[Any, ...]) -> None:
        known = self._entry.statics or {}
        for place, found in statics.containers(args):
            if known.get(place, found) != found:
                name, _, kind = place.rpartition(":")
                raise JaxmxValueError(
                    f"{self.name} was exported with other static fields in argument "
                    f"{quoted(name)}, a {kind}; export it again with these"
                )
        # Deeper down, None is how a static leaf of a result comes back.
        for name in (str(place) for place, value in enumerate(args) if value is None):
            if name in known or name in self._entry.texts:
                self._check_static(name, None)

    def _check_static(self, name: str, leaf: Any) -> None:
        texts, known = self._entry.texts, self._entry.statics
        if name in texts and not is_tensor(leaf):
            self._check_same(name, texts[name], leaf)
        elif known is not None and name in known and not is_tensor(leaf):
            if leaf is None or self._accepted.get(name) is not leaf:
                self._check_same(name, known[name], statics.describe(leaf))
                if statics.is_unchanging(leaf):
                    self._accepted[name] = leaf
        elif known is not None or is_tensor(leaf) or isinstance(leaf, str):
            raise JaxmxTypeError(f"{self.name} has no argument {quoted(name)}; it is {self!r}")
        else:  # the export is from before static leaves were recorded
            refuse_arrays_in(leaf, f"argument {quoted(name)} of {self.name}")

    def _check_same(self, name: str, expected: str, found: Any) -> None:
        if found != expected:
            raise JaxmxValueError(
                f"{self.name} was exported with {quoted(expected)} as argument {quoted(name)}, "
                f"but is given {quoted(found)}; leave it out, or export it again with that"
            )

    def __repr__(self) -> str:
        sides = (self._entry.inputs, self._entry.outputs)
        return "{}({}) -> ({})".format(self.name, *(", ".join(map(str, side)) for side in sides))


def _is_composite(value: Any) -> bool:
    return is_mx(value) or (isinstance(value, jax.Array) and is_key(value))


def _passes_for(value: Any, dtype: np.dtype) -> bool:
    """As in JAX, Python's numbers adapt, and NumPy's 64-bit values pass for 32-bit ones."""
    if not isinstance(value, np.ndarray | np.generic):
        return dtype.kind in _KINDS.get(type(value), "")
    native = value.dtype.newbyteorder("=")
    is_wide = native.name.endswith(("64", "128")) and native.itemsize == 2 * dtype.itemsize
    return bool(native == dtype or (is_wide and native.kind == dtype.kind))


def _describe(value: Any) -> str:
    if is_mx(value):
        return str(Tensor.of("", value))
    if not hasattr(value, "dtype"):
        return f"a Python {type(value).__name__}"
    return f"{value.dtype}{list(jnp.shape(value))}"


def _choose(folder: Folder, wanted: str) -> str:
    have, wanted = folder.manifest.targets, target_name(wanted, also=("auto",))
    if wanted == "auto":
        best = choose_target("auto").name if set(have) != {"cpu"} else "cpu"
        runnable = CUDA_TARGETS[: CUDA_TARGETS.index(best) + 1] if best in CUDA_TARGETS else ()
        # With nothing that runs here, the device says why.
        return next(name for name in (*reversed(runnable), "cpu", *have) if name in have)
    if wanted not in have:
        raise JaxmxValueError(
            f"{folder.path} has no module for {wanted}, only for {', '.join(have)}; "
            f"export it again with that target"
        )
    return wanted


def _load_module(folder: Folder, target: Target) -> Module:
    device, file = device_for(target), f"{target.name}.vmfb"
    vmfb, weights = folder.map(file)[:], _parameters(folder)
    work = max(entry.work for entry in folder.manifest.entries.values())
    try:
        return Module(vmfb, device, work, [weights])
    except DeviceMemoryError:
        raise
    except DeviceError:
        bytecode = folder.map(manifest.PROGRAM)[:]
    with folder.reading():
        program = linking.deserialize(bytecode)
    module = Module(modules.compile_linked(program, target), device, work, [weights])
    made_by = quoted(folder.manifest.versions.get("iree-base-compiler"))
    warnings.warn(
        f"this IREE refuses {folder.path / file}, made by IREE {made_by}, so it was recompiled; "
        "export it again to load faster",
        stacklevel=4,
    )
    return module


def _parameters(folder: Folder) -> rt.VmModule:
    """The weights, which the CPU reads where they are mapped."""
    index, memory = rt.ParameterIndex(), folder.map(manifest.PARAMETERS)
    with folder.reading():
        try:
            index.load_from_file_handle(rt.FileHandle.wrap_memory(memory), "irpa")
        except (RuntimeError, ValueError, IndexError) as error:
            raise JaxmxValueError(f"{manifest.PARAMETERS} is no parameter archive") from error
    return rt.create_io_parameters_module(vm_instance(), index.create_provider(modules.SCOPE))


def _check_agreement(module: Module, name: str, entry: manifest.Entry, target: Target) -> None:
    """An edited manifest must not lead to a read out of bounds, or an illegal instruction."""
    function = module.code.lookup_function(name)
    notes = function.reflection if function else {}
    expected = (entry.signature, modules.describe_target(target))
    if (notes.get(linking.SIGNATURE), notes.get(modules.TARGET)) != expected:
        raise JaxmxValueError(
            f"what {manifest.MANIFEST} says of {name} is not what {target.name}.vmfb holds; "
            "export it again"
        )
