"""Integer overflow. Each integer that may not fit in the back end's integer type gets a real shadow.

The integer is exact modulo 2**bits, and the shadow is right up to rounding. So the integer has not overflowed if the
two differ by less than half the modulus. A formula or a comparison takes the integer where that holds, and else the
shadow. An output or an index that has overflowed is an error.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import sympy as sp

from symnet.ir import build, fn, graph_pass, legacy, ops
from symnet.ir.debug_info import inherit_debug_info
from symnet.ir.node import Loop, Node
from symnet.ir.ops import Label
from symnet.ir.range_analysis import compute_magnitude_bounds, may_be_minus_one, wrap_integer
from symnet.ir.traversal import topological_sort, transform
from symnet.transforms.integers import get_operation, get_value_operands, is_integer_array, use_integer_arithmetic

# These commute with reduction modulo 2**bits. Any other op on an operand that has overflowed gives an inexact integer.
MODULAR = {"add", "sub", "mul", "neg", "contract", "sum", "floor", "ceil", "int", "where", "masked", "held"}
MODULAR |= {"stop_gradient", "named", "view", "reshape", "gather", "place", "stack", "pack"}
SELECTIONS = ("abs", "sign", "max", "min")
BINARY_INTEGER_OPS = ("add", "sub", "mul", "max", "min")


class Shadow(NamedTuple):
    value: Node  # The integer's value in real arithmetic. NaN if even that is unknown, as for a remainder.
    witness: Node  # The same, but NaN also where the integer is not exact modulo 2**bits.


@graph_pass
def guard_overflow(roots: Sequence[Node], bits: int) -> list[Node]:
    """Return `roots` with each use of an integer of `bits` bits made safe from overflow."""
    roots = transform(
        roots, lambda node: _expand_size(node.legacy_attr) if isinstance(node.op, ops.SizeValue) else None
    )
    if bits == 64:
        roots = use_integer_arithmetic(roots, _has_64_bit_constant)
    order = topological_sort(roots)
    guard = OverflowGuard(order, bits)
    if not guard.unsafe:
        return roots
    for node in order:
        guard.visit(node)
    return [guard.check_output(root) for root in roots]


def _has_64_bit_constant(node: Node) -> bool:
    """Return whether `node` is arithmetic with an integer constant that 64 bits hold, but 32 do not."""
    if not isinstance(node.op, ops.Elementwise) or node.legacy_attr not in BINARY_INTEGER_OPS:
        return False
    constants = [
        operand
        for operand in node.args
        if operand.kind == "real" and isinstance(operand.op, ops.Const | ops.ConstArray)
    ]
    return any(
        x.legacy_attr.is_Integer and abs(x.legacy_attr) < 2**63 if isinstance(x.op, ops.Const) else is_integer_array(x)
        for x in constants
    )


def _expand_size(size: sp.Expr) -> Node:
    is_polynomial = size.is_Add or size.is_Mul or size.is_Pow
    is_offset = size.is_Add and size.as_coeff_Add()[1].is_Symbol and size.as_coeff_Add()[0] < 0
    if not is_polynomial or is_offset or size.as_numer_denom()[1] != 1:
        return build.size(size)
    parts = [size.base] * int(size.exp) if size.is_Pow else size.args
    return reduce(operator.add if size.is_Add else operator.mul, map(_expand_size, parts))


class OverflowGuard:
    """Rebuilds a graph node by node. `new` maps the old nodes to the new, and `shadows` is keyed by the new."""

    def __init__(self, order: Sequence[Node], bits: int) -> None:
        self.bits = bits
        self.modulus = 2.0**bits
        self.new: dict[Node, Node] = {}
        self.shadows: dict[Node, Shadow] = {}
        self.scans = {node.legacy_attr: node for node in order if isinstance(node.op, ops.Scan)}
        self.unsafe = self._find_unsafe(order, bits)
        self.has_remainders = any(node in self.unsafe and node.legacy_attr == "mod" for node in order)
        self.shadow_carries: dict[Loop, dict[int, int]] = defaultdict(dict)  # Each carry's first shadow carry.
        for loop, scan in self.scans.items():
            pairs = ops.get_carry_pairs(scan)
            for k in range(len(pairs)):
                if (loop, k) in self.unsafe:
                    self.shadow_carries[loop][k] = len(pairs) + 2 * len(self.shadow_carries[loop])

    def _find_unsafe(self, order: Sequence[Node], bits: int) -> set[Any]:
        """Return the integer nodes, and the (loop, k) of the carries, that may overflow or follow one that may."""
        bounds = compute_magnitude_bounds(order, bits)
        users: dict[Any, list[Any]] = defaultdict(list)
        for node in order:
            if isinstance(node.op, ops.Scan):
                for k, pair in enumerate(ops.get_carry_pairs(node)):
                    for value in pair if build.final(node, k).kind == "int" else ():
                        users[value].append((node.legacy_attr, k))
            elif node.kind == "int" and isinstance(node.op, ops.Carry | ops.Final):
                users[
                    node.legacy_attr if isinstance(node.op, ops.Carry) else (node.args[0].legacy_attr, node.legacy_attr)
                ].append(node)
            elif node.kind == "int" and get_operation(node) != "mix":
                for operand in get_value_operands(node):
                    users[operand].append(node)
        return set(topological_sort([node for node, bound in bounds.items() if bound is None], users.__getitem__))

    def visit(self, node: Node) -> None:
        operands = [self.new[operand] for operand in node.args]
        if isinstance(node.op, ops.Gather | ops.Scatter):
            operands[1:] = [self._select_exact(index, -1) for index in operands[1:]]  # The range check reports -1.
        if isinstance(node.op, ops.Scan):
            result = self._rebuild_scan(node, operands)
        else:
            result = build.rebuild(node, operands)
            if isinstance(node.op, ops.BatchOutput):
                result = build.rebuild(node, [self.check_output(node.args[0])])
            elif node in self.unsafe:
                result = self._add_shadow(result)
            elif node.kind == "bool" and isinstance(node.op, ops.Elementwise):
                result = self._compare(result)
            elif node.kind == "real" and isinstance(
                node.op, ops.Elementwise | ops.Contract | ops.Reduce | ops.BatchMean | ops.Pack
            ):
                result = build.rebuild(result, [self._convert_to_real(operand) for operand in operands])
        inherit_debug_info(result, node)
        self.new[node] = result

    def check_output(self, node: Node) -> Node:
        result = self.new[node]
        return _check(result, self._is_exact(result)) if result in self.shadows else result

    def _is_exact(self, node: Node) -> Node:
        return fn.abs(self.shadows[node].witness - node) < self.modulus / 2

    def _are_exact(self, nodes: Sequence[Node]) -> Node:
        tests = [self._is_exact(node) for node in nodes if node in self.shadows]
        return reduce(lambda a, b: fn.and_(a, b), tests)

    def _select_exact(self, node: Node, otherwise: Any) -> Node:
        return build.where(self._is_exact(node), node, otherwise) if node in self.shadows else node

    def _convert_to_real(self, node: Node) -> Node:
        """Return the best real value of an integer that has a shadow, or any other node as it is."""
        if node not in self.shadows:
            return node
        result = self._select_exact(node, self.shadows[node].value)
        return _check(result, fn.eq(result, result)) if self.has_remainders else result

    def _compare(self, node: Node) -> Node:
        if not any(operand in self.shadows for operand in node.args):
            return node
        in_reals = build.rebuild(node, [self._convert_to_real(operand) for operand in node.args])
        return build.where(self._are_exact(node.args), node, in_reals)

    def _get_shadow(self, node: Node) -> Shadow:
        real = fn.real(node) if node.kind != "real" else node
        return self.shadows.get(node) or Shadow(real, real)

    def _add_shadow(self, node: Node) -> Node:
        operation = get_operation(node)
        if isinstance(node.op, ops.Carry | ops.Final):
            loop, k = (
                node.legacy_attr if isinstance(node.op, ops.Carry) else (node.args[0].legacy_attr, node.legacy_attr)
            )
            numbers = (self.shadow_carries[loop][k] + offset for offset in range(2))
            parts = [
                build.carry(loop, j, node.shape) if isinstance(node.op, ops.Carry) else build.final(node.args[0], j)
                for j in numbers
            ]
        elif isinstance(node.op, ops.Const | ops.ConstArray):
            return self._wrap_constant(node)
        elif operation == "floordiv" and may_be_minus_one(node.args[1]):
            return self._rewrite_quotient(node)
        elif isinstance(node.op, ops.Elementwise) and operation in SELECTIONS:
            return self._rewrite_as_selection(node)
        elif operation in MODULAR:
            parts = [self._apply_to_shadows(node, side) for side in range(2)]
        else:
            parts = self._shadow_inexact_op(node)
        self.shadows[node] = Shadow(*parts)
        return node

    def _apply_to_shadows(self, node: Node, side: int) -> Node:
        values = get_value_operands(node)
        operands = [self._get_shadow(operand)[side] if operand in values else operand for operand in node.args]
        if node.op is fn.int:
            return fn.floor(*operands)
        if isinstance(node.op, ops.Gather | ops.Scatter):  # The table may be its own index.
            operands[1:] = node.args[1:]
        return build.rebuild(node, operands)

    def _wrap_constant(self, node: Node) -> Node:
        """Return the constant modulo 2**bits. A label tells it from other constants with that remainder."""
        if isinstance(node.op, ops.Const):
            real = build.const(sp.Float(node.legacy_attr))
            wrapped = legacy.make_node(
                "const", (), sp.Integer(wrap_integer(int(node.legacy_attr), self.bits)), (), "int"
            )
        else:
            real = build.array(node.op.values.astype(float))
            wrapped = ops.ConstArray(wrap_integer(node.op.values, self.bits), "int")()
        result = Label(str(node.legacy_attr))(wrapped)
        self.shadows[result] = Shadow(real, real)
        return result

    def _rewrite_quotient(self, node: Node) -> Node:
        """Divide by -1 as a negation: that quotient alone can overflow, and some back ends trap on it."""
        dividend, divisor = node.args
        is_negation = self._compare(fn.eq(divisor, -1))
        quotient = fn.floordiv(dividend, self._add_shadow(build.where(is_negation, 1, divisor)))
        self.shadows[quotient] = Shadow(*self._shadow_inexact_op(quotient))
        return self._add_shadow(build.where(is_negation, self._add_shadow(-dividend), quotient))

    def _rewrite_as_selection(self, node: Node) -> Node:
        """Select by a comparison, so that a result that fits is exact even beside an operand that does not."""
        if node.legacy_attr in ("max", "min"):
            first, second = node.args
            is_less = self._compare(first < second)
            return self._add_shadow(
                build.where(is_less, *((second, first) if node.legacy_attr == "max" else (first, second)))
            )
        (operand,) = node.args
        is_negative = self._compare(operand < 0)
        if node.legacy_attr == "abs":
            return self._add_shadow(build.where(is_negative, self._add_shadow(-operand), operand))
        return build.where(is_negative, -1, build.where(self._compare(operand > 0), 1, 0))

    def _shadow_inexact_op(self, node: Node) -> list[Node]:
        """A quotient, a remainder or a maximum of many is exact only where its operands are."""
        values = get_value_operands(node)
        if not any(value in self.shadows for value in values):
            return list(self._get_shadow(node))
        is_exact = self._are_exact(values)
        if not isinstance(node.op, ops.Elementwise):
            is_exact = build.rebuild(node, [build.where(is_exact, 0, 1), *node.args[1:]]) < 1
        fallback = sp.nan if node.legacy_attr == "mod" else self._apply_to_shadows(node, 0)
        return [build.where(is_exact, node, fallback), build.where(is_exact, node, sp.nan)]

    def _rebuild_scan(self, scan: Node, operands: Sequence[Node]) -> Node:
        half = len(operands) // 2
        sides = [list(operands[:half]), list(operands[half:])]
        for side in sides:
            for k in range(half):
                if (
                    k in self.shadow_carries[scan.legacy_attr]
                ):  # Renewed in each step, so that rounding does not add up.
                    side += [fn.real(self._select_exact(side[k], part)) for part in self._get_shadow(side[k])]
                elif build.final(scan, k).kind == "real":
                    side[k] = self._convert_to_real(side[k])
        return build.scan(scan.legacy_attr, *sides)


def _check(value: Node, is_valid: Node) -> Node:
    return legacy.make_node("check", (value, is_valid), None, value.shape, value.kind)
