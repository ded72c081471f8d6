"""Proves that the products at the end of a region are attention and its gradients."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from parcomp.dialects.nn.attention.form import Band
from parcomp.dialects.nn.views import Reshaping, TransposeOp
from parcomp.dialects.xla import precision_word
from parcomp.ir.attributes import Value, spec_of
from parcomp.ir.op import Op
from parcomp.passes.raising.formulas import Formulas
from parcomp.passes.raising.indices import (
    Index,
    Mismatch,
    View,
    by_dim,
    features,
    joined,
    overlap,
    product_indices,
    refined,
    size_of,
    whole,
    without,
)
from parcomp.passes.raising.logits import HIDING, Logits, read_logits
from parcomp.passes.raising.masks import MaskReader
from parcomp.passes.raising.polynomials import (
    INFINITY,
    ONE,
    ZERO,
    Atom,
    Polynomial,
    assignments,
    choice,
    number,
    power_of,
    support,
)
from parcomp.passes.raising.regions import PRODUCTS, Exit, Region, summed_further
from parcomp.passes.raising.values import Values, is_float_cast
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import ITEMSIZE, DType

_NO_GRADIENT = "its probabilities are also read by something other than attention or its gradient"


class Output(NamedTuple):
    """A tensor that equals a result of an attention op times `factor`, summed over spare digits."""

    role: str | int
    """`result`, or for a gradient `query`, `key`, `value`, `scale` or the number of a bias."""
    view: View
    factor: Polynomial
    maker: Op
    """The op of the region that it comes from."""


@dataclass
class Match:
    lead: list[Index]
    queries: Index
    keys: Index
    q: View
    k: View
    v: View
    logits: Logits
    dtype: DType
    outputs: list[Output] = field(default_factory=list)
    g: View | None = None
    """The gradient of the result, if the backward pass is in the region."""
    dropout: Any = None
    sink: View | None = None
    """A further logit for each query, which takes weight and has no value."""
    precision: str = ""
    """The attribute `matmul_precision`."""


def _widest(*dtypes: DType) -> DType:
    widest = max(dtypes, key=ITEMSIZE.__getitem__)
    return "f32" if {"f16", "bf16"} == set(dtypes) else widest


def _dtype_of_use(value: Value) -> DType:
    """The dtype to which the value is cast at once, or else its own."""
    dtype = spec_of(value).dtype
    while value.has_one_use():
        op: Any = value.get_user_of_unique_use()
        if is_float_cast(op):
            return op.signature.spec.dtype
        if not isinstance(op, Reshaping | TransposeOp):
            break
        value = op.result
    return dtype


def _operands_by_keys(product: Op, index: Index, keys: Index) -> tuple[View, View]:
    """Of a product that is as large as the scores: the operand without the keys, and the other."""
    left, right = map(View, product.inputs, product_indices(product, RESULT, index))
    rows, columns = (right, left) if overlap(left.order, keys) else (left, right)
    if overlap(rows.order, keys):
        raise Mismatch("its softmax is not over the keys alone")
    return rows, columns


class _Matcher:
    def __init__(self, values: Values, region: Region) -> None:
        self.values, self.region, self.keys = values, region, region.keys
        self.formulas = Formulas(values, region.keys, region.values)
        self.scores = self.formulas.tensor(region.scores)
        self.q, self.k = _operands_by_keys(region.product, region.scores.order, self.keys)
        self.weights = [self.formulas.of(exit.weights) for exit in region.exits]
        atoms = sorted({a for x in self.weights for a in x.atoms}, key=lambda atom: atom.number)
        exponentials = [atom for atom in atoms if atom.kind == "exp" and atom.has_keys]
        if len(exponentials) != 1:
            raise Mismatch("it has no single softmax")
        self.exp, self.logits = power_of(exponentials[0]), exponentials[0].of
        self.others = [a for a in atoms if a.kind == "tensor" and a.has_keys]
        self.dropouts = [atom for atom in atoms if atom.kind == "dropout"]
        self.sinks = [atom for atom in atoms if atom.kind == "sink"]
        self.operands: dict[str, View] = {"query": self.q, "key": self.k}
        self.with_values: list[Op] = []

    def _require_same(self, role: str, view: View) -> None:
        """All products that read one of attention's operands must read the same."""
        if not self.values.same(self.operands.setdefault(role, view), view):
            raise Mismatch(_NO_GRADIENT)

    def _softmax(self) -> tuple[Polynomial, Polynomial, Polynomial]:
        """Where the weights are not set to zero, the weights, and the terms of their divisor."""
        forward = next((x for x in self.weights if not {*x.atoms} & {*self.others}), self.exp)
        gate = support(forward)
        kept = math.prod(map(power_of, self.dropouts[:1] + self.sinks[:1]), start=ONE)
        for summed in (self.exp, gate * self.exp):
            divisor = self.formulas.inverse(self.formulas.total(summed))
            weights = gate * self.exp * divisor * kept
            if forward is self.exp or forward.ratio_to(weights):
                return gate, weights, summed * divisor
        raise Mismatch("its weights are not the softmax of its scores")

    def _weight_gradient(self) -> Polynomial | None:
        """The product of the result's gradient and the values."""
        found = [atom for atom in self.others if atom not in (self.scores, *self.logits.atoms)]
        if not found:
            return None
        view = self.values.source(found[0].of, rounded=True)
        product = self.values.maker(view.value)
        is_whole = size_of(view.order) == size_of(self.region.scores.order)
        if not isinstance(product, PRODUCTS) or not is_whole or self.dropouts or self.sinks:
            raise Mismatch(_NO_GRADIENT)
        g, v = _operands_by_keys(product, view.order, self.keys)
        self.operands |= {"result": g, "value": v}
        self.with_values.append(product)
        return power_of(found[0])

    def _queries(self) -> Index:
        """Of the dims that only the query has, the one that the masks use, or else the longest."""
        dims = by_dim(self.region.scores.order, spec_of(self.region.scores.value).shape)
        views = [a.of[0] if a.kind == "flag" else a.of for a in self.logits.atoms]
        used = [v.order for v in views if isinstance(v, View) and overlap(v.order, self.keys)]
        others = self.k.order + self.values.source(self.operands["value"]).order
        digits = refined(self.region.scores.order, *dims, *used, self.values.source(self.q).order)
        best = max(
            without(digits, others),
            key=lambda d: (sum(overlap((d,), order) for order in used), d.size, -d.stride),
            default=None,
        )
        return (best,) if best else ()

    def _output(
        self, exit: Exit, other: View, x: Polynomial, weights: Polynomial, d_products: Polynomial
    ) -> Output:
        over_keys = not overlap(exit.result.order, self.keys)
        if factor := x.ratio_to(weights):
            role, read = ("result", "value") if over_keys else ("value", "result")
        elif factor := x.ratio_to(d_products):
            role, read = ("query", "key") if over_keys else ("key", "query")
        else:
            raise Mismatch(_NO_GRADIENT)
        if over_keys:
            view = exit.result
        elif without(self.keys, exit.result.order) or overlap(other.order, self.keys):
            raise Mismatch(_NO_GRADIENT)
        else:
            view = summed_further(self.values, exit.result, self.keys + features(exit.result.order))
        self._require_same(read, other)
        return Output(role, view, number(factor), exit.op)

    def _summed_output(
        self, exit: Exit, x: Polynomial, d_logits: Polynomial, logits: Logits
    ) -> Output:
        for position, bias in enumerate(logits.biases):
            atom = bias.atoms[0]
            scale = bias.ratio_to(power_of(atom)) if atom.kind == "tensor" else None
            if scale and (factor := x.ratio_to(self.logits.derivative(atom) * d_logits)):
                view = summed_further(self.values, exit.result, atom.of.order)
                return Output(position, view, number(factor * scale), exit.op)
        d_scale = self.logits.derivative(self.scores) * d_logits * power_of(self.scores)
        if not overlap(exit.result.order, self.keys) and (row_factor := x.quotient(d_scale)):
            return Output("scale", exit.result, row_factor, exit.op)
        raise Mismatch(_NO_GRADIENT)

    def _read_logits(self, gate: Polynomial, is_in_divisor: bool, queries: Index) -> Logits:
        reader = MaskReader(self.values, queries, self.keys, Band())
        gives_zeros = gate != ONE or self.formulas.has_safe_softmax
        logits = self.logits
        if gate != ONE:
            if not is_in_divisor:
                _check_only_hidden_are_gated(logits, gate)
            logits = choice(gate, logits, number(-INFINITY))
        found = read_logits(
            logits, self.scores, reader, "zero" if gives_zeros else "nan", bool(self.sinks)
        )
        if self.formulas.guards_divisor and found.blind != "zero":
            raise Mismatch(
                "its softmax tests whether its sum is zero; set the hidden weights to zero instead"
            )
        return found

    def _dtype(self, outputs: list[Output]) -> DType:
        """The operands' own, unless the result is wanted in more bits."""
        dtypes = {
            role: spec_of(self.values.source(x).value).dtype for role, x in self.operands.items()
        }
        for output in outputs:
            if output.role == "result":
                own = output.maker.signature.operands[0].dtype, _dtype_of_use(output.view.value)
                dtypes["result"] = min(own, key=ITEMSIZE.__getitem__)
        return _widest(*dtypes.values())

    def _precision(self, outputs: list[Output]) -> str:
        with_keys = [self.region.product, *(x.maker for x in outputs if x.role in ("query", "key"))]
        with_values = self.with_values + [x.maker for x in outputs if x.role in ("result", "value")]
        words = precision_word(with_keys), precision_word(with_values)
        if None in words:
            raise Mismatch("its products have a precision for each side, or others in the gradient")
        return " ".join(word or "default" for word in words) if any(words) else ""

    def match(self) -> Match:
        gate, weights, shares = self._softmax()
        d_logits = ZERO
        if (pulled := self._weight_gradient()) is not None:
            d_logits = weights * pulled - shares * self.formulas.total(weights * pulled)
        d_products = self.logits.derivative(self.scores) * d_logits
        exits = list(zip(self.region.exits, self.weights))
        outputs = [self._output(e, e.other, x, weights, d_products) for e, x in exits if e.other]
        is_circular = any(x.value in self.region.values for x in self.operands.values())
        if "value" not in self.operands or is_circular:
            raise Mismatch("it has no product with values")
        queries = self._queries()
        if any(x.role in ("key", "value") and overlap(x.view.order, queries) for x in outputs):
            raise Mismatch(_NO_GRADIENT)
        logits = self._read_logits(gate, gate * shares == shares, queries)
        dtype = self._dtype(outputs)
        outputs += [self._summed_output(e, x, d_logits, logits) for e, x in exits if not e.other]
        outputs.sort(key=lambda output: self.values.position[output.maker])
        sources = {role: self.values.source(view) for role, view in self.operands.items()}
        q, k, v, g = sources["query"], sources["key"], sources["value"], sources.get("result")
        if g and size_of(features(g.order)) != size_of(features(v.order)):
            raise Mismatch(_NO_GRADIENT)
        scores = self.region.scores
        cuts = *by_dim(scores.order, spec_of(scores.value).shape), q.order
        digits = without(refined(scores.order, *cuts), queries + self.keys)
        lead: list[Index] = [(digit,) for digit in digits]
        match = Match(lead, queries, self.keys, q, k, v, logits, dtype, outputs, g)
        match.precision = self._precision(outputs)
        if self.sinks:
            if g is not None:
                raise Mismatch(_NO_GRADIENT)
            match.sink = self.sinks[0].of
        return _with_dropout(match, self.dropouts[0].of) if self.dropouts else match


