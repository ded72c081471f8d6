"""Which mechanisms a case has really used. An option alone does not count: it may do nothing."""

from fuzz.opaque import OPAQUE
from parcomp.dialects.control import ScanOp
from parcomp.dialects.expert_parallel import ExpertParallelOp
from parcomp.dialects.nn.attention import Attention
from parcomp.dialects.nn.experts import Grouped
from parcomp.ir.function import Function
from parcomp.ir.memory_record import MICRO_BATCHES
from parcomp.ir.op import Op

_NARROW = {"bf16", "f16"}


def mechanisms(case, program):
    function, options = Function(program.lowered), case.options
    ops = [op for op in program.lowered.walk() if isinstance(op, Op)]
    loops = [op for op in case.module.walk() if isinstance(op, ScanOp)]

    def has(kinds):
        return any(isinstance(op, kinds) for op in ops)

    dtypes = {spec.dtype for op in ops for spec in op.signature.specs}
    used = {
        "searched plan": options.get("mode") == "auto",
        "recipe": "recipe" in options,
        "backward pass": any(op.phase == "backward" for op in ops),
        "optimizer": any(op.phase == "update" for op in ops),
        "micro-batches": function.setting(MICRO_BATCHES, 1) > 1,
        "recomputation": any(op.attribute("replays") for op in ops),
        "stages": function.stages > 1,
        "attention": has(Attention),
        "experts": has((Grouped, ExpertParallelOp)),
        "experts on several devices": has(ExpertParallelOp),
        "scan": any(not loop.conditional for loop in loops),
        "while loop or conditional": any(isinstance(op, ScanOp) and op.conditional for op in ops),
        "opaque op": has(OPAQUE),
        "precision of 16 bits": options.get("precision", "f32") != "f32" and dtypes & _NARROW,
    }
    return [name for name, holds in used.items() if holds]
