import pytest

import parcomp

ROWS = "{dist.layout = #dist.layout<[[4:1], []]>, dist.whole = [8, 8]}"
WHOLE = "{dist.layout = #dist.layout<[[]]>, dist.whole = [8]}"
X, Y = "tensor<2x8xf32>", "tensor<8xf32>"
UNARY, BINARY = f": ({Y}) -> {Y}", f": ({Y}, {Y}) -> {Y}"


def reduced(name, kind="sum", pending="pending [4:1]"):
    return f"%{name} = nn.reduce_{kind} %x axes [0] {pending} : ({X}) -> {Y}"


def summed(operand, over="[4:1]", name="y"):
    return f"%{name} = dist.all_reduce %{operand} over {over} {UNARY}"


def verify(*lines, attributes=""):
    text = f"builtin.module attributes {{dist.devices = 4, dist.local = true{attributes}}} {{\n"
    text += f"func.func @main(%x: {X} {ROWS}) -> ({Y} {WHOLE}) {{\n"
    text += "\n".join([*lines, f"func.return %y : {Y}", "}", "}"])
    return parcomp.PassManager("verify-lowered").run(parcomp.parse(text, "net.mlir"))


SOUND = {
    "at once": (reduced("a"), summed("a")),
    "in two steps": (reduced("a"), summed("a", "[2:1]", "b"), summed("b", "[2:2]")),
    "after a linear op": (reduced("a"), reduced("b"), f"%c = nn.add %a, %b {BINARY}", summed("c")),
}

FAULTS = {
    "do not partition 4 devices": (reduced("a"), summed("a", "[3:1]")),
    "do not partition": (reduced("a"), summed("a", "[4:1, 2:1]")),
    "some devices would get nothing": (
        reduced("a", pending=""),
        f"%y = dist.permute %a over [2:1] to [2:2] {UNARY}",
    ),
    "result 0 is a pending reduction": (reduced("y"),),
    "is a pending reduction": (reduced("a"), summed("a", "[2:1]")),
    "is not linear": (reduced("a"), f"%b = nn.relu %a {UNARY}", summed("b")),
    "not linear": (reduced("a", "max"), f"%b = nn.neg %a {UNARY}", summed("b")),
    "hold copies, not parts": (reduced("a"), summed("a", name="b"), summed("b")),
    "takes the sum of a pending max": (reduced("a", "max"), summed("a")),
    "pending on different devices": (
        reduced("a"),
        reduced("b", pending=""),
        f"%c = nn.add %a, %b {BINARY}",
        summed("c"),
    ),
    "cannot be pending on": (reduced("a", pending="pending [8:1]"), summed("a")),
    "has not been lowered": (
        reduced("a"),
        "%y = dist.reshard %a whole [8] source #dist.layout<[[]] partial sum [4:1]> "
        f"target #dist.layout<[[]]> {UNARY}",
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_program_passes(case):
    assert verify(*SOUND[case]).devices == 4


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_caught_and_located(message):
    with pytest.raises(parcomp.ParcompError, match=rf"net\.mlir:\d+:\d+: error: .*{message}"):
        verify(*FAULTS[message])


def test_a_rank_must_list_the_group_that_the_others_meet_in():
    first = reduced("a", pending="pending [2:2]")
    verify(first, summed("a", "[2:2] group [1, 3]"), attributes=", dist.rank = 1")
    with pytest.raises(parcomp.ParcompError, match="differs from the other ranks"):
        verify(first, summed("a", "[2:2] group [0, 1]"), attributes=", dist.rank = 1")
