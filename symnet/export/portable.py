"""A model's derived graphs, run by the plain evaluator on any array-API library."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from symnet.errors import ShapeError, SymnetError
from symnet.export.batching import ROW, ROWS, Batched, with_row_noise
from symnet.extras import require
from symnet.ir import Node, evaluate, fn, ops
from symnet.ir.interpreter import Array, Interpreter
from symnet.model.batch import Batch
from symnet.model.compiler import Roots, once
from symnet.model.names import ByName
from symnet.transforms.overflow import guard_overflow

if TYPE_CHECKING:
    from symnet.model import Model


class Portable:
    """`predict`, `loss` and `value_and_grad` as a Model has them, with results that are arrays of the library.

    Each takes the model's current parameters, except for those in its own `params`, which may be on the device.
    """

    def __init__(self, model: Model, library: Any, device: Any = None) -> None:
        self.model, self.device, self.xp = model, device, _namespace(library)
        self.declaration = model.declaration
        self.made: dict[tuple, Any] = {}
        if model.dtype not in self.xp.__array_namespace_info__().dtypes(device=device):
            raise SymnetError(
                f"{library.__name__} has no {model.dtype} here: turn it on (in JAX, with jax_enable_x64), "
                'or compile the model with dtype="float32"'
            )
        evaluator = Interpreter(self.xp, model.dtype, {}, device)
        self.convert = evaluator.convert
        self.integer_bits = evaluator.integer_bits

    @property
    def params(self) -> ByName[Array]:
        """A copy of the model's parameters, on the device."""
        return ByName({name: self.convert(value, "real") for name, value in self.model.params.copy().items()})

    def predict(self, data: Any = None, params: Mapping[Any, Any] | None = None) -> Any:
        """The output, as it was declared. Where its shape varies by row, it is a list of arrays."""
        declared = self.model.declaration
        if not declared.outputs:
            raise SymnetError("this model has no output: compile it with output=...")
        batch, common = self._bound(declared.outputs, data, params)
        prepared = self.model.compiler.prepared(declared.outputs, False)
        groups = [k if has_rows or batch.is_records else None for k, has_rows in zip(batch.grouping, batch.has_rows)]
        results: dict[int, Any] = {}
        for group in dict.fromkeys(groups):
            places = [k for k, own in enumerate(groups) if own == group]
            parts = self._parts(tuple(prepared[k] for k in places), batch, group, common, False)
            for k, pieces in zip(places, zip(*parts)):
                results[k] = self._joined([self.convert(piece, declared.outputs[k].kind) for piece in pieces])
        return declared.arrange([results[k] for k in range(len(groups))])

    def loss(self, data: Any = None, params: Mapping[Any, Any] | None = None) -> Array:
        """The mean loss, as an array with no axes."""
        return self._means(data, params, False)[0]

    def value_and_grad(self, data: Any = None, params: Mapping[Any, Any] | None = None) -> tuple[Array, ByName[Array]]:
        """The mean loss, and its gradient for each parameter: symnet's derivation, not the library's autodiff."""
        loss, *gradients = self._means(data, params, True)
        return loss, ByName(dict(zip(self.model.params, gradients)))

    def _means(self, data: Any, params: Mapping[Any, Any] | None, with_gradients: bool) -> list[Array]:
        compiler = self.model.compiler
        batch, common = self._bound(compiler.terms, data, params)
        shares = []
        for group in sorted(set(batch.grouping)):
            terms = tuple(term for term, own in zip(compiler.terms, batch.grouping) if own == group)
            loss, gradients, _ = compiler.derived(terms, False)
            roots, count = (loss, *gradients) if with_gradients else (loss,), (batch.counts or [1])[group]
            parts = self._parts(roots, batch, group if batch.counts else None, common, True)
            sums = next(parts)
            for part in parts:
                sums = [held + value for held, value in zip(sums, part)]
            shares.append([self.convert(value, "real") / count for value in sums])
        return [self.convert(sum(others, first), "real") for first, *others in zip(*shares)]

    def _bound(self, roots: Roots, data: Any, params: Mapping[Any, Any] | None) -> tuple[Batch, dict[Node, Any]]:
        """The checked data, and the values of the parameters and the key."""
        model, binder = self.model, self.model.compiler.binder(roots)
        batch = binder.bind(data)
        common = {model.declaration.param_named[key]: self.convert(v, "real") for key, v in (params or {}).items()}
        for param in model.declaration.params:
            if param not in common:
                common[param] = self.convert(model.params[param].copy(), "real")
            if (shape := tuple(common[param].shape)) != param.shape:
                raise ShapeError(f"parameter {param.op.name!r} has shape {param.shape}, but its value has {shape}")
        return batch, common | {ops.PRNG_KEY: model.next_key() if binder.is_noisy else 0}

    def _parts(self, roots: Roots, batch: Batch, group: int | None, common: dict, summed: bool) -> Iterator[list]:
        """The roots over all of a group's rows at once, or over one at a time if their sizes vary."""
        feed, every = batch.feed, {leaf for leaves in batch.feed.groups for leaf in leaves}
        common = common | {leaf: self.convert(x, leaf.kind) for leaf, x in feed.arrays.items() if leaf not in every}
        sizes = {symbol: size for symbol, size in feed.sizes.items() if not np.ndim(size)}
        if group is None:
            yield evaluate(self._guard_overflow(roots), common, sizes, self.model.dtype, self.xp, self.device)
            return
        twins, graph = self._batched(roots, feed.groups[group], group, summed)
        arrays = {leaf: feed.arrays[leaf] for leaf in feed.groups[group]} | {ROW: np.arange(batch.counts[group])}
        ragged = {s for leaf in arrays for size in leaf.shape for s in getattr(size, "free_symbols", ())} - {*sizes}
        length = 1 if ragged else batch.counts[group]
        for row in range(0, batch.counts[group], length):
            values = {twins[leaf]: np.asarray(array[row : row + length]) for leaf, array in arrays.items()}
            own = {symbol: int(np.asarray(feed.sizes[symbol])[row]) for symbol in ragged} | {ROWS: length}
            yield evaluate(graph, common | values, sizes | own, self.model.dtype, self.xp, self.device)

    @once
    def _batched(self, roots: Roots, inputs: Roots, group: int, summed: bool) -> tuple[dict[Node, Node], list[Node]]:
        reals = [fn.real(root) if summed and root.kind != "real" else root for root in roots]
        batched = Batched(with_row_noise(reals, group), [*inputs, ROW])
        results = batched.totals() if summed else list(map(batched.rows, batched.roots))
        return batched.inputs, guard_overflow(results, self.integer_bits)

    @once
    def _guard_overflow(self, roots: Roots) -> list[Node]:
        return guard_overflow(roots, self.integer_bits)

    def _joined(self, pieces: list[Array]) -> Any:
        if any(piece.shape != pieces[0].shape for piece in pieces):
            return [piece[0, ...] for piece in pieces]
        return pieces[0] if len(pieces) == 1 else self.xp.concat(pieces)


def _namespace(library: Any) -> Any:
    """Some libraries, such as PyTorch, keep to the standard only through array-api-compat."""
    if not hasattr(library, "asarray"):
        raise SymnetError(f"expected an array library such as numpy, torch or jax.numpy, not {library!r}")
    if hasattr(library, "__array_namespace_info__"):
        return library
    return require("array_api_compat", "array-api").array_namespace(library.asarray(0))
