"""A compiled module, loaded on a device."""

import threading
from collections.abc import Sequence
from typing import Any

import iree.runtime as rt
import jax

from jaxmx.errors import DeviceError, DeviceMemoryError
from jaxmx.runtime.device import Device, Slot, vm_instance

# IREE puts a call's results in one allocation, which a kept loss should not hold on to.
_SMALL_SHARE = 1 / 16
_SMALL_BYTES = 64 * 1024


class Module:
    """A module's code and state. `imports` are further modules that it needs, such as weights."""

    def __init__(
        self, vmfb: bytes, device: Device, work: float, imports: Sequence[rt.VmModule] = ()
    ) -> None:
        self.device = device
        instance = vm_instance()
        try:
            self.code = rt.VmModule.copy_buffer(instance, vmfb)
            hal = rt.create_hal_module(instance, device.hal(work))
            self.context = rt.VmContext(instance, [hal, *imports, self.code])
        except (RuntimeError, ValueError) as error:
            raise _device_error("load", error) from error
        # A context runs one call at a time.
        self.lock = threading.Lock()


class Executable:
    """One function of a module, from a flat list of values to a flat list of arrays.

    `aliases` maps results to the donated arguments that the function writes them over.
    """

    def __init__(
        self,
        module: Module,
        name: str,
        inputs: list[Slot],
        outputs: list[Slot],
        aliases: dict[int, int] | None = None,
    ) -> None:
        self._module, self._function = module, module.code.lookup_function(name)
        self._inputs, self._outputs, self._aliases = inputs, outputs, aliases or {}
        total = sum(slot.nbytes for i, slot in enumerate(outputs) if i not in self._aliases)
        self._copied = [slot.nbytes <= min(_SMALL_BYTES, total * _SMALL_SHARE) for slot in outputs]

    def __call__(self, values: list[Any]) -> list[Any]:
        module, aliases = self._module, self._aliases
        device = module.device
        given, values = values, self._take_donated(values) if aliases else values
        inputs, outputs = rt.VmVariantList(len(values)), rt.VmVariantList(len(self._outputs))
        lent = device.push(inputs, values, self._inputs)
        try:
            with module.lock:
                module.context.invoke(self._function, inputs, outputs)
        except (RuntimeError, ValueError, IndexError) as error:
            raise _device_error("run", error) from error
        results = [
            device.overwritten(values[aliases[place]], slot)
            if place in aliases
            else device.result(
                outputs.get_as_object(place, rt.HalBufferView), slot, copy=self._copied[place]
            )
            for place, slot in enumerate(self._outputs)
        ]
        del lent, given
        return results

    def _take_donated(self, values: list[Any]) -> list[Any]:
        identities = list(map(id, values))
        shared = len(set(identities)) < len(identities)
        values = list(values)
        for place in self._aliases.values():
            value = values[place]
            if shared and identities.count(id(value)) > 1:
                # Another argument reads the same array, so it has to stay as it is.
                value = jax.device_get(value)
            values[place] = self._module.device.take(value, self._inputs[place])
        return values


def _device_error(action: str, error: Exception) -> DeviceError:
    text = str(error).strip().splitlines()[0]
    if "RESOURCE_EXHAUSTED" in text or "OUT_OF_MEMORY" in text:
        return DeviceMemoryError(f"the device has too little memory to {action} this function")
    return DeviceError(f"IREE could not {action} the module: {text[:400]}")
