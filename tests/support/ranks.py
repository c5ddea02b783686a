"""Running a function on the ranks of a real gloo job, on loopback."""

import contextlib
import datetime
import multiprocessing
import os
import socket
import traceback
import warnings
from multiprocessing.connection import Connection

import torch
import torch.distributed as dist

from tests.support import processes
from tests.support.versions import has

# A rank imports the test module that has its function, and so pytest.
PRELOAD = (*processes.TORCH, *processes.KEEPSTEP, "keepstep.adapters.torch", "pytest")
_SCRIPT = "from tests.support.ranks import _main; _main()"


def free_port():
    """A port for a server that starts later, and that sets `SO_REUSEADDR` as servers do.

    A closed connection keeps the kernel from giving the port to anyone else for a minute.
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return probe.getsockname()[1]


def join_job(rank, size, port):
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    limit = datetime.timedelta(seconds=60)
    # With libuv, PyTorch 2.6 does not serve on a socket that it is given.
    serving = {"master_listen_fd": listener, "use_libuv": has("torch", "2.10")}
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, limit, **serving)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    dist.barrier()


def _main():
    pipe = Connection(os.dup(0))
    rank, size, port, function, args = pipe.recv()
    warnings.simplefilter("error", UserWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    join_job(rank, size, port)
    try:
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def on_ranks(size, function, *args, preload=PRELOAD):
    """What `function(rank, *args)` returns on each rank, or `"died"`. A failure is raised."""
    port, pipes = free_port(), []
    with contextlib.ExitStack() as stack:
        for rank in range(size):
            ours, theirs = map(stack.enter_context, multiprocessing.Pipe())
            job = processes.start("-c", _SCRIPT, stdin=theirs, preload=preload)
            stack.callback(stack.enter_context(job).kill)
            theirs.close()
            ours.send((rank, size, port, function, args))
            pipes.append(ours)
        results = [_result(pipe) for pipe in pipes]
    assert all(fine for fine, _ in results), "\n".join(text for fine, text in results if not fine)
    return [result for _, result in results]


def _result(pipe):
    try:
        return pipe.recv() if pipe.poll(120) else (False, "A rank hangs.")
    except EOFError:
        return True, "died"
