"""`compile`, and the Model that it returns."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import sympy as sp

from symnet import autodiff
from symnet.errors import DataError, SymnetError
from symnet.ir import ops, topological_sort
from symnet.model import running
from symnet.model.batch import Batch, Grouping
from symnet.model.check import GradientCheck, check_gradients
from symnet.model.checkpoint import REPLACE_TIMEOUT_SECONDS
from symnet.model.chunks import is_chunked, parts
from symnet.model.compiler import Compiler, Roots
from symnet.model.declaration import Declaration, declare
from symnet.model.fit import fit
from symnet.model.names import ByName, name_of
from symnet.model.options import DEFAULT_BATCH_SIZE, Options
from symnet.model.params import Params
from symnet.model.promotion import promote_if_needed
from symnet.model.replica import borrow_replica
from symnet.model.short_cut import ShortCut
from symnet.model.state import CALLS, Counters, TrainingState, random_key
from symnet.model.stepper import Stepper
from symnet.model.summary import Text, parameter_count, summary
from symnet.optim import Adam, Solver, UpdateRule
from symnet.optim.spec import create_rule_spec
from symnet.printing import Derivation, RewriteLog
from symnet.runtime import Program


def compile(
    loss: Any = None, *, output: Any = None, params: Any = None, bounds: Any = None, dtype: Any = None, seed: int = 0
) -> Model:
    """Make a model of a loss for one example (or a dict of terms), of an output, or of both.

    `params` lists the plain symbols that are trained, or maps parameters (or their names) to initial values.
    `bounds` maps parameters to (low, high). `dtype` defaults to float32 if some parameter has two axes and no
    constant or initial value needs more digits, and else to float64.
    """
    return Model(*declare(loss, output, params, bounds, dtype, seed))


class Model:
    """Its whole state is `training_state`, which includes the declaration. `compiler` makes the rest on demand."""

    def __init__(self, declaration: Declaration, values: Mapping[str, Any]) -> None:
        self.training_state = TrainingState(declaration)
        self._params = Params(self.training_state, values)
        self.compiler = Compiler(declaration, self._params.memory)

    @property
    def declaration(self) -> Declaration:
        return self.training_state.declaration

    @property
    def counters(self) -> Counters:
        """The `epochs` and `steps` trained so far."""
        return self.training_state.counters

    @property
    def params(self) -> Params:
        """A mapping from a parameter, or its name, to its current value. Assignable, as a whole or in any part."""
        return self._params

    @params.setter
    def params(self, values: Mapping[Any, Any]) -> None:
        self._params.update(values)

    @property
    def dtype(self) -> str:
        return self.declaration.dtype

    def __repr__(self) -> str:
        inputs = ", ".join(map(name_of, self.declaration.inputs)) or "no inputs"
        return f"<Model of {inputs}: {parameter_count(self.declaration):,} parameters in {self.dtype}>"

    # Running

    def loss(self, data: Any = None) -> float:
        """The mean loss."""
        return sum(map(float, self._run("loss", data)))

    def value_and_grad(self, data: Any = None) -> tuple[float, ByName[np.ndarray]]:
        """The mean loss, and its gradient for each parameter."""
        results, terms = self._run("value_and_grad", data), len(self.declaration.terms)
        return sum(map(float, results[:terms])), ByName(dict(zip(self._params, results[terms:])))

    def predict(self, data: Any = None) -> Any:
        """The output, as it was declared: an array, or a tuple or dict of them."""
        return self.declaration.arrange(self._run("predict", data))

    def _run(self, call: str, data: Any) -> list[Any]:
        """Evaluate with the parameters of one step, even if another thread is training or assigning them."""
        state = self.training_state
        if state.checked_version != state.version:
            promote_if_needed(self)
        version = state.version
        if state.fit_thread is None or state.fit_thread == threading.get_ident():
            results = self._evaluate(call, data)
            if state.version == version or isinstance(data, Iterator):  # An iterator cannot be read again.
                return results
        with borrow_replica(self) as replica:
            return replica._evaluate(call, data)

    def _evaluate(self, call: str, data: Any) -> list[Any]:
        compiler = self.compiler
        if call in compiler.short_cuts and (results := compiler.short_cuts[call](data)) is not None:
            return results
        by_row = call == "predict"
        roots = self.declaration.outputs if by_row else compiler.terms
        if not roots:
            raise SymnetError("this model has no output: compile it with output=...")

        def program(grouping: Grouping) -> Program:
            if call == "value_and_grad":
                return compiler.value_and_grad(grouping, False)
            return (compiler.rows if by_row else compiler.means)(roots, grouping)

        batch = None if is_chunked(data) else compiler.binder(roots).bind(data)
        if batch is not None and ShortCut.suits(data, batch):
            short_cut = ShortCut(self, roots, program(batch.grouping), data, batch, by_row)
            compiler.short_cuts[call] = short_cut
            if (results := short_cut(data)) is not None:
                return results
        batches = self._parts(roots, data) if batch is None else batch.windows()
        return (running.rows if by_row else running.means)(self, roots, program, batches)

    def fit(
        self,
        data: Any = None,
        *,
        optimizer: UpdateRule | Solver | None = None,
        epochs: int | None = None,
        batch_size: int | None = DEFAULT_BATCH_SIZE,
        shuffle: bool = True,
        validation: Any = None,
        frozen: Any = (),
        progress: bool | None = None,
        metrics: Mapping[str, Any] | None = None,
        callbacks: Sequence[Callable[..., Any]] = (),
        clip_norm: float | None = None,
        clip_value: float | None = None,
        patience: int | None = None,
        min_delta: float = 0,
        checkpoint: str | os.PathLike | None = None,
        checkpoint_every: int = 1,
        comm: Any = None,
    ) -> Any:
        """Train in compiled code, and return a History (or a solver's result).

        `optimizer` defaults to the one that last trained the model, or else Adam, and `epochs` to 10.
        `batch_size=None` takes all rows in each step. `metrics` maps names to expressions for one example. Each
        callback is called with (model, history) after each epoch, and stops the run by returning True. `patience`
        stops after that many epochs without a gain of `min_delta`, and restores the best. By default a progress bar
        appears once the run has taken two seconds. `checkpoint` is a file to save the model to every
        `checkpoint_every` epochs, and at the end. With `comm`, an MPI communicator, each rank passes its own shard of
        the data, and `batch_size` counts the rows of all ranks.
        """
        settings = (
            *(optimizer, epochs, batch_size, shuffle, validation, frozen, progress, metrics, callbacks),
            *(clip_norm, clip_value, patience, min_delta, checkpoint, checkpoint_every),
        )
        if comm is not None:
            from symnet import mpi

            return mpi.fit(self, data, settings, comm)
        return fit(self, data, Options(*settings))

    def next_key(self) -> int:
        """The key of fresh noise for one call."""
        with self.training_state.lock:
            self.counters.calls += 1
            return random_key(self.declaration.seed, CALLS, self.counters.calls)

    def _parts(self, roots: Roots, data: Any) -> Iterator[Batch]:
        promote_if_needed(self)
        return parts(data, self.compiler.binder(roots).bind)

    def _rows(self, roots: Roots, batches: Iterator[Batch]) -> list[Any]:
        return running.rows(self, roots, lambda grouping: self.compiler.rows(roots, grouping), batches)

    # Formulas

    @property
    def gradients(self) -> ByName[sp.Basic]:
        """For one example, a sympy expression of each parameter's gradient."""
        return _Gradients(self.declaration, self.compiler.derivation())

    @property
    def derivation(self) -> list[sp.Eq]:
        return self.compiler.derivation().equations()

    def latex(self, expand: bool = True, ascii: bool = False) -> str:
        """The derivation. `expand=False` leaves f'(z) standing; `ascii=True` suits plain pdflatex."""
        return self.compiler.derivation().latex(expand, ascii)

    def text(self, expand: bool = True) -> str:
        """The derivation in Unicode, for a terminal."""
        return Text(self.compiler.derivation().text(expand))

    def _repr_latex_(self) -> str:
        return f"$${self.latex()}$$"

    def summary(self) -> str:
        """A table of the inputs, parameters and named values."""
        return summary(self.declaration)

    @property
    def source(self) -> str:
        """The generated numba module: of the last `fit`'s step, or before any of Adam's; with no loss, of `predict`."""
        compiler, declaration = self.compiler, self.declaration
        if not declaration.terms:
            return compiler.rows(declaration.outputs, (0,) * len(declaration.outputs)).source()
        if compiler.last_step is None:
            stepper = Stepper(self, create_rule_spec(Adam()), declaration.params, {}, ())
            compiler.last_step = stepper.compiled((0,) * len(declaration.terms)).program
        return compiler.last_step.source()

    def report(self, path: str | os.PathLike) -> Path:
        """Write one HTML file with the formulas, a drawing of the graph and the source."""
        page = self.compiler.derivation().page(self.source)
        try:
            Path(path).write_text(page, encoding="utf-8")
        except OSError as error:
            raise SymnetError(f"cannot write the report to {os.fspath(path)!r}: {error.strerror}") from None
        return Path(path)

    # Storage

    def save(self, path: str | os.PathLike) -> None:
        """Write the graph, the parameters and the state of training as one file, atomically. `sn.load` reads it."""
        self._write_file(path, REPLACE_TIMEOUT_SECONDS)

    def _write_file(self, path: str | os.PathLike, timeout: float) -> None:
        from symnet import serialization

        serialization.save(self, path, timeout)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle, or a copy, holds what the file would."""
        from symnet import serialization

        return serialization.from_bytes, (serialization.to_bytes(self),)

    def export_onnx(self, path: str | os.PathLike, *, batch: bool = True, key: str | None = None) -> None:
        """Write the output, with the parameters as they are now, as one ONNX file, atomically.

        Every input that is not shared gains a free batch axis, unless `batch` is false. Random numbers are fresh for
        each run, unless `key` names a further input, an integer below 2**31, to seed them.
        """
        from symnet.export.onnx import export

        promote_if_needed(self)
        export(self, path, batch, key)

    def on(self, library: Any, device: Any = None) -> Any:
        """This model's `predict`, `loss` and `value_and_grad` on an array-API library, such as torch or jax.numpy."""
        from symnet.export.portable import Portable

        promote_if_needed(self)
        return Portable(self, library, device)

    # Debugging

    @property
    def rewrites(self) -> RewriteLog:
        """Each step that the rewriting took: (rule, before, after)."""
        log = list(self.compiler.derived(self.compiler.terms, True, True)[2] if self.declaration.terms else [])
        autodiff.prepare(self.compiler.in_mode(self.declaration.outputs, False), log, printable=True)
        return RewriteLog(log)

    def value(self, expression: Any, data: Any = None) -> Any:
        """The value on each row of any expression over the model's inputs and parameters, or of one by its name."""
        roots = (self.declaration.over_steps(self.declaration.adopt(expression)),)
        return self._rows(roots, self._parts(roots, data))[0]

    def gradient(self, wrt: Any, data: Any = None) -> Any:
        """The gradient of each row's own loss for a named expression, an input or a parameter."""
        node = self.declaration.adopt(wrt)
        if not isinstance(node.op, ops.Label | ops.Input | ops.Param) or node.kind != "real":
            raise SymnetError("a gradient is for a real input, parameter or named value: give it a name with sn.define")
        if not isinstance(node.op, ops.Param) and node not in topological_sort(self.compiler.terms):
            raise SymnetError(f"the loss does not use {name_of(node)!r}")
        return self._row_gradients((node,), data)[0]

    def per_example_gradients(self, data: Any = None) -> ByName[np.ndarray]:
        """For each parameter, the gradient of each row's own loss. Their mean is what `value_and_grad` gives."""
        return ByName(dict(zip(self._params, self._row_gradients(self.declaration.params, data))))

    def check_gradients(self, data: Any = None, *, elements: int = 8, tolerance: float = 1e-5) -> GradientCheck:
        """Compare some elements of each gradient with finite differences. The result is true if they agree."""
        return check_gradients(self, data, elements, tolerance)

    def _row_gradients(self, wrt: Roots, data: Any) -> list[Any]:
        def program(grouping: tuple[int, ...]) -> Program:
            if any(grouping):
                raise DataError("the loss's terms have separate rows, so no one row has a loss of its own")
            return self.compiler.row_gradients(wrt)

        terms = self.compiler.terms
        return running.rows(
            self, terms, program, self._parts(terms, data), tuple(map(self.declaration.over_steps, wrt))
        )


class _Gradients(ByName[Any]):
    """Each formula is written when it is read."""

    def __init__(self, declaration: Declaration, derivation: Derivation) -> None:
        super().__init__(dict(declaration.param_named) if declaration.terms else {})
        self._derivation = derivation

    def __getitem__(self, key: Any) -> sp.Basic:
        return self._derivation.gradient(super().__getitem__(key))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle holds the formulas, and not the graph that they are written from."""
        return ByName, (dict(self),)
