"""How many devices each engine runs on one machine. Checking that imports no framework."""

from __future__ import annotations

from parcomp.errors import ParcompError

MOST_RANKS = 64
"""Each is a process that imports torch."""
MOST_VIRTUAL_DEVICES = 512
"""Each takes several threads of XLA."""
MOST_SIMULATED_DEVICES = 4096


def check_devices(engine: str, count: int) -> None:
    if engine == "torch" and count > MOST_RANKS:
        raise ParcompError(
            f"the torch engine starts a process for each device, and {count} are over its "
            f"limit of {MOST_RANKS}; use fewer devices, or --emit torch and torchrun"
        )
    if engine == "xla" and count > MOST_VIRTUAL_DEVICES:
        raise ParcompError(
            f"XLA runs at most {MOST_VIRTUAL_DEVICES} virtual devices here, not {count}; "
            "use fewer devices or the numpy engine"
        )
    if count > MOST_SIMULATED_DEVICES:
        raise ParcompError(
            f"the simulator runs on {MOST_SIMULATED_DEVICES} devices at most, not on {count}; "
            "use fewer devices"
        )
