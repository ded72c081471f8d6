"""Runs a script whose processes must meet on 127.0.0.1: `on_loopback.py SCRIPT ARGUMENTS...`."""

import functools
import runpy
import sys

import jax
from jaxlib import _jax


def keep_to_loopback():
    jax.config.update("jax_platforms", "cpu")
    # Gloo would listen on the address of the host's name, and JAX has no setting for that.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    initialize = jax.distributed.initialize
    jax.distributed.initialize = lambda address, *numbers: initialize(
        address, *numbers, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


if __name__ == "__main__":
    keep_to_loopback()
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
