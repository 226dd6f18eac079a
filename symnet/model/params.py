"""A model's parameter values."""

import threading
from collections.abc import ItemsView, Mapping, ValuesView
from typing import Any

import numpy as np

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import initial_values
from symnet.ir import Node
from symnet.model.arrays import BadValue, converted, numeric, position, refuse
from symnet.model.declaration import Declaration
from symnet.model.names import ByName
from symnet.model.parameter_array import ParameterArray
from symnet.model.promotion import record_unrounded_elements, record_unrounded_values
from symnet.model.state import TrainingState
from symnet.runtime import Memory
from symnet.runtime.memory import check_room


class Params(ByName[Any]):
    """Reading gives a ParameterArray, which training leaves alone. Assigning checks the shape and the bounds."""

    def __init__(self, state: TrainingState, values: Mapping[str, Any]) -> None:
        declaration = state.declaration
        super().__init__(dict(declaration.param_named))
        self.state = state
        unset = [param for param in declaration.params if values.get(param.op.name) is None]
        for param in unset:
            if not declaration.terms and param.op.init is None:
                raise SymnetError(
                    f"parameter {param.op.name!r} has no value, and there is no loss to train it on: "
                    "pass params=trained.params, or give it an init"
                )
        if unset:  # Initial values are drawn in float64, and then rounded.
            check_room(2 * self.memory.flat.size, "float64", "the parameters and their initial values")
        defaults = initial_values(unset, declaration.roots, declaration.seed) if unset else {}
        user_values = {}
        for param in declaration.params:
            value = self._within_bounds(param, defaults[param]) if param in defaults else values[param.op.name]
            given, rounded = self._convert(param, value, param.shape)
            self.memory[param][...] = rounded
            if param not in defaults or not isinstance(param.op.init, str | None):
                user_values[param] = given
        record_unrounded_values(state, user_values)

    @property
    def declaration(self) -> Declaration:
        return self.state.declaration

    @property
    def memory(self) -> Memory:
        return self.state.memory

    # Reading

    def __getitem__(self, key: Any) -> np.ndarray:
        return self._read_bound([super().__getitem__(key)])[0]

    def items(self) -> ItemsView[str, np.ndarray]:
        """The names and values. During `fit`, the values are all from one step."""
        return dict(zip(self, self._read_bound(list(self._entries.values())))).items()

    def values(self) -> ValuesView[np.ndarray]:
        return dict(self.items()).values()

    def copy(self) -> ByName[np.ndarray]:
        """The values as they are now, as plain arrays, which can be assigned back later."""
        return ByName(dict(zip(self, self.state.read_values(self._entries.values()))))

    def __reduce__(self) -> tuple[Any, ...]:
        """`copy.copy`, `copy.deepcopy` and `pickle` take the values too, and not the model's memory."""
        return ByName, (dict(self.copy()),)

    def _read_bound(self, params: list[Node]) -> list[np.ndarray]:
        version = self.state.version
        values = self.state.read_values(params)
        return [ParameterArray.bind(self, param, value, version) for param, value in zip(params, values)]

    # Assigning

    def __setitem__(self, key: Any, value: Any) -> None:
        self._assign({super().__getitem__(key): value}, is_single=True)

    def update(self, values: Mapping[Any, Any]) -> None:
        """Assign `values`, a mapping from parameters or their names: all of them, or none if one is refused."""
        if not isinstance(values, Mapping):
            raise SymnetError(f"model.params takes a mapping from parameters to values, got {type(values).__name__}")
        named = self.declaration.param_named
        self._assign({named[key]: value for key, value in values.items()}, is_single=False)

    def assign_elements(self, param: Node, indices: np.ndarray, value: Any) -> np.ndarray:
        """Assign `value` at the flat `indices` of `param`, and return it rounded. The caller holds the lock."""
        given, rounded = self._convert(param, value, None)
        elements = np.empty(np.shape(indices), rounded.dtype)
        elements[...] = rounded
        self.state.version += 1
        self.memory[param].flat[np.ravel(indices)] = elements.ravel()
        record_unrounded_elements(self.state, param, indices, given)
        self._discard_progress(is_replaced=False)
        return elements

    def _assign(self, values: Mapping[Node, Any], is_single: bool) -> None:
        state = self.state
        arrays = {param: self._convert(param, value, param.shape) for param, value in values.items()}
        with state.lock:
            state.check_writable()
            if state.optimizer_states:
                differences = [self.memory[param] != rounded for param, (_, rounded) in arrays.items()]
                if any(difference.any() for difference in differences):
                    is_edit = is_single and not differences[0].all()  # Such as pruning or clipping.
                    self._discard_progress(is_replaced=not is_edit)
            state.version += 1
            for param, (_, rounded) in arrays.items():
                self.memory[param][...] = rounded
            record_unrounded_values(state, {param: given for param, (given, _) in arrays.items()})

    def _discard_progress(self, is_replaced: bool) -> None:
        """Discard the losses that were recorded for the old values. The optimizer state is kept, as in PyTorch."""
        state = self.state
        if state.fit_thread == threading.get_ident():  # An assignment in a callback is part of the training.
            return
        state.partial_epoch = None
        if is_replaced or (state.early_stopping is not None and state.early_stopping.best is None):
            state.early_stopping = None

    def _convert(self, param: Node, value: Any, shape: tuple | None) -> tuple[np.ndarray, np.ndarray]:
        """Check `value`, and return it as given and in the model's dtype. It is a scalar, or has `shape` if any."""
        name = param.op.name
        try:
            given = numeric(value)
            rounded = converted(given, "real", np.dtype(self.declaration.dtype))
            refuse(rounded, np.isnan, "which is not a number")
            if param in self.declaration.bounds:
                rounded = self._bounded(param, given, rounded)
        except BadValue as bad:
            raise SymnetError(
                f"the value for parameter {name!r}{position(bad.index, False)} has {bad.problem}"
            ) from None
        if shape is not None and rounded.shape not in (shape, ()):
            raise ShapeError(f"parameter {name!r} has shape {shape}, but the value for it has {rounded.shape}")
        return given, rounded

    def _bounded(self, param: Node, given: np.ndarray, rounded: np.ndarray) -> np.ndarray:
        """A value on a bound is accepted, though rounding to the model's type may have taken it just outside."""
        low, high = self.declaration.bounds[param]
        slack = np.finfo(rounded.dtype).eps
        least, most = low - slack * abs(low), high + slack * abs(high)
        refuse(given, lambda block: (block < least) | (block > most), f"outside its bounds [{low:.7g}, {high:.7g}]")
        return np.clip(rounded, low, high)

    def _within_bounds(self, param: Node, value: np.ndarray) -> np.ndarray:
        """Move a default value inside the bounds: by a change of sign if that will do: an edge is a poor start."""
        if param not in self.declaration.bounds or not (param.op.init is None or callable(param.op.init)):
            return value
        low, high = self.declaration.bounds[param]
        fits, mirror_fits = ((low <= candidate) & (candidate <= high) for candidate in (value, -value))
        return np.where(~fits & mirror_fits, -value, np.clip(value, low, high))
