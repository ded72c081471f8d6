"""Runs a module on graph nodes, which inlines its calls and rolls or unrolls its loops."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

from parcomp.dialects.custom import CustomOp
from parcomp.dialects.xla import BARRIER, CALLBACK, AnnotationOp
from parcomp.errors import ParcompError, ParcompWarning, suggest
from parcomp.importers.stablehlo import passing, verbatim
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering import ELEMENTWISE, LOWERINGS, Refusal
from parcomp.importers.stablehlo.lowering.control import unrolled
from parcomp.importers.stablehlo.lowering.sorting import approximate_top_k
from parcomp.importers.stablehlo.open_loops import is_fixed_by_loops, open_loop
from parcomp.importers.stablehlo.packing import MOVING, Operand, Packed, nodes_of, on_parts, packed
from parcomp.importers.stablehlo.places import Place, show_place
from parcomp.importers.stablehlo.regions import on_nodes, with_carried_condition
from parcomp.importers.stablehlo.rolling import rolled
from parcomp.importers.stablehlo.shardings import Shardings
from parcomp.importers.stablehlo.syntax import MALFORMED, Region, Source, Statement
from parcomp.importers.unsupported import Unsupported
from parcomp.ir.attributes import MAX_NESTING
from parcomp.ir.builder import KINDS
from parcomp.ir.op import declaration, require, signature_of
from parcomp.sharding.foreign import parts_of
from parcomp.sharding.layout import Layout

MOST_STATEMENTS = 3_000_000

_CONTROL = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_CALLS = ("func.call", "stablehlo.composite")
_ON_SCALARS = ("stablehlo.broadcast_in_dim", "stablehlo.reshape")
_COMBINING = ("stablehlo.add", "stablehlo.multiply", "stablehlo.maximum", "stablehlo.minimum")
"""The region of a `chlo.scan` has these on whole rows."""
_CONSTRAINTS = ("sdy.sharding_constraint", "sdy.reshard")
_CONSTRAINING_PRIMITIVES = ("sharding_constraint", "reshard", "device_put")
_METADATA = "mhlo.frontend_attributes"
_PLACING_CALLS = {"_xla_compute_type", "_xla_stream_annotation"}
"""Metadata that says where a whole call runs."""
_NO_WORK = (*MOVING, "stablehlo.constant", "stablehlo.iota", "stablehlo.optimization_barrier")
_WITHOUT_REQUESTS = frozenset((*_CONTROL, *_NO_WORK, *_CONSTRAINTS, "stablehlo.custom_call"))
_SPEC = attrgetter("spec")

Values = dict[str, Any]
"""What each name of the text stands for: a node, or a packed value."""


class NeedsUnrolling(Exception):
    """A loop has a constant count once the loops around it or before it are unrolled."""


def _handed_on(region: Region) -> frozenset[int]:
    pairs = enumerate(zip(region.names, region.returned or ()))
    return frozenset(k for k, (taken, returned) in pairs if taken == returned)


def _has_requests(op: Form) -> bool:
    """Whether the op asks XLA for something that no `nn` op can say."""
    if op.name in _CALLS:
        return not _PLACING_CALLS.isdisjoint(op.attrs.get(_METADATA, ()))
    if op.name in _WITHOUT_REQUESTS:
        return False
    accuracy = op.attrs.get("result_accuracy", {})
    return bool(op.attrs.get(_METADATA)) or "DEFAULT" not in str(accuracy.get("mode", "DEFAULT"))


class Inliner:
    def __init__(self, source: Source, rolls: bool, dense: bool) -> None:
        self.source, self._rolls, self._dense = source, rolls, dense
        self.has_rolled = False
        self.g = Algebra()
        self.g.names_precisions = source.precision is not None
        self.shardings = Shardings(source.meshes, source.partitioned)
        self.unsupported = Unsupported()
        self._reported: set[int] = set()
        self._sizes: dict[int, int] = {}
        self._steps = self._depth = 0
        self._caller: Place | None = None
        self._scopes = ""
        """The `named_scope`s around the call of the running function."""
        self._mapped = False
        """Whether a region that is written for scalars is running on whole tensors."""
        self._passing = passing.PassThrough(self.g, source, self.shardings)
        self._effects: dict[int, bool] = {}

    def call(self, name: str, *operands: Operand) -> list[Operand]:
        known = self.source.functions
        if name not in known:
            raise ParcompError(f"there is no function @{name}; {suggest(name, known)}")
        if not self._mapped and [x.spec for x in operands] != [
            port.spec for port in known[name].arguments
        ]:
            raise ParcompError(f"the operands differ from the arguments of @{name}; fix one")
        outer, self._scopes = self._scopes, self.g.named_scope
        try:
            return self._run(known[name], {}, self._mapped, *operands)
        finally:
            self._scopes = outer

    def _run(self, region: Region, values: Values, mapped: bool, *operands: Operand) -> list[Any]:
        if self._steps + self._size(region) > MOST_STATEMENTS:
            message = f"inlined and unrolled, there are over {MOST_STATEMENTS:,} ops; use fewer"
            raise ParcompError(message)
        self._steps += len(region.statements) + 1
        require(self._depth < MAX_NESTING, "calls nest too deep; remove the recursion")
        require(len(operands) == len(region.names), "a region has the wrong number of arguments")
        values.update(zip(region.names, operands))
        outer = self.g.place, self._caller, self._mapped, self._depth
        self._mapped, self._depth = mapped, self._depth + 1
        named_scope, scopes = self.g.named_scope, self._scopes
        try:
            for statement in region.statements:
                place, own = None, ""
                if statement.location:
                    place = self.source.locations.place(statement.location)
                    own, _ = self.source.locations.name_stack(statement.location)
                self._caller = place or outer[1]
                self.g.place = self._caller or (self.source.name, statement.line, 1)
                self.g.named_scope = f"{scopes}/{own}" if scopes and own else scopes or own
                values.update(zip(statement.results, self._statement(statement, values)))
        finally:
            self.g.place, self._caller, self._mapped, self._depth = outer
            self.g.named_scope = named_scope
        if region.returned is None:
            raise ParcompError("this region lacks a return; add it", self._place(region.line))
        return self._looked_up(region.returned, values, region.line)

    def _size(self, region: Region, depth: int = 0) -> int:
        """Its statements once calls are inlined, so that too many are refused before the work."""
        if id(region) not in self._sizes and depth < MAX_NESTING:
            self._sizes[id(region)] = 0
            names = (statement.form.attrs.get("callee") for statement in region.statements)
            callees = (self.source.functions.get(str(name)) for name in names if name)
            inlined = sum(self._size(callee, depth + 1) for callee in callees if callee)
            self._sizes[id(region)] = len(region.statements) + inlined
        return self._sizes.get(id(region), 0)

    def _place(self, line: int) -> str:
        return f"{self.source.name}:{line}:1"

    def _looked_up(self, names: list[str], values: Values, line: int) -> list[Any]:
        try:
            return list(map(values.__getitem__, names))
        except KeyError as error:
            message = f"{error.args[0]} is not defined above its use; define it"
            raise ParcompError(message, self._place(line)) from None

    def _warn(self, statement: Statement, message: str) -> None:
        if id(statement) not in self._reported:
            self._reported.add(id(statement))
            warnings.warn(f"{show_place(self.g.place)}: {message}", ParcompWarning, stacklevel=1)

    def _statement(self, statement: Statement, values: Values) -> Sequence[Operand]:
        op = statement.form
        operands = self._looked_up(statement.operands, values, statement.line)
        try:
            if self._mapped:
                # A refusal goes to the op that owns the region, which passes through as a whole.
                return self._on_scalars(statement, operands)
            return self._on_tensors(statement, values, operands)
        except ParcompError as error:
            if error.place:
                raise
            raise ParcompError(f"{op.name}: {error.message}", self._place(statement.line)) from None
        except MALFORMED as error:
            message = f"{op.name}: its operands or attributes are not valid ({error}); fix them"
            raise ParcompError(message, self._place(statement.line)) from error

    def _on_scalars(self, statement: Statement, operands: list[Any]) -> Sequence[Operand]:
        """An op of a reducer or a comparator, which runs on whole tensors here."""
        op = statement.form
        if op.name in _CALLS:
            return self.call(op.attrs.get("callee") or op.attrs["decomposition"], *operands)
        if op.name in _ON_SCALARS and not op.spec.shape:
            return operands
        if (
            op.name not in ELEMENTWISE
            or op.foreign
            or (op.spec.shape and op.name not in _COMBINING)
        ):
            raise Refusal("inside a reducer or a comparator")
        return _listed(LOWERINGS[op.name](self.g, op, *operands))

    def _on_tensors(
        self, statement: Statement, values: Values, operands: list[Any]
    ) -> Sequence[Operand]:
        op = statement.form
        if op.operands is not None and op.operands != tuple(map(_SPEC, operands)):
            listed = ", ".join(str(x.spec) for x in operands)
            raise ParcompError(f"its operands are ({listed}); fix its type")
        if statement.regions:
            mapped = op.name not in _CONTROL
            regions = (partial(self._run, region, values, mapped) for region in statement.regions)
            op = op._replace(regions=tuple(regions), unchanged=_handed_on(statement.regions[-1]))
        try:
            results = self._lowered(statement, op, operands)
        except Refusal:
            results = self._passed_through(statement, values)
        if op.results != tuple(map(_SPEC, results)):
            listed = ", ".join(str(x.spec) for x in results)
            raise ParcompError(f"it gives ({listed}); fix its type")
        # That of a callback says which device runs it.
        if "sdy.sharding" in op.attrs and results and not passing.calls_python(op):
            layouts = self.shardings.shardy(op.attrs["sdy.sharding"], list(op.results))
            return list(map(self._pinned, results, layouts))
        return results

    def _passed_through(self, statement: Statement, values: Values) -> Sequence[Operand]:
        op = statement.form
        try:
            if op.name == verbatim.SHARD_MAP:
                return self._passing.shard_map(statement, [values[x] for x in statement.operands])
            return self._passing.opaque(statement, values)
        except Refusal as refusal:
            if id(statement) not in self._reported:
                self._reported.add(id(statement))
                self.unsupported.add(passing.name_of(op), show_place(self.g.place), refusal.reason)
        # These let the import go on, to find all such ops.
        return [
            self.g.input(spec)
            if (parts := parts_of(spec)) is None
            else packed([spec], map(self.g.input, parts))[0]
            for spec in op.results
        ]

    def _lowered(self, statement: Statement, op: Form, operands: list[Any]) -> Sequence[Operand]:
        """The results, or a `Refusal` if the op must pass through."""
        if op.attrs and _has_requests(op):
            raise Refusal
        if op.name in _CALLS:
            return self._called(statement, op, operands)
        if op.name in _CONTROL:
            return self._control(statement, op, operands)
        if op.name in _CONSTRAINTS:
            return [self._constrained(statement, *operands)]
        if op.name == "stablehlo.custom_call":
            return self._custom_call(statement, op, operands)
        if op.name == "stablehlo.optimization_barrier":
            return self._barrier(statement, operands)
        if self.source.has_one_device and (own := passing.among_one_device(self.g, op, operands)):
            return own
        if op.foreign:
            return on_parts(self.g, op, operands)
        if op.name not in LOWERINGS:
            raise Refusal
        return _listed(LOWERINGS[op.name](self.g, op, *operands))

    def _called(self, statement: Statement, op: Form, operands: list[Any]) -> Sequence[Operand]:
        if metadata := op.attrs.get(_METADATA):
            inner = (x.form for x in verbatim.reached(self.source, statement) if x is not statement)
            if set(metadata) - {key for form in inner for key in form.attrs.get(_METADATA, ())}:
                raise Refusal  # It is about the call as a whole, as a scheduling group is.
        # The decomposition of a ragged product has a dense one for each group.
        if op.attrs.get("name") != "chlo.ragged_dot" or self._dense:
            return self.call(op.attrs.get("callee") or op.attrs["decomposition"], *operands)
        ragged = op._replace(name="chlo.ragged_dot", attrs=op.attrs["composite_attributes"])
        return self._lowered(statement, ragged, operands)

    def _barrier(self, statement: Statement, operands: list[Any]) -> Sequence[Operand]:
        """The schedule places anew those of `jax.checkpoint`, unless they also say when an
        offloaded value comes back. The user's own stay.
        """
        _, primitive = self.source.locations.name_stack(statement.location)
        stays = primitive == BARRIER or self.source.offloads
        parts = [
            self.g.external(AnnotationOp, [x], what=BARRIER)[0]
            if stays and (primitive == BARRIER or not self.g.thin(x).static)
            else self.g.barrier(x)
            for x in nodes_of(operands)
        ]
        return packed(statement.form.results, parts)

    def _control(self, statement: Statement, op: Form, operands: list[Any]) -> Sequence[Operand]:
        if op.attrs.get(_METADATA):
            self._warn(statement, f"the XLA metadata of {op.name} is dropped; its ops keep theirs")
        has_effects = any(map(self._has_effects, statement.regions))
        if op.name != "stablehlo.while":
            lower: Callable[..., Any] = partial(LOWERINGS[op.name], self.g)
            return on_nodes(self.g, op, operands, lower, has_effects)
        if self._has_effects(statement.regions[0]):
            op, operands = with_carried_condition(op, operands)
        results = on_nodes(self.g, op, operands, self._while, has_effects)
        return results[: len(statement.results)]

    def _has_effects(self, region: Region) -> bool:
        if id(region) not in self._effects:
            inner = (x for own in region.statements for x in verbatim.reached(self.source, own))
            self._effects[id(region)] = any(self._keeps_effect(each.form) for each in inner)
        return self._effects[id(region)]

    def _while(self, op: Form, *operands: Node) -> Sequence[Node]:
        """A counted loop, or else its trips one by one, or else a loop that tests its condition."""
        g, mark = self.g, self.g.mark()
        if self._rolls:
            with suppress(NeedsUnrolling):
                if (results := rolled(g, op, operands)) is not None:
                    self.has_rolled = True
                    return results
            g.forget_since(mark)
        with g.new_scope():
            if (trips := unrolled(g, op, operands, only_light=self._rolls)) is not None:
                return trips
        if self._rolls and is_fixed_by_loops(g, *op.regions[0](*operands)):
            raise NeedsUnrolling
        g.forget_since(mark)
        self.has_rolled = True
        return open_loop(g, op, operands)

    def _constrained(self, statement: Statement, x: Operand) -> Operand:
        """With explicit mesh axes, JAX constrains each op. Only a split was a choice."""
        (layout,) = self.shardings.shardy(statement.form.attrs["sharding"], [x.spec])
        _, primitive = self.source.locations.name_stack(statement.location)
        is_inferred = primitive and primitive not in _CONSTRAINING_PRIMITIVES
        return x if is_inferred and layout and not layout.axes else self._pinned(x, layout)

    def _pinned(self, x: Operand, layout: Layout | None) -> Operand:
        if isinstance(x, Packed):
            return packed([x.spec], nodes_of(self._pinned(part, layout) for part in x.parts))[0]
        # Constants and scalars are made wherever they are needed.
        source = self.g.thin(x)
        if layout is None or x.spec.size < 2 or source.static:
            return x
        identity = signature_of(KINDS["nn.reshape"], (x.spec,), {"shape": x.shape})
        rule = identity.rule
        placement = rule.adopt(rule.replicated, 0, layout, self.shardings.devices or 1)
        is_pinned = x.kind == "pinned" and x.placement == placement
        return x if is_pinned else self.g.pinned(x, placement, identity)

    @staticmethod
    def _is_dropped(op: Form) -> bool:
        """The text of a callback lacks its Python function. Without results, it can go."""
        has_results = any(parts_of(spec) != () for spec in op.results)
        is_lost = passing.calls_python(op) and passing.target_of(op) != CALLBACK
        return not has_results and (is_lost or not passing.has_side_effect(op))

    def _keeps_effect(self, op: Form) -> bool:
        return passing.has_side_effect(op) and not self._is_dropped(op)

    def _custom_call(
        self, statement: Statement, op: Form, operands: list[Any]
    ) -> Sequence[Operand]:
        target = op.attrs["call_target_name"]
        config = op.attrs.get("mhlo.backend_config") or op.attrs.get("backend_config")
        config = config if isinstance(config, dict) else {}
        if self._is_dropped(op):
            self._warn(statement, f"the call of @{target} is dropped, as it has no results")
            return packed(op.results, ())
        if target == "Sharding":
            return [self._pinned(operands[0], self.shardings.of_port(op.attrs, op.spec))]
        if target == "xla.sdy.FuncResultSharding":
            return operands
        if target in passing.ANNOTATIONS:
            return [self._passing.annotated(statement, *operands)]
        if op.foreign:
            raise Refusal
        if target == "ApproxTopK":
            (name,) = op.attrs["called_computations"]
            comparator = partial(self._run, self.source.functions[name], {}, True)
            return approximate_top_k(self.g, op, config["reduction_dim"], comparator, operands)
        if target.startswith("mhlo."):
            # How a serialised module spells the `chlo` ops that backends keep whole.
            name = {"mhlo.topk": "chlo.top_k"}.get(target, target.replace("mhlo", "chlo"))
            chlo = op._replace(name=name, attrs=op.attrs["mhlo.attributes"])
            return self._lowered(statement, chlo, operands)
        if (kind := _registered(target)) is None:
            raise Refusal
        if not issubclass(kind, CustomOp):
            return [self.g.op(kind.name, *operands, **config)]
        if kind.decompose is None:
            if passing.has_side_effect(op):
                raise Refusal  # It must run once, so no rule can split it.
            # The call's own text holds the attributes that the op does not declare.
            config = {key: value for key, value in config.items() if key in declaration(kind).attrs}
            config["result_dtypes"] = " ".join(spec.dtype for spec in op.results)
            if kind.kernel is None:
                specs = [x.spec for x in operands]
                config["custom_call"] = self._passing.code(statement, statement.operands, specs)
        return self.g.external(kind, operands, **config)


def _registered(target: str) -> Any:
    return KINDS.get(target) or KINDS.get(f"nn.{target}")


def _listed(lowered: Node | Sequence[Node]) -> Sequence[Node]:
    return [lowered] if isinstance(lowered, Node) else lowered
