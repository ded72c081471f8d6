"""The classic cost model and the fusion algorithms by brute force, sharing no code with parcomp.

A network is a reference case whose ops also give `factors`: the sizes, then for each operand and
the result the factor of each dim, or None. A layout is a (count, stride) for each dim.
"""

import itertools
import math

WHOLE = 1, 0
WIDTH = {"float16": 2, "float32": 4, "int32": 4}
UNARY = "relu", "exp", "log", "cast"


def refine(size):
    return 0 if not size else 3072 if size <= 2048 else size + 1024


def inside(fine, coarse):
    pairs = zip(fine, coarse)
    return all(y == WHOLE or (x[0] % y[0] == 0 and x[0] * x[1] == y[0] * y[1]) for x, y in pairs)


def layouts_of(op, counts):
    def axis(f):
        return WHOLE if f is None or counts[f] == 1 else (counts[f], math.prod(counts[f + 1 :]))

    return [tuple(map(axis, dims)) for dims in op["factors"][1:]]


def strategy_of(op, counts):
    *needed, result = layouts_of(op, counts)
    shown = [result, (), ()] if op["kind"] == "one_hot" else needed
    return [[count for count, _ in layout] for layout in shown]


def elements(tensor, layout):
    return math.prod(tensor["shape"]) // math.prod(count for count, _ in layout)


def piece(tensor, layout):
    return elements(tensor, layout) * WIDTH[tensor["dtype"]]


