"""Where a node came from: the line of the user's code, and the submodule that ran it."""

from __future__ import annotations

import os
import re
from functools import lru_cache

import torch
from torch.fx import Node
from xdsl.dialects.builtin import UNKNOWN_LOC
from xdsl.ir import Attribute

from parcomp.ir.builder import location

_FRAME = re.compile(r'File "([^"\n]+)", line (\d{1,9})')
# An archive may have been written with torch in another folder.
_INSIDE_TORCH = re.compile(
    r"^<|-packages[/\\]torch[/\\]|importers[/\\](torch|transformers)[/\\]|"
    r"parcomp[/\\]torch[/\\]|[/\\]contextlib\.py$|^"
    + re.escape(os.path.dirname(torch.__file__) + os.sep)
)


def frame_location(frames: list[tuple[str, int]]) -> Attribute:
    """The innermost frame that is not PyTorch's own, if there is one."""
    outside = [frame for frame in frames if not _INSIDE_TORCH.search(frame[0])]
    return location(*(outside or frames)[-1]) if frames else UNKNOWN_LOC


@lru_cache(maxsize=1 << 10)
def trace_location(trace: str) -> Attribute:
    return frame_location([(file, int(line)) for file, line in _FRAME.findall(trace)])


def location_of(node: Node) -> Attribute:
    return trace_location(node.meta.get("stack_trace") or "")


def module_path(node: Node) -> str:
    """Such as `layers.0.mlp`; empty in the model's own `forward`."""
    path, _ = next(reversed((node.meta.get("nn_module_stack") or {}).values()), ("", None))
    return path
