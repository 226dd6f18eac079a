"""The tables of scalar functions. Importing this package registers their rows as ops."""

from symnet.ir.functions.stable import STAND_INS
from symnet.ir.functions.standard import STANDARD_FUNCTIONS
from symnet.ir.ops.elementwise import FUNCTIONS, register_functions

register_functions(STANDARD_FUNCTIONS | STAND_INS)

__all__ = ["FUNCTIONS"]
