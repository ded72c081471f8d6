from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from xdsl.ir import Attribute, Block, Operation, SSAValue

from parcomp.ir.op import Op, Signature

T = TypeVar("T")

class OpFields:
    signature: Signature
    """It is made when first wanted. Delete it after changing the operands' types or properties."""
    @property
    def inputs(self) -> tuple[SSAValue, ...]:
        """The operands as a plain tuple, which is far quicker to walk than `operands`."""
    @property
    def result(self) -> SSAValue:
        """The first result, which for most ops is the only one."""
    @property
    def label(self) -> str:
        """The name by which pins and plans know the op."""
    @property
    def phase(self) -> str: ...
    def attribute(self, key: str, default: Any = None) -> Any: ...

def make_op(
    signature: Signature,
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Attribute],
    location: Attribute,
) -> Any: ...
def append_op(
    block: Block,
    signature: Signature,
    operands: Sequence[SSAValue],
    attributes: Mapping[str, Attribute],
    location: Attribute,
) -> Op: ...
def append_copy(block: Block, op: Op, values: dict[int, SSAValue]) -> Op:
    """`values` has the new value for the `id` of each old one, and gains the op's results."""

def ops_in(block: Block) -> list[Any]: ...
def instances(ops: list[Op], kinds: Any) -> list[Op]: ...
def having(ops: list[Op], keys: Iterable[str]) -> list[Op]:
    """Those that have any of these attributes."""

def any_has_body(ops: list[Op]) -> bool: ...
def relink(block: Block, ops: list[Operation]) -> None:
    """Makes `ops` the ops of the block. The caller sees to any that are left out."""

def unchecked(kind: type[T], **fields: Any) -> T:
    """An attribute with these fields, which xDSL has not verified."""

def map_alike(function: Callable[[Op], T], ops: Iterable[Op], *keys: str) -> list[T]:
    """The function of each op. It runs once for all ops that have one signature and the very same
    attributes under `keys`, so it must depend on nothing else."""

def number_results(
    ops: Iterable[Op], numbers: dict[int, int]
) -> tuple[list[SSAValue], list[Op], list[tuple[int, ...]]]:
    """Gives each result the next number in `numbers`, by its `id`. Returns the results, the op of
    each, and the numbers of that op's operands, which only its first result lists."""

def maker_positions(ops: Iterable[Op]) -> list[list[int]]:
    """For each op, the positions among `ops` of those that make its operands."""
