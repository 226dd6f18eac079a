"""Functions that get a line of their own: σ and its like, and the f of f′(z)."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import sympy as sp

from symnet.autodiff.chains import is_parameter
from symnet.ir import Node, find_nodes, legacy, ops, substitute, topological_sort, transform
from symnet.ir.build import where
from symnet.ir.legacy import apply
from symnet.printing.forms import Name
from symnet.printing.spelling import Text, digits
from symnet.printing.symbols import Namespace
from symnet.printing.textbook import is_map, is_number

LEGEND: dict[str, Callable[[Node], Node]] = {
    "step": lambda x: where(x > 0, 1, where(apply("eq", x, 0), sp.S.Half, 0)),
    "sigmoid": lambda x: 1 / (1 + apply("exp", -x)),
    "softplus": lambda x: apply("log", 1 + apply("exp", x)),
    "normal_cdf": lambda x: (1 + apply("erf", x / apply("sqrt", 2))) / 2,
    "normal_pdf": lambda x: apply("exp", -(x**2 / 2)) / apply("sqrt", 2 * sp.pi),
}
LONGEST_DEFINITION = 60  # Nodes, written out as a tree.


def keep_slopes(
    gradients: Sequence[Node], declared: Sequence[Node], names: Namespace
) -> tuple[list[Node], dict[Node, sp.Symbol]]:
    """The gradients with f′(z) for each slope; and each f, as a graph of numbered `argument` nodes, with its name."""
    values: dict[str, list[Node]] = defaultdict(list)
    for node in find_nodes(declared, ops.Label):
        values[node.op.name].append(node)
    functions: dict[Node, Name] = {}

    def keep(node: Node) -> Node | None:
        if is_map(node, "where") and node.args[0].legacy_op == "activation" and is_number(node.args[2], 0):
            return node.args[0] * node.args[1]  # A ReLU's slope selects.
        if not isinstance(node.op, ops.Label) or node.op.role != "slope" or len(values[node.op.name]) != 1:
            return None
        found = _as_function(values[node.op.name][0].args[0])
        if not found or found[1].shape != node.shape or not node.loops <= found[1].loops:
            return None
        body, *operands = found
        if body not in functions:
            letter = names.letter("f", "psi", "rho")
            functions[body] = names.claim(letter._replace(sub=digits(str(len(functions) + 1))) if functions else letter)
        f = functions[body].spelling
        primed = Name(f._replace(base=Text(f.base.tex + "'", f.base.plain + "′")))
        return legacy.make_node("activation", tuple(operands), primed, node.shape, "real")

    return transform(gradients, keep), dict(functions)


def _as_function(value: Node) -> tuple[Node, ...] | None:
    """f, z and any arrays of parameters, if the value is a short elementwise function of these. z has a name."""
    sizes: dict[Node, int] = {}
    for node in topological_sort([value], lambda n: n.args if isinstance(n.op, ops.Elementwise) else ()):
        sizes[node] = 1 + sum(sizes[arg] for arg in node.args if isinstance(node.op, ops.Elementwise))
    sources = [node for node in sizes if not isinstance(node.op, ops.Elementwise | ops.Const)]
    main = [node for node in sources if not is_parameter(node) or node.loops]
    if len(main) != 1 or not isinstance(main[0].op, ops.Label) or sizes[value] > LONGEST_DEFINITION:
        return None
    operands = [*main, *(x for x in sources if x.shape and x not in main)]
    arguments = {x: argument(k) for k, x in enumerate(operands)}
    return substitute([value], arguments)[0], *operands


def argument(position: int) -> Node:
    return legacy.make_node("argument", (), position, (), "real")
