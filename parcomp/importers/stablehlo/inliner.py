"""Runs a module on graph nodes, which inlines its calls and rolls or unrolls its loops."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import partial

from parcomp.errors import ParcompError, ParcompWarning, suggest
from parcomp.importers.stablehlo.algebra import Algebra
from parcomp.importers.stablehlo.forms import Form
from parcomp.importers.stablehlo.graph import Node
from parcomp.importers.stablehlo.lowering import ELEMENTWISE, LOWERINGS, Refusal
from parcomp.importers.stablehlo.lowering.sorting import approximate_top_k
from parcomp.importers.stablehlo.places import Place, show_place
from parcomp.importers.stablehlo.rolling import rolled
from parcomp.importers.stablehlo.shardings import Shardings
from parcomp.importers.stablehlo.syntax import MALFORMED, Region, Source, Statement
from parcomp.importers.unsupported import Unsupported
from parcomp.ir.attributes import MAX_NESTING
from parcomp.ir.builder import KINDS
from parcomp.ir.op import require, signature_of
from parcomp.sharding.layout import Layout

MOST_STATEMENTS = 3_000_000

_CONTROL = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_ON_SCALARS = ("stablehlo.broadcast_in_dim", "stablehlo.reshape")
_ANNOTATIONS = ("LayoutConstraint", "annotate_device_placement", "xla.sdy.FuncResultSharding")


def _handed_on(region: Region) -> frozenset[int]:
    pairs = enumerate(zip(region.names, region.returned or ()))
    return frozenset(k for k, (taken, returned) in pairs if taken == returned)


class Inliner:
    def __init__(self, source: Source, rolls: bool, dense: bool) -> None:
        self.source, self._rolls, self._dense = source, rolls, dense
        self.has_rolled = False
        self.g = Algebra()
        self.shardings = Shardings(source.meshes, source.partitioned)
        self.unsupported = Unsupported()
        self._reported: set[int] = set()
        self._sizes: dict[int, int] = {}
        self._steps = self._depth = 0
        self._caller: Place | None = None
        self._mapped = False
        """Whether a region that is written for scalars is running on whole tensors."""
        self._own: dict[str, Callable[..., Sequence[Node]]] = {
            "func.call": lambda op, *xs: self.call(op.attrs["callee"], *xs),
            "stablehlo.composite": self._composite,
            "stablehlo.custom_call": self._custom_call,
            "sdy.sharding_constraint": self._constraint,
            "sdy.reshard": self._constraint,
        }

    def call(self, name: str, *operands: Node) -> list[Node]:
        known = self.source.functions
        if name not in known:
            raise ParcompError(f"there is no function @{name}; {suggest(name, known)}")
        if not self._mapped and [x.spec for x in operands] != [
            port.spec for port in known[name].arguments
        ]:
            raise ParcompError(f"the operands differ from the arguments of @{name}; fix one")
        return self._run(known[name], {}, self._mapped, *operands)

    def _run(
        self, region: Region, values: dict[str, Node], mapped: bool, *operands: Node
    ) -> list[Node]:
        if self._steps + self._size(region) > MOST_STATEMENTS:
            message = f"inlined and unrolled, there are over {MOST_STATEMENTS:,} ops; use fewer"
            raise ParcompError(message)
        self._steps += len(region.statements) + 1
        require(self._depth < MAX_NESTING, "calls nest too deep; remove the recursion")
        require(len(operands) == len(region.names), "a region has the wrong number of arguments")
        values.update(zip(region.names, operands))
        outer = self.g.place, self._caller, self._mapped, self._depth
        self._mapped, self._depth = mapped, self._depth + 1
        try:
            for statement in region.statements:
                place = statement.location and self.source.locations.place(statement.location)
                self._caller = place or outer[1]
                self.g.place = self._caller or (self.source.name, statement.line, 1)
                values.update(zip(statement.results, self._statement(statement, values)))
        finally:
            self.g.place, self._caller, self._mapped, self._depth = outer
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

    def _looked_up(self, names: list[str], values: dict[str, Node], line: int) -> list[Node]:
        try:
            return [values[name] for name in names]
        except KeyError as error:
            message = f"{error.args[0]} is not defined above its use; define it"
            raise ParcompError(message, self._place(line)) from None

    def _statement(self, statement: Statement, values: dict[str, Node]) -> Sequence[Node]:
        op = statement.form
        operands = self._looked_up(statement.operands, values, statement.line)
        if statement.regions:
            mapped = op.name not in _CONTROL
            regions = (partial(self._run, region, values, mapped) for region in statement.regions)
            op = op._replace(regions=tuple(regions), unchanged=_handed_on(statement.regions[-1]))
        try:
            return self._lowered(op, operands)
        except Refusal as refusal:
            if self.g.depth:
                raise  # It may pass once the loops around it are unrolled.
            if id(statement) not in self._reported:
                self._reported.add(id(statement))
                target = op.attrs.get("call_target_name")
                name = f"{op.name} @{target}" if target else op.name
                self.unsupported.add(name, show_place(self.g.place), refusal.reason)
            return [self.g.input(spec) for spec in op.results]
        except ParcompError as error:
            if error.place:
                raise
            raise ParcompError(f"{op.name}: {error.message}", self._place(statement.line)) from None
        except MALFORMED as error:
            message = f"{op.name}: its operands or attributes are not valid ({error}); fix them"
            raise ParcompError(message, self._place(statement.line)) from error

    def _lowered(self, op: Form, operands: list[Node]) -> Sequence[Node]:
        lowering = LOWERINGS.get(op.name)
        if lowering is None and op.name not in self._own:
            raise Refusal
        if op.foreign and lowering and op.name not in _CONTROL:
            raise Refusal(f"on {op.foreign}")
        if self._mapped:
            if op.name in _ON_SCALARS and not op.spec.shape:
                return operands
            if lowering and (op.name not in ELEMENTWISE or op.spec.shape):
                raise Refusal("inside a reducer or a comparator")
        elif op.operands is not None and op.operands != tuple([x.spec for x in operands]):
            listed = ", ".join(str(x.spec) for x in operands)
            raise ParcompError(f"its operands are ({listed}); fix its type")
        lowered: Node | Sequence[Node] | None = None
        if op.name == "stablehlo.while" and self._rolls and not (op.foreign or self._mapped):
            lowered = self._rolled(op, operands)
        if lowered is None:
            lower = partial(lowering, self.g) if lowering else self._own[op.name]
            lowered = lower(op, *operands)
        results = [lowered] if isinstance(lowered, Node) else lowered
        if self._mapped:
            return results
        if op.results != tuple([x.spec for x in results]):
            listed = ", ".join(str(x.spec) for x in results)
            raise ParcompError(f"it gives ({listed}); fix its type")
        if "sdy.sharding" in op.attrs and results:
            layouts = self.shardings.shardy(op.attrs["sdy.sharding"], list(op.results))
            return list(map(self._pinned, results, layouts))
        return results

    def _rolled(self, op: Form, operands: list[Node]) -> list[Node] | None:
        mark = self.g.mark()
        try:
            results = rolled(self.g, op, operands)
        except Refusal:
            results = None
        if results is None:
            self.g.forget_since(mark)
        else:
            self.has_rolled = True
        return results

    def _composite(self, op: Form, *operands: Node) -> Sequence[Node]:
        """The decomposition of a ragged product has a dense one for each group."""
        if op.attrs.get("name") != "chlo.ragged_dot" or self._dense:
            return self.call(op.attrs["decomposition"], *operands)
        attrs = op.attrs["composite_attributes"]
        return self._lowered(op._replace(name="chlo.ragged_dot", attrs=attrs), [*operands])

    def _constraint(self, op: Form, x: Node) -> list[Node]:
        return [self._pinned(x, *self.shardings.shardy(op.attrs["sharding"], [x.spec]))]

    def _pinned(self, x: Node, layout: Layout | None) -> Node:
        # Constants and scalars are made wherever they are needed.
        source = self.g.thin(x)
        if layout is None or x.spec.size < 2 or source.static:
            return x
        identity = signature_of(KINDS["nn.reshape"], (x.spec,), {"shape": x.shape})
        rule = identity.rule
        placement = rule.adopt(rule.replicated, 0, layout, self.shardings.devices or 1)
        return x if x.placement == placement else self.g.pinned(x, placement, identity)

    def _custom_call(self, op: Form, *operands: Node) -> Sequence[Node]:
        target = op.attrs["call_target_name"]
        config = op.attrs.get("mhlo.backend_config") or op.attrs.get("backend_config")
        config = config if isinstance(config, dict) else {}
        if not op.results:
            message = f"the call of @{target} is dropped, as it has no results"
            warnings.warn(f"{show_place(self.g.place)}: {message}", ParcompWarning, stacklevel=1)
            return ()
        if op.foreign:
            raise Refusal
        if target == "Sharding":
            return [self._pinned(operands[0], self.shardings.of_port(op.attrs, op.spec))]
        if target in _ANNOTATIONS:
            return operands
        if target == "ApproxTopK":
            (name,) = op.attrs["called_computations"]
            comparator = partial(self._run, self.source.functions[name], {}, True)
            return approximate_top_k(self.g, op, config["reduction_dim"], comparator, operands)
        if target.startswith("mhlo."):
            # How a serialised module spells the `chlo` ops that backends keep whole.
            name = {"mhlo.topk": "chlo.top_k"}.get(target, target.replace("mhlo", "chlo"))
            return self._lowered(
                op._replace(name=name, attrs=op.attrs["mhlo.attributes"]), [*operands]
            )
        if kind := KINDS.get(target) or KINDS.get(f"nn.{target}"):
            return [self.g.op(kind.name, *operands, **config)]
        raise Refusal
