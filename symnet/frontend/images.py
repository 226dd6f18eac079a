"""Convolution and pooling: a view that lays out the windows, then a contraction or a reduction."""

from typing import Any

from symnet.errors import ShapeError
from symnet.frontend.arrays import einsum, pad
from symnet.frontend.shapes import as_tuple, is_whole, steps
from symnet.frontend.tensor import Tensor, Value
from symnet.ir import Shape, build


def as_pair(value: Any, what: str, least: int = 1) -> tuple[int, int]:
    """For the height and the width: one number for both, or one each."""
    items = as_tuple(value)
    if len(items) not in (1, 2) or not all(is_whole(item) and item >= least for item in items):
        raise ShapeError(f"{what} must be a whole number of at least {least}, or a pair of them, not {value!r}")
    return int(items[0]), int(items[-1])


def _windows(x: Tensor, size: Shape, stride: Any, dilation: Shape = (1, 1)) -> Tensor:
    """(..., H, W) as (..., rows, columns, h, w)."""
    if x.ndim < 2:
        raise ShapeError(f"an image needs a height and a width, but its shape is {x.shape}")
    stride, lead = as_pair(stride, "stride"), x.ndim - 2
    counts = [steps(n - d * (k - 1), s) for n, k, s, d in zip(x.shape[lead:], size, stride, dilation)]
    if 0 in counts:
        raise ShapeError(f"a window of shape {size} does not fit in an image of shape {x.shape}")
    moving = [(stride[0], 0, dilation[0], 0), (0, stride[1], 0, dilation[1])]
    index_map = build.make_axis_map(range(lead), lead + 4) + tuple((0, (0,) * lead + row) for row in moving)
    return Tensor(build.view(x.node, index_map, (*x.shape[:lead], *counts, *size)))


def conv2d(x: Value, kernel: Value, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """(C, H, W) and (O, C, h, w) give (O, H', W'), as in PyTorch. `padding` may also be "same" or "valid"."""
    x, kernel, dilation = Tensor(x), Tensor(kernel), as_pair(dilation, "dilation")
    if x.ndim != 3 or kernel.ndim != 4 or x.shape[0] != kernel.shape[1]:
        raise ShapeError(f"conv2d takes shapes (C, H, W) and (O, C, h, w), not {x.shape} and {kernel.shape}")
    if padding == "same":
        reach = [d * (k - 1) for k, d in zip(kernel.shape[2:], dilation)]
        widths = [(r // 2, r - r // 2) for r in reach]
    else:
        widths = [(p, p) for p in as_pair(0 if padding == "valid" else padding, "padding", least=0)]
    windows = _windows(pad(x, [(0, 0), *widths]), kernel.shape[2:], stride, dilation)
    return einsum("ocij,cyxij->oyx", kernel, windows)


def _pools(x: Value, size: Any, stride: Any) -> Tensor:
    return _windows(Tensor(x), as_pair(size, "size"), size if stride is None else stride)


def max_pool2d(x: Value, size: Any, stride: Any = None) -> Tensor:
    """Over the last two axes. The stride is the size by default; rows and columns left over are dropped."""
    return _pools(x, size, stride).max((-2, -1))


def avg_pool2d(x: Value, size: Any, stride: Any = None) -> Tensor:
    return _pools(x, size, stride).mean((-2, -1))
