"""Which device a rank takes, and what it is sent. No GPU is needed to see either."""

import os
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
import torch.distributed as dist

from parcomp.engines.torch.runtime.mesh import Split, join_job, shard, unshard
from tests.torch.ranks import on_ranks


def device_taken(current, visible):
    """After `init_process_group()` without a backend, on a host with GPUs."""
    chosen = [current]
    cuda = mock.patch.multiple(
        torch.cuda,
        is_available=lambda: True,
        device_count=lambda: visible,
        current_device=lambda: chosen[-1],
        set_device=chosen.append,
    )
    backends = mock.patch.multiple(
        dist, get_backend=lambda: "undefined", get_backend_config=lambda: "cuda:nccl"
    )
    with cuda, backends, mock.patch.dict(os.environ, LOCAL_RANK=str(dist.get_rank())):
        return join_job()


@on_ranks(2)
def test_a_rank_keeps_the_gpu_that_it_has_set_and_otherwise_takes_its_own():
    rank = dist.get_rank()
    assert device_taken(current=0, visible=8) == torch.device("cuda", rank)
    assert device_taken(current=0, visible=1) == torch.device("cuda", 0)
    assert device_taken(current=5 * (1 - rank), visible=8) == torch.device("cuda", 5 * (1 - rank))


@on_ranks(4)
def test_a_whole_tensor_is_gathered_without_the_copies():
    whole = torch.arange(30.0).view(6, 5)
    for axes in (("2:1", ""), ("2:2", ""), ("2:1", "2:2")):
        split = Split((6, 5), whole.dtype, axes)
        with mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gather:
            assert torch.equal(unshard(shard(whole, split, dist.get_rank()), split), whole)
        assert whole.nbytes <= gather.call_args.args[0].nbytes <= 1.2 * whole.nbytes
