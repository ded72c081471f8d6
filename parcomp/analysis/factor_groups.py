"""Which factors of different ops are the same index, and where reshapes and slices cut them.

Rules join dims and factors into classes. A class that some op sees as several parts, as a
reshape sees `[heads * width]`, is cut there in all ops. The shards are *atoms*: splitting one
atom everywhere needs no communication but for reductions.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from parcomp.analysis.graph import Graph
from parcomp.sharding.rule import RESULT
from parcomp.sharding.spec import Dims


class Atom(NamedTuple):
    """The digits of a factor between two products of its leading digits."""

    start: int
    end: int
    kind: str
    """`batch`; `weight` if only weights bring it in; otherwise `other`, such as a sequence."""
    reach: int
    """How many factors share it. This tells apart indices of one size, alike in every layer."""


FactorAtoms = tuple[tuple[Atom, ...], ...]


class _Sets(dict):
    """Union-find."""

    def root(self, item: Hashable) -> Hashable:
        while (parent := self.get(item, item)) != item:
            self[item] = self.get(parent, parent)
            item = self[item]
        return item

    def join(self, a: Hashable, b: Hashable) -> None:
        a, b = self.root(a), self.root(b)
        if a != b:
            self[a] = b


class _Classes:
    """Classes of factors, and for each dim of several parts, which class lies where in it."""

    def __init__(self, graph: Graph) -> None:
        self.parents: list[int] = []
        self.sizes: list[int] = []
        self.first: list[int] = []
        parts: set[tuple[int, int, int]] = set()
        dims: list[list[int]] = []
        for node, signature in enumerate(graph.signatures):
            rule, base = signature.rule, len(self.parents)
            self.first.append(base)
            self.sizes += [factor.size for factor in rule.factors]
            self.parents += range(base, len(self.sizes))
            for slot, operand in enumerate(graph.operands[node]):
                if not graph.is_source(operand):
                    for dim, given in zip(rule.slots[slot], dims[operand]):
                        self._relate(given, dim, base, parts)
            dims.append([])
            for dim, size in zip(rule.slots[RESULT], signature.spec.shape):
                if len(dim) == 1 and dim[0][1] >= 0:
                    dims[-1].append(base + dim[0][1])
                else:
                    dims[-1].append(len(self.parents))
                    self.parents.append(len(self.parents))
                    self.sizes.append(size)
                    self._relate(dims[-1][-1], dim, base, parts)
        self.roots = [self._root(item) for item in range(len(self.parents))]
        self.parts = sorted({(self.roots[a], at, self.roots[b]) for a, at, b in parts})

    def _root(self, item: int) -> int:
        parents = self.parents
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    def _relate(self, whole: int, dim: tuple, base: int, parts: set[tuple[int, int, int]]) -> None:
        at = 1
        for size, factor in dim:
            if factor >= 0 and len(dim) == 1 and size == self.sizes[base + factor]:
                self.parents[self._root(base + factor)] = self._root(whole)
            elif factor >= 0:
                # A window's two sides differ in size, and are still the same index.
                parts.add((whole, at if len(dim) > 1 else 0, base + factor))
            at *= size

    def cuts(self) -> dict[int, list[int]]:
        """For each class, the leading products at which it is cut. Cuts that clash are dropped."""
        cuts: dict[int, set[int]] = defaultdict(set)

        def add(item: int, cut: int) -> bool:
            fresh = cut not in cuts[item] and 1 < cut < self.sizes[item]
            if fresh and all(
                max(cut, c) % min(cut, c) == 0 for c in (*cuts[item], self.sizes[item])
            ):
                cuts[item].add(cut)
                return True
            return False

        changed = True
        while changed:
            changed = False
            for whole, at, part in self.parts:
                if at:
                    for cut in (1, self.sizes[part], *sorted(cuts[part])):
                        changed |= add(whole, at * cut)
                    for cut in sorted(cuts[whole]):
                        changed |= cut % at == 0 and add(part, cut // at)
        return {item: sorted(found) for item, found in cuts.items()}


class Atoms:
    """`of[node]` gives the atoms of each factor. `data` lists the arguments that hold the batch."""

    def __init__(self, graph: Graph) -> None:
        self._classes = classes = _Classes(graph)
        self._cuts, self._same = classes.cuts(), _Sets()
        for whole, at, part in classes.parts:
            for start, _ in self._spans(part) if at else [(1, 1)]:
                self._same.join((part, start), (whole, max(at, 1) * start))
        factors = [
            tuple(classes.roots[first : first + len(signature.rule.factors)])
            for first, signature in zip(classes.first, graph.signatures)
        ]
        members = {own: set(self._ids(own)) for own in set(factors)}
        batch = self._batch(graph, factors, members)
        self.data = [n for n in range(graph.first_op) if batch in members[factors[n]]]
        weights = set().union(*(members[own] for own in factors[: graph.first_op]))
        weights -= set().union(*(members[factors[n]] for n in self.data))
        reach: Counter[Hashable] = Counter()
        for own, times in Counter(factors).items():
            reach.update(dict.fromkeys(members[own], times))

        def atoms(item: int) -> Iterator[Atom]:
            for start, end in self._spans(item):
                key = self._same.root((item, start))
                kind = "batch" if key == batch else "weight" if key in weights else "other"
                yield Atom(start, end, kind, reach[key])

        shared = {own: tuple(tuple(atoms(item)) for item in own) for own in members}
        self.of: list[FactorAtoms] = [shared[own] for own in factors]

    def _spans(self, item: int) -> Iterator[tuple[int, int]]:
        size = self._classes.sizes[item]
        return itertools.pairwise((1, *self._cuts.get(item, ()), size) if size > 1 else ())

    def _ids(self, items: Dims) -> Iterator[Hashable]:
        return (self._same.root((item, start)) for item in items for start, _ in self._spans(item))

    def _batch(self, graph: Graph, factors: list[Dims], members: dict[Dims, set]) -> Hashable:
        """Among the leading dims of the data, the one that runs through the most work."""
        work: Counter[Hashable] = Counter()
        for (own, signature), times in Counter(zip(factors, graph.signatures)).items():
            work.update(dict.fromkeys(members[own], times * (signature.rule.flops or 1)))
        leading = [
            (argument.role == "batch", work[key], node, key)
            for node, argument in enumerate(graph.arguments)
            if argument.role in ("data", "batch")
            for key in itertools.islice(self._ids(factors[node][:1]), 1)
        ]
        return max(leading, key=lambda entry: entry[:3])[3] if leading else None
