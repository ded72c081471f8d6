"""All plans of a tiny step, listed without any of the search's code and priced as users would."""

import itertools
from typing import NamedTuple

import parcomp


class Step(NamedTuple):
    """Matrices only. An op is a name, a kind with any attributes, operands and a shape."""

    arguments: dict[str, tuple[int, int]]
    ops: list[tuple[str, str, tuple[str, ...], tuple[int, int]]]
    updates: dict[str, str]
    """The ops that are results, each with the argument whose next value it is."""


def splits(count, digits):
    """Every way to deal the digits of a rank to `count` dims, in any order, or to none."""
    for targets in itertools.product(range(count + 1), repeat=len(digits)):
        shares = [[d for d, t in zip(digits, targets) if t == dim] for dim in range(count)]
        yield from itertools.product(*map(itertools.permutations, shares))


def _listed(shares):
    return "[" + ", ".join(f"[{', '.join(share)}]" for share in shares) + "]"


def _placements(kind, digits):
    if kind.startswith("matmul"):
        return [f"placement {_listed(shares)}" for shares in splits(3, digits)]
    if kind not in ("add", "sub"):
        return [f"placement {_listed(shares)}" for shares in splits(2, digits)]
    return [
        f"placement {_listed(shares)}" + (f" pending [{', '.join(pending)}]" if pending else "")
        for *shares, pending in splits(3, digits)
    ]


def text(step, pins=None):
    pins, shapes = pins or {}, step.arguments | {name: shape for name, *_, shape in step.ops}
    types = {name: f"tensor<{rows}x{columns}xf32>" for name, (rows, columns) in shapes.items()}
    arguments = []
    for name in step.arguments:
        keys = ['nn.role = "parameter"'] * (name in step.updates.values())
        keys += [f"dist.pin = #dist.layout<{pins[name]}>"] if name in pins else []
        arguments.append(f"%{name}: {types[name]} {{{', '.join(keys)}}}")
    names = list(step.arguments)
    results = [f"{types[op]} {{nn.updates = {names.index(x)}}}" for op, x in step.updates.items()]
    lines = [f"func.func @main({', '.join(arguments)}) -> ({', '.join(results)}) {{"]
    for name, kind, operands, _ in step.ops:
        op, _, attributes = kind.partition(" ")
        lines.append(
            f"%{name} = nn.{op} {', '.join(f'%{x}' for x in operands)} {attributes} "
            f"{pins.get(name, '')} : ({', '.join(types[x] for x in operands)}) -> {types[name]}"
        )
    returned = ", ".join(f"%{op}" for op in step.updates)
    lines.append(f"func.return {returned} : {', '.join(types[op] for op in step.updates)}")
    return "\n".join([*lines, "}"])


def every_plan(step, cluster, digits):
    """`digits` are those of a rank, such as `2:1`."""
    choices = {name: list(map(_listed, splits(2, digits))) for name in step.arguments}
    choices |= {name: _placements(kind, digits) for name, kind, *_ in step.ops}
    for picks in itertools.product(*choices.values()):
        module = parcomp.parse(text(step, dict(zip(choices, picks))))
        yield parcomp.parallelize(module, cluster=cluster, mode="semi-auto").plan
