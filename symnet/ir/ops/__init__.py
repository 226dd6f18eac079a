"""Every primitive op, and the traits. Composite ops with a public function are in `symnet.composites`."""

from symnet.ir.ops.batch import BatchMean, BatchOutput
from symnet.ir.ops.elementwise import Elementwise
from symnet.ir.ops.leaves import (
    MAX_INT,
    Const,
    ConstArray,
    Input,
    Iota,
    Param,
    Placeholder,
    RuntimeScalar,
    SizeValue,
    as_node,
    const,
)
from symnet.ir.ops.loops import Carry, Counter, Final, Scan, Stack, get_carry_pairs
from symnet.ir.ops.markers import Derivative, Label, OverflowCheck
from symnet.ir.ops.movement import Gather, Pack, Reshape, Scatter, View, ViewTranspose, get_index_operands
from symnet.ir.ops.prng import IS_TRAINING, PRNG_KEY, Uniform
from symnet.ir.ops.reductions import Contract, Reduce, Reduction
from symnet.ir.traits import BatchReader, Composite, LoopResult, LoopVariable, Movement, Variable

__all__ = [
    "IS_TRAINING",
    "MAX_INT",
    "PRNG_KEY",
    "BatchMean",
    "BatchOutput",
    "BatchReader",
    "Carry",
    "Composite",
    "Const",
    "ConstArray",
    "Contract",
    "Counter",
    "Derivative",
    "Elementwise",
    "Final",
    "Gather",
    "Input",
    "Iota",
    "Label",
    "LoopResult",
    "LoopVariable",
    "Movement",
    "OverflowCheck",
    "Pack",
    "Param",
    "Placeholder",
    "Reduce",
    "Reduction",
    "Reshape",
    "RuntimeScalar",
    "Scan",
    "Scatter",
    "SizeValue",
    "Stack",
    "Uniform",
    "Variable",
    "View",
    "ViewTranspose",
    "as_node",
    "const",
    "get_carry_pairs",
    "get_index_operands",
]
