"""Running a function on the ranks of a real gloo job, on loopback."""

import datetime
import multiprocessing
import socket
import traceback
import warnings

import torch
import torch.distributed as dist

from tests.support.versions import has

# The ranks are forked from one process that has done the slow imports.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch.distributed.fsdp", "torch.distributed.optim", "torch._dynamo", "keepstep", "pytest"]
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def join_job(rank, size, port):
    listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    limit = datetime.timedelta(seconds=60)
    # With libuv, PyTorch 2.6 does not serve on a socket that it is given.
    serving = {"master_listen_fd": listener, "use_libuv": has("torch", "2.10")}
    store = dist.TCPStore("127.0.0.1", port, size, rank == 0, limit, **serving)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    dist.barrier()


def _main(rank, size, port, pipe, function, args):
    warnings.simplefilter("error", UserWarning)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    join_job(rank, size, port)
    try:
        pipe.send((True, function(rank, *args)))
    except BaseException:
        pipe.send((False, traceback.format_exc()))


def on_ranks(size, function, *args):
    """What `function(rank, *args)` returns on each rank, or `"died"`. A failure is raised."""
    port, jobs = free_port(), []
    for rank in range(size):
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        process = _CONTEXT.Process(target=_main, args=(rank, size, port, theirs, function, args))
        process.start()
        theirs.close()
        jobs.append((process, ours))
    try:
        results = [_result(pipe) for _, pipe in jobs]
    finally:
        for process, pipe in jobs:
            process.kill()
            process.join()
            pipe.close()
    assert all(fine for fine, _ in results), "\n".join(text for fine, text in results if not fine)
    return [result for _, result in results]


def _result(pipe):
    try:
        return pipe.recv() if pipe.poll(120) else (False, "A rank hangs.")
    except EOFError:
        return True, "died"