def _with_dropout(match: Match, dropped: View) -> Match:
    """The attention ops draw the same mask as dropout if their scores have its shape."""
    dims = [joined([dim]) for dim in by_dim(dropped.order, spec_of(dropped.value).shape)]
    is_plain = match.g is None and match.logits.blind in ("zero", "nan")
    if not is_plain or dims[-2:] != [match.queries, match.keys]:
        raise Mismatch("it has a form of dropout that the attention ops lack")
    return replace(match, lead=dims[:-2], dropout=dropped.value.owner)


def _check_only_hidden_are_gated(logits: Polynomial, gate: Polynomial) -> None:
    """Weights that are set to zero after the softmax must have been zero, but in blind rows."""
    flags: list[Atom] = list(dict.fromkeys([*logits.flags, *gate.flags]))
    for case in assignments(flags):
        if (gate.given(case) == ZERO) != (logits.given(case).offset <= HIDING):
            raise Mismatch("its probabilities are masked after the softmax")


def match_region(values: Values, region: Region) -> Match:
    return _Matcher(values, region).match()


def match_op(values: Values, op: Op) -> Match:
    """An `nn.attention` with at most biases and `causal`, as if it were written out."""
    q, k, v, *biases = op.inputs
    shape = (*spec_of(q).shape[:-1], spec_of(k).shape[-2])
    *lead, queries, keys = by_dim(whole(math.prod(shape)), shape)

    def view(x: Value, rows: Index) -> View:
        sizes = spec_of(x).shape
        held = [by_dim(dim, (n, size_of(dim) // n))[0] for dim, n in zip(lead, sizes)]
        return View(x, joined([*held, rows, whole(sizes[-1], is_feature=True)]))

    formulas = Formulas(values, keys, ())
    scores = formulas.atom("scores", None, View(q, ()), has_keys=True, from_scores=True)
    formula = power_of(scores) * number(op.signature.attrs["scale"])
    for bias in biases:
        dims = zip([*lead, queries, keys], spec_of(bias).shape)
        formula += formulas.of(View(bias, joined(dim for dim, size in dims if size > 1)))
    band = Band(last=0) if op.signature.attrs["causal"] else Band()
    logits = read_logits(formula, scores, MaskReader(values, queries, keys, band), "zero")
    output = Output("result", view(op.result, queries), ONE, op)
    operands = view(q, queries), values.source(view(k, keys)), values.source(view(v, keys))
    return Match(lead, queries, keys, *operands, logits, spec_of(q).dtype, [output])
