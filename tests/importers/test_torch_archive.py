"""`.pt2` files: what survives them, and what is refused."""

import io
import json
import zipfile
from functools import cache

import numpy as np
import pytest
import torch
from torch import nn

import parcomp
from parcomp.engines.interpreter import interpret
from parcomp.errors import ParcompError
from parcomp.importers.torch import from_torch, load_archive
from parcomp.ir.function import Function
from parcomp.ir.weights import attached
from tests.torch_models import Call, Decoder, arrays_for, assert_close, example

GRAPH, WEIGHTS = "models/model.json", "data/weights/model_weights_config.json"


def saved(model, inputs, **options):
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, inputs, **options), file)
    return file.getvalue()


@cache
def small():
    shapes = ({0: torch.export.Dim("batch")},)
    return saved(nn.Linear(4, 2), (torch.ones(3, 4),), dynamic_shapes=shapes)


def edited(member, change):
    file = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(small())) as old, zipfile.ZipFile(file, "w") as new:
        for path in old.namelist():
            new.writestr(path, change(old.read(path)) if path.endswith(member) else old.read(path))
    return file.getvalue()


@pytest.mark.parametrize("name", ["decoder", "convnet", "experts"])
def test_an_archive_gives_the_arguments_and_values_of_its_model(name, tmp_path):
    model, inputs = example(name)
    (tmp_path / "model.bin").write_bytes(saved(model, inputs))
    module = parcomp.load(tmp_path / "model.bin")
    assert Function(module).arguments == Function(from_torch(model, inputs)).arguments
    assert_close(interpret(module, arrays_for(module, inputs))[0], model(*inputs), name, 1e-5)


def test_a_meta_archive_keeps_its_ties_and_has_no_weights():
    with torch.device("meta"):
        model, inputs = Decoder(), (torch.zeros(8, 6).long(), torch.zeros(8, 6).long())
    module = load_archive(saved(model, inputs), "meta.pt2")
    assert Function(module).arguments == Function(from_torch(model, inputs)).arguments
    assert not attached(module)


def test_an_archive_from_a_gpu_is_read_without_one():
    module = load_archive(edited(GRAPH, lambda text: text.replace(b'"cpu"', b'"cuda"')), "gpu.pt2")
    x = torch.randn(3, 4)
    _, weight, bias = arrays = arrays_for(module, [x])
    np.testing.assert_allclose(interpret(module, arrays)[0], x.numpy() @ weight.T + bias, 1e-5)


def test_pickled_inputs_and_container_types_are_never_read():
    def unknown_container(text):
        return text.replace(b"builtins.tuple", b"absent.Output")

    for data in (edited("model.pt", lambda _: b"no pickle"), edited(GRAPH, unknown_container)):
        assert set(attached(load_archive(data, "m.pt2"))) == {"weight", "bias"}


@pytest.mark.parametrize(
    ("member", "old", "new", "message"),
    [
        (WEIGHTS, '"use_pickle": false', '"use_pickle": true', "'weight' is pickled"),
        (WEIGHTS, '"as_int": 2', '"as_int": 200', "cannot read the program"),
        (GRAPH, "Symbol(", "print(", "expr_str .* could run code"),
        (GRAPH, '"p_bias"', '"p_bias=print()"', "name .* could run code"),
        (GRAPH, '"parameter_name": "bias"', json.dumps({"parameter_name": 'a"'})[1:-1], "run code"),
        (GRAPH, "torch.ops.aten.linear.default", "torch.get_num_threads", "get_num_threads: 1 use"),
        (GRAPH, "aten.linear", "absent.fused", "absent.fused: 1 use"),
        (GRAPH, '"nodes"', '"knots"', "cannot read the program"),
    ],
)
def test_a_changed_archive_is_refused_by_name(member, old, new, message):
    data = edited(member, lambda text: text.replace(old.encode(), new.encode()))
    with pytest.raises(ParcompError, match=message) as caught:
        load_archive(data, "m.pt2")
    assert caught.value.place == "m.pt2"


def test_other_files_say_what_they_are():
    checkpoint = io.BytesIO()
    torch.save({"weight": torch.ones(2)}, checkpoint)
    with pytest.raises(ParcompError, match="a checkpoint has no graph"):
        load_archive(checkpoint.getvalue(), "m.pt")
    with pytest.raises(ParcompError, match="cut short"):
        load_archive(small()[:1000], "m.pt2")


def test_custom_and_aten_ops_are_listed_together():
    @torch.library.custom_op("parcomp_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    data = saved(Call(lambda x: twice(x.lgamma())), (torch.ones(3),))
    with pytest.raises(ParcompError, match=r"(?s)2 unsupported.*parcomp_tests\.twice.*lgamma"):
        load_archive(data, "m.pt2")