class Model:
    def __init__(self, case):
        self.case, self.devices, self.options = case, case["devices"], case["options"]
        self.tensors = {entry["name"]: entry for entry in case["inputs"] + case["ops"]}

    def candidates(self, op):
        n, sizes = self.devices, op["factors"][0]
        batch = (n, *[1] * len(sizes))[: len(sizes)]
        if "counts" in op and self.case["mode"] != "data_parallel":
            return [op["counts"]]
        if self.case["mode"] != "auto":
            return [batch if sizes and sizes[0] % n == 0 else (1,) * len(sizes)]
        divisors = [[c for c in range(1, n + 1) if size % c == 0] for size in sizes]
        every = [c for c in itertools.product(*divisors) if n % math.prod(c) == 0]
        every.sort(key=lambda counts: counts != batch)
        passing = every
        if self.options["fully_use_devices"]:
            allowed = (n,) if op["kind"] in ("matmul", "conv2d") else (n, 1)
            passing = [counts for counts in passing if math.prod(counts) in allowed]
        if self.options["tensor_slice_align"] and op["kind"] == "matmul":
            align = self.options["tensor_slice_align_size"]
            passing = [c for c in passing if all(a // b % align == 0 for a, b in zip(sizes, c))]
        return passing or every

    def group(self, digits):
        def others(device):
            return device - sum(device // stride % count * stride for count, stride in digits)

        return [d for d in range(self.devices) if others(d) == others(self.case["rank"])]

    def has_copies(self, layout):
        return math.prod(count for count, _ in layout) < self.devices

    def price(self, work, traffic):
        return round(1000 * (work + self.options["beta"] * traffic))

    def edge(self, tensor, have, want):
        a, b = piece(tensor, have), piece(tensor, want)
        if inside(want, have):
            return self.price(a * (have != want), 0), None
        if not inside(have, want):
            return self.price(a, 2 * refine(2 * max(a, b))), {"kind": "all_to_all"}
        digits = [(x[0] // y[0], x[1]) for x, y in zip(have, want) if x != y]
        cost = self.price(a + 2 * b * (have[1:] != want[1:]), refine(0.7 * b) + refine(0.7 * a))
        return cost, {"kind": "all_gather", "group": self.group(digits)}

    def evaluate(self, splits):
        """The cost in thousandths and all that follows from a plan; None if it is not allowed."""
        auto = self.case["mode"] == "auto"
        held = {
            x["name"]: ((self.devices, 1) if self.devices > 1 else WHOLE,)
            + (WHOLE,) * (len(x["shape"]) - 1)
            for x in self.case["inputs"]
            if x["role"] == "batch"
        }
        total, collectives, strategies, works = 0, [], {}, {}
        for op, counts in zip(self.case["ops"], splits):
            name, (*needed, result) = op["name"], layouts_of(op, counts)
            work = gradient = 0
            for slot, (operand, layout) in enumerate(zip(op["operands"], needed)):
                tensor = self.tensors[operand]
                work += piece(tensor, layout)
                if tensor.get("trainable") and self.has_copies(layout):
                    gradient += piece(tensor, layout)
                if tensor.get("role") == "constant" or held.setdefault(operand, layout) == layout:
                    continue
                follows = (
                    auto and self.options["elementwise_follow"] and tensor.get("kind") in UNARY
                )
                if follows or tensor.get("role") in ("data", "parameter"):
                    return None
                cost, change = self.edge(tensor, held[operand], layout)
                total += cost
                collectives += [change | {"before": name, "operand": slot}] if change else []
            reduced = [f for f, n in enumerate(counts) if n > 1 and f not in op["factors"][-1]]
            partial = piece(op, result) if reduced else 0
            if reduced:
                group = self.group([(counts[f], math.prod(counts[f + 1 :])) for f in reduced])
                reduce = "max" if op["kind"] == "reduce_max" else "sum"
                collectives.append(
                    {"kind": "all_reduce", "after": name, "reduce": reduce, "group": group}
                )
            held[name], works[name] = result, work + partial
            total += self.price(work + partial, refine(partial) + 0.001 * gradient)
            strategies[name] = strategy_of(op, counts)
        if auto and self.memory(held) > self.options["device_memory_capacity"]:
            return None
        return total, strategies, collectives, held, works

    def optima(self):
        """Every plan of the least cost and then the least sum of ranks, as `outcome` gives one."""
        found = {}
        for choice in itertools.product(
            *(enumerate(self.candidates(op)) for op in self.case["ops"])
        ):
            ranks, splits = zip(*choice)
            if plan := self.evaluate(splits):
                found.setdefault((plan[0], sum(ranks)), []).append(plan)
        return [self.outcome(*plan) for plan in found[min(found)]] if found else []

    def memory(self, held):
        trained = {x["name"] for x in self.case["inputs"] if x.get("trainable")}
        for op in self.case["ops"]:
            trained |= {op["name"]} if trained & set(op["operands"]) else set()
        resident = [x for x in held if x in trained or self.tensors[x].get("role") == "parameter"]
        return sum(piece(self.tensors[x], held[x]) for x in resident)

    def outcome(self, total, strategies, collectives, held, works):
        slices = {x["name"]: x["shape"] for x in self.case["inputs"]}
        for name in slices.keys() & held:
            slices[name] = [size // count for size, (count, _) in zip(slices[name], held[name])]
        return {
            "strategies": strategies,
            "collectives": collectives,
            "slices": slices,
            "fusion": self.fusion(held, works),
            "cost": total / 1000,
            "memory": self.memory(held),
        }

    def fusion(self, held, works):
        after = dict.fromkeys(self.case["outputs"], 0)
        for op in reversed(self.case["ops"]):
            for operand in op["operands"] if op["name"] in after else ():
                after[operand] = max(after.get(operand, 0), after[op["name"]] + works[op["name"]])
        positions = {x: at for x, at in after.items() if self.tensors[x].get("trainable")}
        if not positions:
            return {}
        by_share = self.options["fusion_algorithm"] == 1
        groups = self.by_share(positions) if by_share else self.by_timing(positions, held)
        return {x: group for x, group in groups.items() if self.has_copies(held[x])}

    def by_share(self, positions):
        times = self.options["fusion_times"]
        head = (1 - self.options["fusion_tail_percent"]) * max(positions.values())
        return {
            x: 1 if at > head else times + 1 - math.ceil(at * (times - 1) / head)
            for x, at in positions.items()
        }

    def by_timing(self, positions, held):
        groups, group, size = {}, 1, 0
        top = last = max(positions.values())
        budget = (self.options["fusion_tail_time"] - 0.1) / 0.1
        for at in sorted(set(positions.values()), reverse=True):
            if 0 < budget <= size:
                budget = ((top - last) * self.options["fusion_computation_time"] - 0.1) / 0.1
                group, size, top = group + 1, 0, last
            for x in (x for x in positions if positions[x] == at):
                groups[x], size = group, size + elements(self.tensors[x], held[x])
            last = at
        return groups
