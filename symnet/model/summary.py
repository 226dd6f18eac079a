"""A model at a glance, as text."""

from math import prod

from symnet.ir import Node, find_nodes, ops
from symnet.model.declaration import Declaration


class Text(str):
    """A string that a notebook or a prompt shows as it would print."""

    __repr__ = str.__str__


def parameter_count(declaration: Declaration) -> int:
    return sum(prod(param.shape) for param in declaration.params)


def summary(declaration: Declaration) -> Text:
    rows = [("", "name", "shape", "")]
    rows += [_row("input", leaf, _input_note(leaf)) for leaf in declaration.inputs]
    for node in dict.fromkeys([*find_nodes(declaration.roots, ops.Param, ops.Label), *declaration.params]):
        if isinstance(node.op, ops.Label):
            rows.append(_row("value", node, ""))
        else:
            bounds = " in [{:.7g}, {:.7g}]".format(*declaration.bounds[node]) if node in declaration.bounds else ""
            rows.append(_row("parameter", node, f"{prod(node.shape):,}{bounds}"))
    widths = [max(map(len, column)) for column in zip(*rows)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append(f"{parameter_count(declaration):,} parameters in {declaration.dtype}")
    if len(declaration.terms) > 1:
        lines.append(f"loss = {' + '.join(map(str, declaration.terms))}")
    return Text("\n".join(lines))


def _row(role: str, node: Node, note: str) -> tuple[str, str, str, str]:
    return role, node.op.name, str(node.shape), note


def _input_note(leaf: Node) -> str:
    return leaf.kind + ", shared" * leaf.op.shared
