"""Passes from outside, written with nothing but xDSL and parcomp's public names."""

import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriteWalker, RewritePattern

import parcomp
from parcomp import ParcompError, PassManager
from parcomp.passes import external
from tests.commands import SMALL, call

PLUGIN = """\
from __future__ import annotations
from dataclasses import dataclass
from xdsl.passes import ModulePass

@dataclass(frozen=True)
class Rename(ModulePass):
    name = "rename"
    to: str
    times: int = 1
    dims: tuple[int, ...] = ()

    def apply(self, ctx, module):
        for op in module.walk():
            if op.name == "nn.relu":
                op.set_attribute("name", self.to * self.times + "".join(map(str, self.dims)))

@dataclass(frozen=True)
class Miswire(ModulePass):
    name = "miswire"

    def apply(self, ctx, module):
        relu = next(op for op in module.walk() if op.name == "nn.relu")
        relu.operands[0] = relu.parent.args[0]

@dataclass(frozen=True)
class Erase(ModulePass):
    name = "erase"

    def apply(self, ctx, module):
        relu = next(op for op in module.walk() if op.name == "nn.relu")
        relu.parent.erase_op(relu.operands[0].owner, safe_erase=False)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "REGISTERED", {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "net.mlir").write_text(SMALL)
    (tmp_path / "my_passes.py").write_text(PLUGIN)
    yield
    sys.modules.pop("my_passes", None)


def ops_named(module, kind):
    return [op for op in module.walk() if op.name == kind]


@dataclass(frozen=True)
class ClampAt(ModulePass):
    name = "clamp-at"
    floor: float = 0.0

    def apply(self, ctx, module):
        floor = self.floor

        class Pattern(RewritePattern):
            def match_and_rewrite(self, op, rewriter):
                if op.name == "nn.relu":
                    parcomp.replace_op(op, lambda b: b.maximum(*op.operands, floor), rewriter)

        PatternRewriteWalker(Pattern()).rewrite_module(module)


def opt(flags):
    return call(f"parcomp-opt net.mlir --load-pass-plugin my_passes.py {flags}")


@pytest.mark.parametrize("plugin", ["my_passes.py", "my_passes"])
def test_a_plugin_gives_passes_with_options(plugin):
    passes = """'rename{to="a, {b}" times=2 dims=1,2 devices=4},search-strategies'"""
    done = call(f"parcomp-opt net.mlir --load-pass-plugin {plugin} -p {passes}")
    assert 'name "a, {b}a, {b}12"' in done.out and "dist.devices = 4" in done.out


def test_an_entry_point_is_loaded_by_its_name(tmp_path):
    (info := tmp_path / "my_passes-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-passes\nVersion: 1\n")
    entries = "rename = my_passes:Rename\nother = my_passes:Miswire\ngone = my_passes:Gone\n"
    (info / "entry_points.txt").write_text(f"[parcomp.passes]\n{entries}")
    assert call("parcomp-opt net.mlir -p shard").code == 0 and "my_passes" not in sys.modules
    assert "%b = nn.relu" in call("parcomp-opt net.mlir -p rename{to=b}").out
    assert "did you mean 'other'" in call("parcomp-opt net.mlir -p othre").error
    assert "gives the pass 'miswire'" in call("parcomp-opt net.mlir -p other").error
    assert "cannot load the entry point gone" in call("parcomp-opt net.mlir -p gone").error


def test_built_in_passes_do_not_scan_the_installed_packages():
    code = """import importlib.metadata, parcomp
importlib.metadata.entry_points = None
parcomp.parallelize(parcomp.load("net.mlir"))"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-p rename", 'requires argument "to"'),
        ("-p 'rename{to=a tims=2}'", "has no option 'tims'; did you mean 'times'"),
        ("-p 'rename{to=a times=x}'", "its options are to: str, times: int"),
        ("-p 'rename{to=a/b}'", "Unknown token"),
        ("-p 'rename{to=fc}'", 'the pass rename left invalid IR: nn.relu "fc": another op has'),
        ("-p miswire", "net.mlir:3:3: error: the pass miswire left invalid IR: nn.relu"),
        ("-p erase", "uses a value that was erased"),
        ("--load-pass-plugin none.py", "cannot load the pass plugin none.py"),
        ("--load-pass-plugin none", "No module named 'none'"),
        ("--load-pass-plugin json", "this plugin has no pass"),
    ],
)
def test_mistakes_are_refused(flags, message):
    assert message in opt(flags).error


