"""Runs a planned call as one node of autograd's graph.

A program is made for the outputs that will probably get a gradient. If others do, the backward
pass runs the whole step again with a program for those, and the next call expects them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from parcomp.engines.torch.runtime.mesh import Split
from parcomp.errors import ParcompError
from parcomp.importers.torch.program import RANDOM_KEY
from parcomp.ir.function import Function
from parcomp.sharding.layout import Layout
from parcomp.sharding.spec import NUMPY_NAMES
from parcomp.torch.pieces import piece_of, plain, split_of, store_piece, stored_like
from parcomp.torch.planning import Batches, Planner, Seeded
from parcomp.torch.programs import Form, PlannedModule
from parcomp.torch.rank_program import Held, RankProgram, Results
from parcomp.torch.together import checksums, from_all, number_for, on_first, vote
from parcomp.torch.tracing import Trace

SECOND_DERIVATIVES = (
    "the gradients of sharded parameters cannot be differentiated again; with create_graph=True, "
    "ask torch.autograd.grad only for those of the inputs"
)


class Variant:
    """The programs for one trace. All ranks make them at the same points."""

    def __init__(
        self, trace: Trace, stored: Mapping[str, Layout], planner: Planner, device: torch.device
    ) -> None:
        self.trace, self.stored, self.planner, self.device = trace, stored, planner, device
        self.batches = planner.batches
        self.expected = trace.likely_seeded if self.batches is Batches.OWN else trace.differentiable
        self._programs: dict[Seeded, RankProgram] = {}

    def program(self, seeded: Seeded) -> RankProgram:
        if seeded not in self._programs:
            self.add(
                seeded, on_first(lambda: self.planner.program(self.trace, seeded, self.stored))
            )
        return self._programs[seeded]

    def add(self, seeded: Seeded, planned: PlannedModule) -> None:
        splits = []
        for shape, dtype in Function(self.trace.module).output_specs[: planned.outputs]:
            splits.append(self.split_of_data(shape, getattr(torch, NUMPY_NAMES[dtype])))
        self._programs[seeded] = RankProgram(planned, splits, self.device)

    def split_of_data(self, shape: tuple[int, ...], dtype: torch.dtype) -> Split:
        """How the ranks hold an input or an output of the program."""
        world = dist.get_world_size()
        rows = f"{world}:1" if world > 1 and self.batches is not Batches.WHOLE else ""
        return Split(shape, dtype, (rows, *[""] * len(shape))[: len(shape)])


class Step:
    """One call. Its `arguments` are the tensors that the trace's `names` stand for."""

    def __init__(
        self,
        variant: Variant,
        trace: Trace,
        arguments: Sequence[Tensor],
        eagerly: Callable[[], list[Tensor]],
        loss_scale: float | None,
    ) -> None:
        """`eagerly` gives the results from the model's own code. With `loss_scale`, the backward
        pass is known to follow, with that as the gradient of the loss."""
        self.variant, self.trace, self.arguments = variant, trace, arguments
        self._eagerly, self._loss_scale = eagerly, loss_scale
        self._seeded = variant.expected
        if loss_scale is not None:
            self._seeded = trace.likely_seeded
        self.program = variant.program(self._seeded)
        self._held: list[Held] = []
        self._versions: list[int] = []
        self._gradients: dict[int, Tensor] | None = None

    def run(self) -> Sequence[Tensor]:
        if self._seeded:
            return _Node.apply(self, *self.arguments)
        with torch.no_grad():
            return self.forward()[0]

    def _is_data(self, n: int) -> bool:
        is_own_key = self.variant.batches is Batches.OWN and self.trace.names[n] == RANDOM_KEY
        return n < self.trace.inputs or is_own_key

    def _is_shared_out(self, x: Tensor) -> bool:
        """Whether each rank has its own part, of a loss that is the ranks' mean."""
        batches = self.variant.batches
        return batches is Batches.OWN or (batches is Batches.JOINED and x.ndim > 0)

    def _as_piece(self, x: Tensor) -> Tensor:
        return x[None] if self.variant.batches is Batches.OWN else x

    def _as_own(self, piece: Tensor) -> Tensor:
        return piece[0] if self.variant.batches is Batches.OWN else piece

    def _hold(self, n: int) -> Held:
        x, variant = self.arguments[n], self.variant
        if not self._is_data(n):
            return Held(piece_of(x, split := split_of(x)), split)
        piece = self._as_piece(x.detach().to(variant.device))
        shape = list(piece.shape)
        if self._is_shared_out(x):
            shape[0] *= dist.get_world_size()
        return Held(piece, variant.split_of_data(tuple(shape), x.dtype))

    def _seeds(self, cotangents: Mapping[int, Tensor]) -> dict[int, Tensor]:
        world = dist.get_world_size()
        return {
            k: self._as_piece(x / world if self._is_shared_out(x) else x)
            for k, x in cotangents.items()
        }

    def forward(self) -> tuple[list[Tensor], list[Any]]:
        """The outputs, and what the backward pass needs."""
        self._held = held = list(map(self._hold, range(len(self.arguments))))
        for n in self.program.planned.updates:
            held[n] = Held(held[n].piece.clone(), held[n].split)  # The backward pass needs the old.
        saved: list[Any] = []
        if self.program.planned.form is Form.TWO_PASSES:
            results, saved = self.program.forward(held)
        elif self._loss_scale is not None and self._seeded == (self.trace.loss,):
            results, self._gradients = self.program.step(held, self._seeds(self._known_cotangent()))
        else:
            results, _ = self.variant.program(()).forward(held)
        self._advance(results)
        if self._seeded:
            self._versions = [x.piece._version for x in held[: self.trace.inputs]]
        outputs = list(map(self._as_own, results.outputs))
        return _apart(outputs, [x.piece for x in held]), saved

    def _known_cotangent(self) -> dict[int, Tensor]:
        (k,) = self._seeded
        dtype, scale = self.program.output_splits[k].dtype, self._loss_scale or 0
        return {k: torch.full((), scale, dtype=dtype, device=self.variant.device)}

    def _advance(self, results: Results) -> None:
        for n, new in results.updates.items():
            if self._is_data(n):
                self.arguments[n].copy_(self._as_own(new))
            else:
                store_piece(self.arguments[n], new, self._held[n].split)

    def backward(self, saved: list[Any], cotangents: dict[int, Tensor]) -> list[Tensor | None]:
        if not self._held:
            raise RuntimeError(
                "Trying to backward through the graph a second time; pass retain_graph=True to the "
                "first backward pass"
            )
        seeded, is_as_known = self._agree_on(cotangents)
        seeds, pieces = self._seeds(cotangents), self._gradients
        self._gradients = None
        if seeded == self._seeded and self.program.planned.form is Form.TWO_PASSES:
            pieces = self.program.backward(saved, self._held, seeds)
        elif not seeded:
            pieces = {}
        elif pieces is None or not is_as_known:
            saved.clear()
            self._require_inputs_unchanged()
            self.variant.expected = seeded
            _, pieces = self.variant.program(seeded).step(self._held, seeds)
        gradients: list[Tensor | None] = [None] * len(self.arguments)
        for n, piece in zip(pieces, _apart(list(pieces.values()), list(cotangents.values()))):
            x = self.arguments[n]
            if not self._is_data(n):
                gradients[n] = stored_like(x, piece, self._held[n].split)
            else:
                scaled = piece * dist.get_world_size() if self._is_shared_out(x) else piece
                gradients[n] = self._as_own(scaled).to(x.device)
        return gradients

    def release(self) -> None:
        self._held, self.arguments, self._eagerly = [], [], list

    def _agree_on(self, cotangents: Mapping[int, Tensor]) -> tuple[Seeded, bool]:
        """The outputs that have a gradient on any rank, and whether all are as was foreseen."""
        is_as_known = self._gradients is not None and cotangents.keys() == set(self._seeded)
        if is_as_known:
            known = self._known_cotangent()
            is_as_known = all(torch.equal(cotangents[k], x) for k, x in known.items())
        shared = (x for x in cotangents.values() if not self._is_shared_out(x))
        numbers = self.trace.digest, number_for(*cotangents), is_as_known, *checksums(shared)
        call, which, foreseen, *sums = vote("a backward pass of the model", numbers)
        if not call.is_shared:
            raise ParcompError(
                "the ranks are in the backward passes of different calls; use the same on all"
            )
        if not all(span.is_near for span in sums):
            raise ParcompError(
                "the ranks take different losses of an output that they all share, as when each "
                "scales the loss by its own count of tokens; use parcomp.torch.auto_shard, which "
                "gives each rank its own outputs"
            )
        everyones = [cotangents] if which.is_shared else from_all(list(cotangents))
        return tuple(sorted({k for own in everyones for k in own})), bool(foreseen.least)

    def _require_inputs_unchanged(self) -> None:
        for name, held, version in zip(self.trace.names, self._held, self._versions):
            if held.piece._version != version:
                raise ParcompError(
                    f"the input {name} was changed in place before the backward pass, which needs "
                    "it; change a copy"
                )

    def differentiable_backward(self, cotangents: dict[int, Tensor]) -> list[Tensor | None]:
        """Programs have no second derivatives, so the model's own code runs again."""
        if RANDOM_KEY in self.trace.names:
            raise ParcompError(
                "create_graph=True cannot repeat the random numbers of a planned call; take that "
                "gradient with dropout off"
            )
        buffers = {n: self._hold(n) for n in self.program.planned.updates if not self._is_data(n)}
        latest = {n: held.piece.clone() for n, held in buffers.items()}
        for n, held in buffers.items():
            store_piece(self.arguments[n], self._held[n].piece, held.split)
        outputs = self._eagerly()
        for n, held in buffers.items():
            store_piece(self.arguments[n], latest[n], held.split)
        wanted = [n for n in range(self.trace.inputs) if self.arguments[n].requires_grad]
        found = torch.autograd.grad(
            [outputs[k] for k in cotangents],
            [self.arguments[n] for n in wanted],
            list(cotangents.values()),
            create_graph=True,
            allow_unused=True,
        )
        return list(map(dict(zip(wanted, found)).get, range(len(self.arguments))))


