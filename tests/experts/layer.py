"""An expert layer between two dense ones, in the IR and in eager PyTorch. The ids are an input."""

import numpy as np

import parcomp
from parcomp.dialects.nn.experts import routed_experts
from parcomp.ir.builder import Builder
from parcomp.ir.function import Argument, Function
from parcomp.ir.verifier import name_ops
from parcomp.sharding.spec import Spec

WEIGHTS = ("first", "router", "up", "bias", "down", "last")
GRADIENTS = (parcomp.Objective(0, WEIGHTS, None),)


def shapes(batch=8, length=6, width=6, hidden=4, experts=4, k=2):
    return {
        "x": (batch, length, width),
        "ids": (batch, length, k),
        "first": (width, width),
        "router": (width, k),
        "up": (experts, 2 * hidden, width),
        "bias": (experts, 2 * hidden),
        "down": (experts, hidden, width),
        "last": (width, width),
    }


def module(dtype="f32", **sizes):
    """Its products are named `expand` and `contract`."""
    b, shape = Builder(), shapes(**sizes)
    specs = [Spec(own, "i32" if name == "ids" else dtype) for name, own in shape.items()]
    x, ids, first, router, up, bias, down, last = map(b.input, specs)
    hidden = shape["down"][1]

    def expert(rows, linear):
        both = linear(rows, up, bias, transpose=True)
        both.owner.inputs[0].owner.set_attribute("name", "expand")
        gate, value = (
            b.slice(both, start=(0, 0, 0, start), stop=(*shape["ids"], start + hidden))
            for start in (0, hidden)
        )
        result = linear(b.mul(b.gelu(gate), value), down)
        result.owner.set_attribute("name", "contract")
        return result

    x = b.tanh(b.matmul(x, first))
    gates = b.softmax(b.matmul(x, router), dim=2)
    y = b.matmul(b.add(x, routed_experts(b, x, ids, gates, expert)), last)
    loss = b.reduce_mean(b.mul(y, y), axes=(0, 1, 2))
    arguments = [
        Argument(name, "parameter") if name in WEIGHTS else Argument(name, batch_dim=0)
        for name in shape
    ]
    built = Function.build(b, arguments, [loss])
    name_ops(Function(built))
    return built


ROUTINGS = {
    "even": lambda rng, shape, experts: np.arange(np.prod(shape)).reshape(shape) % experts,
    "random": lambda rng, shape, experts: rng.integers(0, experts, shape),
    "empty experts": lambda rng, shape, experts: rng.choice([0, experts - 2], shape),
    "all on one": lambda rng, shape, experts: np.full(shape, experts - 1),
    "some on none": lambda rng, shape, experts: rng.integers(-2, experts + 2, shape),
}


def arguments(routing, **sizes):
    rng, shape = np.random.default_rng(0), shapes(**sizes)
    arrays = {name: rng.normal(0, 0.5, own).astype(np.float32) for name, own in shape.items()}
    return arrays | {"ids": ROUTINGS[routing](rng, shape["ids"], shape["up"][0]).astype(np.int32)}


def eager(arrays):
    """The loss and the gradients, with every expert run on every token and then masked."""
    import torch

    given = {name: torch.tensor(array).double() for name, array in arrays.items()}
    first, router, up, bias, down, last = (given[name].requires_grad_() for name in WEIGHTS)
    x = (given["x"] @ first).tanh()
    gates, total = (x @ router).softmax(-1), x
    for expert in range(len(up)):
        gate, value = (x @ up[expert].T + bias[expert]).chunk(2, -1)
        weight = (gates * (given["ids"] == expert)).sum(-1, keepdim=True)
        total = total + weight * ((torch.nn.functional.gelu(gate) * value) @ down[expert])
    loss = (total @ last).square().mean()
    loss.backward()
    return [loss.item(), *(given[name].grad.numpy() for name in WEIGHTS)]


def split_products(groups=1, experts=1, hidden=1):
    """Pins for the two forward products and their four gradients."""
    rows = [groups, experts, 1]
    thin, wide = [*rows, 1], [*rows, hidden]
    return {
        "expand$routed": [thin, [experts, hidden, 1], rows],
        "contract$routed": [wide, [experts, hidden, 1], rows],
        "expand$routed$grad$0": [wide, [experts, hidden, 1], rows],
        "expand$routed$grad$1": [wide, thin, rows],
        "contract$routed$grad$0": [thin, [experts, hidden, 1], rows],
        "contract$routed$grad$1": [wide, thin, rows],
    }
