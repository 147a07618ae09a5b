"""Runs a function in real processes of `jax.distributed`, on the CPU and the loopback interface."""

import atexit
import functools
import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

_LIMIT_SECONDS = 60


def _run(job, arguments, rank, devices, address, heartbeat, folder):
    import jax
    from jax._src.lib import _jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", devices[rank])
    if len(devices) > 1:
        # By default gloo listens on the address of the machine's name.
        _jax.make_gloo_tcp_collectives = functools.partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
        jax.distributed.initialize(
            coordinator_address=address,
            coordinator_bind_address=address,
            num_processes=len(devices),
            process_id=rank,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=heartbeat,
        )
    warnings.filterwarnings("error", module="support")
    try:
        outcome = (job(rank, *arguments), None)
    except BaseException:
        outcome = (None, traceback.format_exc())
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))
    atexit._run_exitfuncs()  # As at the end of a script.
    os._exit(0)


def _fork(devices, job, arguments, heartbeat, folder):
    gc.freeze()
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Compiling is most of a tiny job's time.
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    deadline, start = time.monotonic() + _LIMIT_SECONDS, multiprocessing.get_context("fork")
    processes = [
        start.Process(target=_run, args=(job, arguments, rank, devices, address, heartbeat, folder))
        for rank in range(len(devices))
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    hanging = [process.is_alive() for process in processes]
    for process in processes:
        process.kill()
        process.join()
    files = [folder / str(rank) for rank in range(len(devices))]
    outcomes = [
        pickle.loads(file.read_bytes()) if file.exists() else (process.exitcode, "It hangs." if hangs else None)
        for file, process, hangs in zip(files, processes, hanging, strict=True)
    ]
    if failures := [f"Process {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]:
        raise RuntimeError("\n".join(failures))
    return [result for result, _ in outcomes]


@functools.cache
def _launcher():
    """It imports JAX and the jobs once, and never starts a back end, so it can fork."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def on_processes(devices, job, *arguments, heartbeat=100):
    """`devices` has the number of each process's. What `job(rank, *arguments)` returns in each, or its exit code."""
    with tempfile.TemporaryDirectory() as folder:
        return _launcher().submit(_fork, devices, job, arguments, heartbeat, Path(folder)).result()
