"""The array forms of a graph, against loops over its nodes."""

import numpy as np
import pytest

from parcomp.analysis.edges import Edges, by_node


def closure(roots, pairs):
    reached = set(roots)
    while more := {target for source, target in pairs if source in reached} - reached:
        reached |= more
    return reached


@pytest.mark.parametrize("seed", range(30))
def test_edges_reach_what_a_plain_search_does(seed):
    random = np.random.default_rng(seed)
    count = seed
    operands = [tuple(random.integers(count, size=random.integers(4))) for _ in range(count)]
    edges = Edges.of(operands)
    triples = [(x, user, slot) for user, own in enumerate(operands) for slot, x in enumerate(own)]
    assert list(zip(*edges)) == triples
    assert by_node(edges.values.tolist(), edges.users, count) == operands

    kept, roots = random.random(len(triples)) < 0.7, random.random(count) < 0.15
    pairs = [(value, user) for (value, user, _), is_kept in zip(triples, kept) if is_kept]
    starts, backwards = set(roots.nonzero()[0]), [pair[::-1] for pair in pairs]
    assert set(edges.where(kept).descendants(roots).nonzero()[0]) == closure(starts, pairs)
    assert set(edges.where(kept).ancestors(roots).nonzero()[0]) == closure(starts, backwards)
    assert set(roots.nonzero()[0]) == starts
