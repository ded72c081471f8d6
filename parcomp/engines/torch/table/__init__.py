"""The torch code of each op.

An entry takes the op's signature, the text of each operand, and the op's attributes.
"""

from parcomp.engines.torch.table import collectives, experts, movement, reductions  # noqa: F401
from parcomp.engines.torch.table.base import TABLE, Code, without_work
from parcomp.engines.torch.table.elementwise import takes_literal
from parcomp.engines.torch.table.fused import gradient_kernel, has_kernel
from parcomp.engines.torch.table.reductions import as_matrices

__all__ = [
    "TABLE",
    "Code",
    "as_matrices",
    "gradient_kernel",
    "has_kernel",
    "takes_literal",
    "without_work",
]
