"""The array that `model.params[w]` returns: a copy of the value, whose in-place changes also go to the model.

A view of the model's memory would change as training goes on, and would bypass the checks on assignment. A plain copy
would lose `model.params[w][0] = 5`. This array is read-only to NumPy, so a write that it does not forward raises.
"""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.errors import SymnetError
from symnet.ir import Node

if TYPE_CHECKING:
    from symnet.model.params import Params


class StaleValueError(SymnetError, ValueError):
    """An in-place change to a parameter's value that was read before the parameter last changed."""


class Binding:
    """Connects one copy of a value, and its views, to the parameter that it was read from."""

    def __init__(self, params: Params, param: Node, value: np.ndarray, version: int) -> None:
        self.params = weakref.ref(params)  # A kept value does not keep the model alive.
        self.param = param
        self.version = version
        self.flat = value.reshape(-1)  # The only writable alias of `value`.

    @cached_property
    def flat_indices(self) -> np.ndarray:
        return np.arange(self.flat.size, dtype=f"u{self.flat.itemsize}")

    def get_indices(self, view: np.ndarray) -> np.ndarray:
        """Return the flat index in the parameter of each element of `view`."""
        indices = self.flat_indices
        return np.ndarray(view.shape, indices.dtype, indices, view.ctypes.data - self.flat.ctypes.data, view.strides)

    def write(self, indices: np.ndarray, value: Any) -> None:
        """Assign `value` to the elements at the flat `indices`, in the model and in the copy."""
        params = self.params()
        if params is None:
            self.flat[indices] = value
            return
        state = params.state
        with state.lock:
            state.check_writable()
            if self.version != state.version and not np.array_equal(self.flat, params.memory[self.param].ravel()):
                name = self.param.op.name
                raise StaleValueError(
                    f"parameter {name!r} has changed since this array was read: to change the model, "
                    f"read model.params[{name!r}] again; to change only the array, use its .copy()"
                )
            self.flat[indices] = params.assign_elements(self.param, indices, value)
            self.version = state.version


class ParameterArray(np.ndarray):
    """Forwards item assignment, in-place operators, `out=` and `fill` to the model."""

    binding: Binding | None = None

    @classmethod
    def bind(cls, params: Params, param: Node, value: np.ndarray, version: int) -> ParameterArray:
        """Wrap `value`, a C-contiguous copy of `param` at this `version` of the model."""
        binding = Binding(params, param, value, version)
        value.flags.writeable = False
        array = value.view(cls)
        array.binding = binding
        return array

    def __array_finalize__(self, source: Any) -> None:
        binding = getattr(source, "binding", None)
        if binding is not None and self.dtype == binding.flat.dtype and np.may_share_memory(self, binding.flat):
            self.binding = binding

    def __setitem__(self, key: Any, value: Any) -> None:
        if self.binding is None:
            super().__setitem__(key, value)
        else:
            self.binding.write(self.binding.get_indices(self)[key], value)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        """Compute on plain arrays, and then assign to each ParameterArray that the ufunc was to write to."""
        operands = list(map(_get_plain_view, inputs))
        targets = inputs[:1] if method == "at" else keywords.get("out", ())
        buffers = [target.copy() if isinstance(target, ParameterArray) else target for target in targets]
        if method == "at":
            operands[0] = buffers[0]
        elif buffers:
            keywords["out"] = tuple(buffers)
        result = getattr(ufunc, method)(*operands, **{name: _get_plain_view(value) for name, value in keywords.items()})
        for target, buffer in zip(targets, buffers):
            if target is not buffer:
                target[...] = buffer
                result = target if result is buffer else result
        return result

    def copy(self, order: Any = "C") -> np.ndarray:  # type: ignore[override]
        """Return a plain array that is independent of the model."""
        return np.array(self, order=order)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.copy().__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _get_plain_view(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ParameterArray) else value