def test_an_error_in_a_plugin_has_its_line(tmp_path):
    (tmp_path / "bad.py").write_text("x = 1\ny = z\n")
    assert "bad.py:2: error: cannot load" in opt("--load-pass-plugin bad.py").error


def test_verifying_can_be_turned_off_and_on(monkeypatch):
    assert opt("-p miswire --no-verify-each").code == 0

    def miswire(self, function):
        function.ops[1].operands[0] = function.inputs[0]

    monkeypatch.setattr(external.PASSES["elementwise-follow"], "transform", miswire)
    assert opt("-p elementwise-follow").code == 0
    assert "elementwise-follow left invalid IR" in opt("-p elementwise-follow --verify-each").error


def test_earlier_passes_are_printed_when_a_later_one_fails():
    done = opt("-p decompose,elementwise-follow,miswire --print-between-passes")
    headings = [line for line in done.out.splitlines() if line.startswith("IR after")]
    assert done.code == 1 and headings == ["IR after decompose:", "IR after elementwise-follow:"]


def test_registering_checks_the_class():
    assert parcomp.register_pass(ClampAt) is parcomp.register_pass(ClampAt) is ClampAt
    for name in ("shard", "clamp-at", "auto-parallel"):
        with pytest.raises(ParcompError, match="already a pass"):
            parcomp.register_pass(type("Other", (ClampAt,), {"name": name}))
    with pytest.raises(ParcompError, match="is not a pass"):
        parcomp.register_pass(ClampAt())
    with pytest.raises(ParcompError, match="an instance"):
        PassManager([ClampAt])


def test_verify_judges_a_pass_unless_it_changes_meaning_on_purpose():
    class OnPurpose(ClampAt):
        changes_meaning = True

    def verdict(step):
        manager = PassManager([step, "auto-parallel"], devices=4, train=True)
        return manager.run(parcomp.parse(SMALL)).verify().ok

    assert verdict(ClampAt()) and not verdict(ClampAt(5.0)) and verdict(OnPurpose(5.0))


@pytest.mark.parametrize("verify_each", [True, False])
def test_a_changed_attribute_is_seen_by_later_passes(verify_each):
    class SwapPermutations(ModulePass):
        name = "swap"

        def apply(self, ctx, module):
            first, second = (op.properties for op in ops_named(module, "nn.transpose"))
            first["perm"], second["perm"] = second["perm"], first["perm"]

    b = parcomp.Builder()
    x = b.input(parcomp.Spec((2, 2, 2), "f32"))
    outputs = [b.transpose(x, perm=perm) for perm in [(1, 0, 2), (0, 2, 1)]]
    module = parcomp.build(b, [parcomp.Argument("x")], outputs)
    manager = PassManager([SwapPermutations(), "auto-parallel"], verify_each=verify_each)
    array = np.arange(8.0).reshape(2, 2, 2)
    np.testing.assert_array_equal(manager.run(module).run([array])[0], array.transpose(0, 2, 1))


@pytest.mark.parametrize("options", [{"devices": 4}, {"cluster": "a100:1x4"}])
def test_a_changed_plan_is_priced_again(options):
    def plan(*between):
        passes = ["decompose,search-strategies", *between, "shard,insert-collectives"]
        return PassManager(passes, **options).run(parcomp.parse(SMALL)).plan

    searched, changed, idle = plan(), plan(ClampAt()), plan("dce")
    assert changed.strategies["act"] == [[1, 1], []] and changed.cost > searched.cost
    assert not changed.optimal and (idle.cost, idle.optimal) == (searched.cost, searched.optimal)


def test_a_replacement_keeps_a_pin_or_is_refused():
    module = PassManager("apply-pins", pins={"act": [[2, 2]]}).run(parcomp.parse(SMALL)).lowered
    with pytest.raises(ParcompError, match=r'pass clamp-at failed: nn.relu "act": is pinned'):
        PassManager([ClampAt()]).run(module)
    (relu,) = ops_named(module, "nn.relu")
    with pytest.raises(ParcompError, match="keep the type"):
        parcomp.replace_op(relu, lambda b: b.scalar(0, "f32"))
    parcomp.replace_op(relu, lambda b: b.abs(*relu.operands))
    assert parcomp.parallelize(module).plan.strategies["act"] == [[2, 2]]
