"""A quadratic form eᵀWe, as of correlated errors, turned into weighted squares by W = LDLᵀ."""

from symnet import autodiff
from symnet import frontend as sn
from symnet.frontend import Tensor
from symnet.ir import Node, Reduction, build, ops, substitute
from symnet.ir.shapes import count_elements

NEGLIGIBLE = 1e-13  # What is left of an element of W is rounding, if it has less than this share of the diagonal's.


def diagonalize_form(value: Node, weight: Node, sides: tuple[Node, Node], mask: Node) -> tuple[Node, Node]:
    """The errors Lᵀe and weights D of sum(weight * value), which is a quadratic form in e.

    Both `sides` spell e. Where `mask` is false, e is 0 and adds nothing to the rank.
    """
    e = build.reshape(sides[0], (count_elements(sides[0].shape),))
    free = ops.Param("free error", e.shape)()
    [form] = substitute([value], {side: build.reshape(free, side.shape) for side in sides})
    form = build.reduce(Reduction.SUM, weight * form, range(len(form.shape)))
    [hessian] = autodiff.prepare([build.derivative(build.derivative(form, free), free)])
    [hessian] = substitute([hessian], {free: build.zeros(free.shape)})
    is_observed = Tensor(build.reshape(mask, e.shape))
    columns, pivots = _factorize(sn.where(is_observed[:, None] & is_observed, Tensor(hessian / 2), 0))
    return (columns @ Tensor(e)).node, pivots.node


def _factorize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Lᵀ and D, by elimination on the largest pivot. Unless W is positive semidefinite, some of D is negative."""
    numbers = sn.arange(matrix.shape[0])
    units = sn.sqrt(sn.abs(matrix[numbers, numbers]))
    units = sn.where(units > 0, units, 1)

    def eliminate(rest: Tensor, _: None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        j = sn.argmax(sn.abs(rest[numbers, numbers]))
        row, pivot = rest[j], rest[j, j]
        has_pivot = sn.abs(pivot) > NEGLIGIBLE
        column = sn.where(has_pivot, row / pivot, 0)
        saddle = sn.where(sn.max(sn.abs(rest)) > 10 * NEGLIGIBLE, -1.0, 0.0)  # Such as 2xy, which has no pivot.
        return rest - column[:, None] * row, (column * units, sn.where(has_pivot, pivot, saddle))

    return sn.scan(eliminate, matrix / units / units[:, None], length=matrix.shape[0])[1]
