import socket
import subprocess
import sys
from contextlib import ExitStack

import jax
import numpy as np

import parcomp.jax
from tests.jax import two_processes


def test_two_processes_agree_on_a_plan_and_share_a_checkpoint(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    with ExitStack() as stack:
        workers = []
        for index in range(2):
            command = [
                sys.executable,
                "-P",
                two_processes.__file__,
                str(port),
                str(index),
                tmp_path,
            ]
            workers.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(workers[-1].kill)
        outputs = [worker.communicate(timeout=300)[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0, 0]

    params, x = two_processes.arguments()
    step = jax.jit(two_processes.train_step)
    for _ in range(2):
        params, _ = step(params, x)
    for name, saved in parcomp.jax.restore(tmp_path, params).items():
        np.testing.assert_allclose(saved, params[name], atol=1e-6)
    for output in outputs:
        np.testing.assert_allclose(float(output.split()[-1]), step(params, x)[1], rtol=1e-5)