def _apart(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """Dense tensors that share no element with each other or with `others`, as users expect."""
    foreign = {x.untyped_storage().data_ptr() for x in others}
    results, end = [x.contiguous() for x in tensors], 0
    for i, x in sorted(enumerate(results), key=lambda pair: pair[1].data_ptr()):
        if x.data_ptr() < end or x.untyped_storage().data_ptr() in foreign:
            results[i] = x.clone()
        else:
            # Autograd refuses in-place changes to an output that it knows to be a view.
            results[i], end = x.detach(), x.data_ptr() + x.nbytes
    return results


def keeps_graph() -> bool:
    """Whether the running backward pass was given `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def _is_wanted(node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this node."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # It is a leaf that `torch.autograd.grad` was asked for.
        return True


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *arguments: Tensor) -> tuple[Tensor, ...]:
        outputs, saved = step.forward()
        ctx.step = step
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        constant = (x for k, x in enumerate(outputs) if k not in step.trace.differentiable)
        ctx.mark_non_differentiable(*constant)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        step: Step = ctx.step
        cotangents = {k: plain(x) for k, x in enumerate(gradients) if x is not None}
        if torch.is_grad_enabled():
            if any(_is_wanted(node) for node, _ in ctx.next_functions[step.trace.inputs :]):
                raise ParcompError(SECOND_DERIVATIVES)
            return None, *step.differentiable_backward(cotangents)
        saved = list(ctx.saved_tensors)
        # Unless the graph is retained, `saved` is then the only holder, and frees as it goes.
        ctx.maybe_clear_saved_tensors()
        found = step.backward(saved, cotangents)
        if not keeps_graph():
            step.release()
        return None, *found
