"""Ops and locations are made past xDSL's constructors, and must be what those would make."""

import copy
import dataclasses
import pickle

import pytest
from xdsl.dialects.builtin import DictionaryAttr, FileLineColLoc, IntAttr, StringAttr
from xdsl.ir import Block, Operation

import parcomp
from parcomp import Builder, Spec
from parcomp.ir.builder import location
from tests.commands import SMALL

SPEC = Spec((2, 3), "f32")


def test_an_op_has_every_field_that_xdsl_would_give_it():
    b = Builder([SPEC])
    (x,) = b.block.args
    ours = b.add(x, x, name="twice").owner
    block = Block(arg_types=[x.type])
    theirs = type(ours).create(
        operands=[*block.args, *block.args],
        result_types=ours.result_types,
        properties=ours.properties,
        attributes=ours.attributes,
    )
    block.add_op(theirs)
    assert b.block.is_structurally_equivalent(block)
    for field in (each.name for each in dataclasses.fields(Operation)):
        assert type(getattr(ours, field)) is type(getattr(theirs, field)), field
    assert [(use.operation, use.index) for use in x.uses] == [(ours, 1), (ours, 0)]


def test_xdsl_can_edit_the_ops_of_a_builder():
    b = Builder([SPEC])
    first = b.neg(*b.block.args)
    second = b.neg(first)
    third = b.neg(second)
    second.replace_all_uses_with(first)
    b.block.erase_op(second.owner)
    assert list(b.block.ops) == [first.owner, third.owner]
    assert list(reversed(b.block.ops)) == [third.owner, first.owner]
    assert third.owner.inputs == (first,)
    third.owner.attributes = DictionaryAttr({"note": StringAttr("kept")}).data
    assert third.owner.attribute("note") == "kept"


def test_a_location_is_the_one_that_xdsl_would_make():
    theirs = FileLineColLoc(StringAttr("m.py"), IntAttr(3), IntAttr(7))
    assert location("m.py", 3, 7) == theirs
    assert vars(location("m.py", 3, 7)) == vars(theirs)


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_python_can_copy_a_module(copied):
    module = parcomp.parse(SMALL)
    twin = copied(module)
    assert twin.is_structurally_equivalent(module)
    assert parcomp.parallelize(twin, devices=2).verify().ok
