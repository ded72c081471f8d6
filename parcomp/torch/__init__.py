"""PyTorch modules that hold only one rank's shards, and train in an ordinary loop."""

from parcomp.support.extras import require

require("torch")

from parcomp.torch.checkpoint import load, save  # noqa: E402
from parcomp.torch.module import ParallelModule  # noqa: E402
from parcomp.torch.runner import FallbackWarning  # noqa: E402
from parcomp.torch.sharded import auto_shard, forward_backward, plan_of  # noqa: E402
from parcomp.torch.start import parallelize  # noqa: E402
from parcomp.torch.verifying import verify  # noqa: E402

__all__ = [
    "FallbackWarning",
    "ParallelModule",
    "auto_shard",
    "forward_backward",
    "load",
    "parallelize",
    "plan_of",
    "save",
    "verify",
]
