"""The intermediate representation: typed ops, interned nodes, traversals, the verifier and the interpreter."""

from symnet.ir import legacy as legacy  # LEGACY
from symnet.ir import ops
from symnet.ir.dump import dump_graph
from symnet.ir.functions import FUNCTIONS
from symnet.ir.interpreter import evaluate
from symnet.ir.node import Loop, Node, Op, fn
from symnet.ir.ops import Label, Reduction
from symnet.ir.rule_table import RuleTable
from symnet.ir.shapes import IndexMap, Shape, Size
from symnet.ir.traversal import find_dependents, find_nodes, skip_labels, substitute, topological_sort, transform
from symnet.ir.types import Kind, TensorType
from symnet.ir.verify import graph_pass, verify_graph

__all__ = [
    "FUNCTIONS",
    "IndexMap",
    "Kind",
    "Label",
    "Loop",
    "Node",
    "Op",
    "Reduction",
    "RuleTable",
    "Shape",
    "Size",
    "TensorType",
    "dump_graph",
    "evaluate",
    "find_dependents",
    "find_nodes",
    "fn",
    "graph_pass",
    "ops",
    "skip_labels",
    "substitute",
    "topological_sort",
    "transform",
    "verify_graph",
]
