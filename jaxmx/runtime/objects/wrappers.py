"""Functions that wrap a method or an object, such as `autocast(jax.vmap(model.predict))`."""

import functools
import types
from typing import Any


def unwrapped(function: Any) -> Any:
    while type(function) is types.FunctionType and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def around(wrapper: Any, new: Any) -> Any:
    """A copy of `wrapper` that calls `new`, or LookupError if no closure holds what it wraps."""
    copies = {id(unwrapped(wrapper)): new}

    def replaced(value: Any) -> Any:
        if id(value) not in copies and type(value) is types.FunctionType:
            copies[id(value)] = value  # for a function that calls itself
            cells = tuple(map(replaced_cell, value.__closure__ or ()))
            if any(a is not b for a, b in zip(cells, value.__closure__ or (), strict=True)):
                copies[id(value)] = _with_cells(value, cells)
        return copies.get(id(value), value)

    def replaced_cell(cell: Any) -> Any:
        try:
            old = cell.cell_contents
        except ValueError:  # the variable has no value yet
            return cell
        return cell if replaced(old) is old else types.CellType(replaced(old))

    if (result := replaced(wrapper)) is wrapper:
        raise LookupError(wrapper)
    result.__wrapped__ = new
    return result


def _with_cells(function: Any, cells: tuple[Any, ...]) -> Any:
    code, defaults = function.__code__, function.__defaults__
    result = types.FunctionType(code, function.__globals__, None, defaults, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(result, function)
