from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Attribute, Block, Operation, SSAValue

def make_op(
    signature: Any,
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Attribute],
    location: Attribute,
) -> Any: ...
def append_op(
    block: Block,
    signature: Any,
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Attribute],
    location: Attribute,
) -> Any: ...
def append_copy(
    block: Block, op: Operation, operands: Sequence[SSAValue], values: dict[int, SSAValue]
) -> Any: ...
def ops_in(block: Block) -> list[Any]: ...
