"""The plans that MindSpore's auto-parallel unit tests (Apache-2.0) expect of these networks.

Costs, memory and the collectives follow from the classic cost model.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests.reference import networks

ALL = tuple(range(8))
FOLLOW = {"elementwise_follow": True}
SEMI_AUTO = {"mode": "semi-auto"}
HALVES = {"fusion_algorithm": 1, "fusion_times": 2, "fusion_tail_percent": 0.5}


@dataclass(frozen=True)
class Case:
    network: Callable
    options: dict
    cost: float
    memory: int
    strategies: dict = field(default_factory=dict)
    collectives: tuple = ()
    rank: int = 0
    """Whose groups `collectives` lists."""
    trains: bool = True
    large: bool = False


def all_reduce(op, group=ALL, reduce="sum"):
    return "all_reduce", op, reduce, group


def all_gather(op, operand):
    return "all_gather", op, operand, ALL


def all_to_all(op, operand):
    return "all_to_all", op, operand, None


def by_rows(devices):
    return (devices, 1), (1, 1)


def common_parameter(inputs):
    return Case(
        lambda: networks.common_parameter(inputs),
        FOLLOW,
        4_124_835.84,
        47_104,
        {f"cast_{i}": ((1, 1),) for i in range(2)} | {f"matmul_{i}": by_rows(8) for i in range(3)},
        (all_gather("matmul_2", 1),),
    )


def l2_loss(options, cost, strategy=None, before=()):
    collectives = (*before, all_reduce("l2_loss_0"))
    return Case(lambda: networks.l2_loss(strategy), options, cost, 0, {}, collectives, trains=False)


CASES = {
    "add_relu_all_gather": Case(
        networks.add_relu, SEMI_AUTO, 4_069_376, 0, {}, (all_gather("relu_0", 0),), rank=7
    ),
    "all_to_all": Case(
        lambda: networks.transposed_classifier(256, [[1, 1], [1, 8]], [8, 1]),
        SEMI_AUTO,
        96_919_688,
        82_048,
        {
            "matmul_0": ((1, 1), (1, 8)),
            "transpose_0": ((8, 1),),
            "one_hot_0": ((8, 1), (), ()),
            "softmax_cross_entropy_0": ((8, 1), (8, 1)),
        },
        (
            all_gather("matmul_0", 0),
            all_to_all("transpose_0", 0),
            all_to_all("softmax_cross_entropy_0", 0),
        ),
    ),
    "broadcast_both": Case(
        networks.broadcast_both, {}, 1440, 0, {"matmul_0": by_rows(8), "floor_div_0": by_rows(8)}
    ),
    "common_parameter": common_parameter(2),
    "common_parameter_unused_inputs": common_parameter(4),
    "double_star_cast": Case(
        networks.double_star_cast,
        {},
        800_960,
        0,
        {
            "matmul_0": by_rows(8),
            "matmul_1": ((1, 1), (1, 8)),
            "cast_0": ((1, 8),),
            "cast_1": ((8, 1),),
            "matmul_2": ((1, 8), (8, 1)),
        },
        (all_reduce("matmul_2"),),
    ),
    "double_subgraphs": Case(
        networks.double_subgraphs,
        {"multi_subgraphs": True},
        14_336,
        10_752,
        dict.fromkeys(["mul_0", "mul_1"], ((8, 1, 1, 1),) * 2)
        | dict.fromkeys(["relu_0", "reduce_sum_0", "reduce_mean_0"], ((8, 1, 1, 1),)),
    ),
    "fusion_two_towers": Case(
        networks.two_towers, {"devices": 4} | SEMI_AUTO | HALVES, 1_253_184.32, 999_552
    ),
    "l2_loss_auto": l2_loss({}, 799_748),
    "l2_loss_data_parallel": l2_loss(SEMI_AUTO, 799_748),
    "l2_loss_model_parallel": l2_loss(
        SEMI_AUTO, 2_398_212, [[2, 2, 2]], [all_to_all("l2_loss_0", 0)]
    ),
    "lenet5_data_parallel": Case(
        networks.lenet5, {"mode": "data-parallel", "gradients_mean": True}, 375_887.36, 307_604
    ),
    "matmul_sub": Case(
        networks.matmul_sub, SEMI_AUTO, 1_347_584, 0, {}, (all_reduce("matmul_0", (0, 2)),)
    ),
    "mul_prelu": Case(
        networks.mul_prelu,
        {"devices": 16},
        147_468,
        0,
        {"mul_0": ((16, 1, 1, 1),) * 2, "prelu_0": ((16, 1, 1, 1), (1,))},
    ),
    "one_device": Case(
        lambda: networks.transposed_classifier(32),
        {"devices": 1},
        45_192,
        24_704,
        {"matmul_0": by_rows(1), "transpose_0": ((1, 1),), "softmax_cross_entropy_0": by_rows(1)},
    ),
    "prelu_parameter": Case(
        networks.prelu_parameter,
        {},
        16_420.16,
        16_416,
        {"relu_0": ((1,),), "prelu_0": ((1, 1, 1, 8), (1,))},
    ),
    "resnet50_32k": Case(
        lambda: networks.resnet50(32_768),
        FOLLOW | HALVES | {"fusion_distance": "wave_sum"},
        5_248_547_162.56,
        4_536_373_384,
        {"end_point.matmul": by_rows(8), "loss.sum_exp": ((8, 1),), "loss.sum": ((8, 1),)},
        (all_reduce("loss.max", reduce="max"), all_reduce("loss.mean")),
        large=True,
    ),
    "resnet50_64k": Case(
        lambda: networks.resnet50(65_536),
        FOLLOW | {"beta": 400.0},
        5_600_679_111.2,
        4_264_516_360,
        {"end_point.matmul": ((1, 1), (8, 1)), "loss.sum_exp": ((1, 8),), "loss.sum": ((1, 8),)},
        (
            all_gather("end_point.cast_x", 0),
            all_reduce("loss.max", reduce="max"),
            all_reduce("loss.sum_exp"),
            all_gather("loss.one_hot", 0),
            all_reduce("loss.sum"),
        ),
        large=True,
    ),
    "two_batch_norm": Case(
        networks.two_batch_norm,
        FOLLOW,
        12_554.24,
        10_240,
        {"relu_0": ((8, 1),), "add_0": ((8, 1), (8, 1))}
        | dict.fromkeys(["first", "second"], ((8, 1), *[(1,)] * 4)),
    ),
    "two_matmul": Case(
        networks.two_matmul,
        {"devices": 16},
        27_648,
        0,
        {"matmul_0": by_rows(16), "matmul_1": by_rows(16)},
    ),
    "two_matmul_transpose": Case(
        lambda: networks.two_matmul(lambda x: x.T.T),
        {"devices": 16},
        31_744,
        0,
        {"matmul_0": by_rows(16), "matmul_1": by_rows(16)}
        | {"transpose_0": ((16, 1),), "transpose_1": ((1, 16),)},
    ),
}
