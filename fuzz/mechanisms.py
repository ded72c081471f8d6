"""Which mechanisms a case has really used. An option alone does not count: it may do nothing."""

from fuzz.opaque import OPAQUE
from parcomp.dialects.control import ScanOp
from parcomp.dialects.expert_parallel import ExpertParallelOp
from parcomp.dialects.nn.attention import Attention
from parcomp.dialects.nn.experts import Grouped
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES
from parcomp.ir.op import Op


def _has(module, kinds=Op, where=lambda op: True):
    return any(isinstance(op, kinds) and where(op) for op in module.walk())


def _in_lowered(kinds=Op, where=lambda op: True):
    return lambda _, program: _has(program.lowered, kinds, where)


def _is_narrowed(case, program):
    asked = case.options.get("precision", "f32") != "f32"
    return asked and _has(
        program.lowered, where=lambda op: op.signature.spec.dtype in ("bf16", "f16")
    )


MECHANISMS = {
    "searched plan": lambda case, _: case.options.get("mode") == "auto",
    "recipe": lambda case, _: "recipe" in case.options,
    "backward pass": _in_lowered(where=lambda op: op.phase == "backward"),
    "optimizer": _in_lowered(where=lambda op: op.phase == "update"),
    "micro-batches": lambda _, program: Function(program.lowered).setting(MICRO_BATCHES, 1) > 1,
    "recomputation": _in_lowered(where=lambda op: "$replay" in op.label),
    "stages": lambda _, program: Function(program.lowered).stages > 1,
    "attention": _in_lowered(Attention),
    "experts": _in_lowered((Grouped, ExpertParallelOp)),
    "experts on several devices": _in_lowered(ExpertParallelOp),
    # The lowered program also has the loops over micro-batches.
    "scan": lambda case, _: _has(case.module, ScanOp, lambda op: not op.conditional),
    "while loop or conditional": _in_lowered(ScanOp, lambda op: op.conditional),
    "opaque op": _in_lowered(OPAQUE),
    "precision of 16 bits": _is_narrowed,
}
"""Each tells from a case and its program."""


def mechanisms(case, program):
    return [name for name, is_used in MECHANISMS.items() if is_used(case, program)]
