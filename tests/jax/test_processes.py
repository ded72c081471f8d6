import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import jax
import numpy as np

import parcomp.jax
from tests.jax import on_loopback, two_processes

ON_LOOPBACK = [sys.executable, "-P", on_loopback.__file__]


def run_two(command):
    """The outputs of `command(address, index)` in two processes."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    with ExitStack() as stack:
        workers = []
        for index in "01":
            worker = subprocess.Popen(
                [*ON_LOOPBACK, *command(address, index)], stdout=subprocess.PIPE
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        outputs = [worker.communicate(timeout=600)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]
    return outputs


def test_the_flax_example_trains_in_two_processes_and_resumes_on_other_devices(tmp_path):
    script = [Path(__file__).parents[2] / "examples" / "train_flax.py", "--checkpoint", tmp_path]
    run_two(lambda address, index: [*script, "--steps", "3", "--join", address, "2", index])
    resumed = [*ON_LOOPBACK, *script, "--steps", "6", "--devices", "3", "--compare"]
    lines = subprocess.check_output(resumed, text=True).splitlines()
    assert [line.split()[1] for line in lines] == ["4", "5", "6"]


def test_two_processes_agree_on_a_plan_and_share_a_checkpoint(tmp_path):
    outputs = run_two(lambda address, index: [two_processes.__file__, address, index, tmp_path])

    params, x = two_processes.arguments()
    step = jax.jit(two_processes.train_step)
    for _ in range(2):
        params, _ = step(params, x)
    for name, saved in parcomp.jax.restore(tmp_path, params).items():
        np.testing.assert_allclose(saved, params[name], atol=1e-6)
    for output in outputs:
        np.testing.assert_allclose(float(output.split()[-1]), step(params, x)[1], rtol=1e-5)
