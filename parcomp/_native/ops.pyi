from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.ir import Attribute, Block, SSAValue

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
def ops_in(block: Block) -> list[Any]: ...
