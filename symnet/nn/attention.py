"""Attention over a sequence of shape (tokens, width)."""

from typing import Any

import numpy as np
import sympy as sp

from symnet.errors import ShapeError, SymnetError
from symnet.frontend import Tensor, arange, broadcast_to, einsum, softmax, where
from symnet.frontend.masks import is_constant_zero, is_indicator
from symnet.frontend.tensor import Value
from symnet.ir import Size, ops
from symnet.nn.activations import gelu
from symnet.nn.feedforward import MLP, Dense, LayerNorm, dropout
from symnet.nn.layer import Activation, Layer

QUERY_AXIS, KEY_AXIS = -2, -1  # Of a mask.


class MultiHeadAttention(Layer):
    """With `causal`, a token sees only itself and those before it."""

    def __init__(self, name: str | int, width: int, heads: int, causal: bool = False) -> None:
        super().__init__(name)
        if heads < 1 or width % heads:
            raise ShapeError(f"{self.title} cannot split a width of {width} into {heads} heads")
        self.query, self.key, self.value, self.output = (Dense(self.part(part), width, width) for part in "QKVO")
        self.width, self.heads, self.causal = width, heads, causal

    def __call__(self, x: Value, memory: Value = None, mask: Value = None) -> Tensor:
        """Attend from each token of `x` to the tokens of `memory`, or of `x` itself if that is None.

        `mask[query, key]` is true where the query may attend to the key. It broadcasts to (heads, queries, keys).
        A query with no key gets a context of 0.
        """
        x = self.checked(x, "tokens", self.width)
        if memory is None:
            x = memory = self.clear_padding(x, mask)
        memory = self.checked(memory, "tokens", self.width)
        allowed = self.combine_masks(mask, x.shape[0], memory.shape[0])
        fill: Value = -sp.oo
        if mask is not None:
            # A weight of 0 would not cancel a NaN.
            x = where(find_active_tokens(allowed, QUERY_AXIS), x, 0)
            memory = where(find_active_tokens(allowed, KEY_AXIS), memory, 0)
            has_key = allowed.sum(KEY_AXIS, keepdims=True) > 0
            fill = where(has_key, fill, 0)  # The softmax of a row of -inf is NaN.
        size = self.width // self.heads
        q, k, v = (
            t.reshape(t.shape[0], self.heads, size) for t in (self.query(x), self.key(memory), self.value(memory))
        )
        scores = self.define("S", einsum("qhd,khd->hqk", q, k) * (1 / sp.sqrt(size)))
        weights = softmax(scores if allowed is None else where(allowed, scores, fill))
        weights = self.define("A", weights if mask is None else where(has_key, weights, 0))
        return self.output(self.define("C", einsum("hqk,khd->qhd", weights, v)).reshape(x.shape))

    def clear_padding(self, x: Tensor, mask: Value) -> Tensor:
        """For self-attention, put 0 for each NaN or infinity of the padding, or it would reach the weights' gradients.

        A token is padding if `mask` hides it as a key, and either hides it as a query too or has no axis for queries.
        """
        if mask is None:
            return x
        allowed = self.combine_masks(mask, x.shape[0], x.shape[0])
        is_token = find_active_tokens(allowed, KEY_AXIS)
        if Tensor(mask).shape[QUERY_AXIS:KEY_AXIS] not in ((), (1,)):
            is_token |= find_active_tokens(allowed, QUERY_AXIS)
        return where(is_token | (abs(x) < sp.oo), x, 0)

    def combine_masks(self, mask: Value, query_count: Size, key_count: Size) -> Any:
        """Return the boolean Tensor that is true where both `mask` and causality allow, or None if all is allowed."""
        causal = arange(key_count) <= arange(query_count)[:, None] if self.causal else None
        if mask is None:
            return causal
        mask = self.convert_mask(Tensor(mask))
        broadcast_to(mask, (self.heads, query_count, key_count))  # Raises ShapeError if it does not fit.
        mask = broadcast_to(mask, (*mask.shape[:QUERY_AXIS], query_count, key_count))
        return mask if causal is None else mask & causal

    def convert_mask(self, mask: Tensor) -> Tensor:
        """Return `mask` as booleans, or raise SymnetError if it could be an additive mask."""
        node = mask.node
        if not is_constant_zero(node):
            if is_indicator(node):
                return mask.astype(bool)
            if node.kind == "int" and not isinstance(node.op, ops.Const | ops.ConstArray):
                return Tensor(np.array([False, True]))[mask]  # The index check rejects any value but 0 and 1.
        raise SymnetError(
            f"the mask of {self.title} must hold booleans, true where a query may attend to a key. For a mask of "
            "1 and 0, pass mask != 0; for an additive mask of 0 and -inf, as in PyTorch, pass mask == 0"
        )


def find_active_tokens(allowed: Tensor, axis: int) -> Tensor:
    """Return a column that is true for each query, or key, of `axis` that is in at least one allowed pair."""
    other_axes = [k for k in range(-allowed.ndim, 0) if k != axis]
    return (allowed.sum(other_axes) > 0)[:, None]


class TransformerBlock(Layer):
    """Attention, then an MLP. Each reads a normalised copy of the sequence and adds to it."""

    def __init__(
        self,
        name: str | int,
        width: int,
        heads: int,
        hidden: int,
        causal: bool = False,
        activation: Activation = gelu,
        dropout: float = 0,
    ) -> None:
        super().__init__(name)
        self.norm1 = LayerNorm(self.part(1), width)
        self.attention = MultiHeadAttention(self.name, width, heads, causal)
        self.norm2 = LayerNorm(self.part(2), width)
        self.mlp = MLP([width, hidden, width], activation, self.part("F"))
        self.rate = dropout

    def __call__(self, x: Value, mask: Value = None) -> Tensor:
        """Transform `x`, of shape (tokens, width). `mask` is that of `MultiHeadAttention`."""
        x = self.attention.clear_padding(self.attention.checked(x, "tokens", self.attention.width), mask)
        x = self.define("u", dropout(self.attention(self.norm1(x), mask=mask), self.rate) + x)
        return self.define("y", dropout(self.mlp(self.norm2(x)), self.rate) + x)
