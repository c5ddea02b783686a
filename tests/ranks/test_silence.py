"""What a rank does when another has died or has frozen, as its host would with a cut link."""

import contextlib
import signal
import subprocess
import time

import pytest

import keepstep
from tests.support import processes
from tests.support.files import names
from tests.support.ranks import PRELOAD, free_port

pytestmark = pytest.mark.slow

SETUP = """
import os, signal, sys, time
import numpy as np, torch.distributed as dist
import keepstep
from keepstep.ranks import watchdog
from tests.support.ranks import join_job

rank, size, port = map(int, sys.argv[1:4])
run = sys.argv[4]
watchdog._BEAT_SECONDS = 0.2
join_job(rank, size, port)
ckpt = keepstep.Checkpoint(own=np.full(3, rank))
manager = keepstep.CheckpointManager(ckpt, run, when=keepstep.policies.EveryMinutes(30), {settings})
manager.save(1, force=True), manager.wait()
dist.barrier()
print("ready", flush=True)
sys.stdin.readline()
print("going", flush=True)
"""
SIGNALS = "signals=signal.SIGTERM"


@contextlib.contextmanager
def job(run, size, settings, script):
    """Yield ranks that have saved step 1. Each runs `script` when it is passed to `go`."""
    port, text = free_port(), SETUP.format(settings=settings) + script
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(size):
            arguments = text, rank, size, port, run
            one = processes.start_python(*arguments, preload=PRELOAD, stderr=subprocess.PIPE)
            stack.callback(stack.enter_context(one).kill)
            ranks.append(one)
        assert [one.stdout.readline() for one in ranks] == ["ready\n"] * size
        yield ranks


def go(rank):
    print(file=rank.stdin, flush=True)
    assert rank.stdout.readline() == "going\n"


def end(rank):
    """The exit status and errors of a rank, which gets far less time than the default timeout."""
    return rank.wait(30), rank.stderr.read()


FREEZE_IN_THE_WRITE = """
from keepstep.storage.local_files import LocalWriteFile
LocalWriteFile.finish = lambda _: os.kill(os.getpid(), signal.SIGSTOP) if rank == 0 else None
"""


@pytest.mark.parametrize(
    "call",
    [
        "manager.save(2)",
        "manager.save(2, force=True)",
        "manager.restore_or_initialize()",
        "ckpt.restore(run + '/ckpt-1', options=options)",
    ],
)
def test_the_timeout_holds_when_the_host_of_the_store_is_silent(run, call):
    settings = "options=(options := keepstep.CheckpointOptions(timeout=1))"
    with job(run, 2, settings, f"with manager: {call}") as (host, survivor):
        host.send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        go(survivor)
        status, errors = end(survivor)
    assert status == 1
    assert "has not answered for 1 seconds (CheckpointOptions.timeout)" in errors


def test_a_background_save_fails_at_exit_when_the_host_goes_silent(run, tmp_path):
    mirror = f"mirror=keepstep.Mirror({str(tmp_path / 'mirror')!r})"
    settings = f"blocking=False, {mirror}, options=keepstep.CheckpointOptions(timeout=1)"
    script = f"manager.wait_for_mirror(){FREEZE_IN_THE_WRITE}manager.save(2, force=True)"
    with job(run, 2, settings, script) as ranks:
        go(ranks[0]), go(ranks[1])
        status, errors = end(ranks[1])
    assert status == 1
    assert "a background save failed" in errors
    assert "has not answered" in errors


def test_ctrl_c_does_not_wait_for_a_silent_store(run):
    script = "signal.signal(signal.SIGINT, signal.default_int_handler); manager.save(2, force=True)"
    with job(run, 2, "", script) as (host, survivor):
        go(survivor)
        time.sleep(0.3)
        host.send_signal(signal.SIGSTOP)
        time.sleep(0.3)
        survivor.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in end(survivor)[1]


SAVE, COLLECTIVE = "with manager: manager.save(2, force=True)", "dist.barrier()"
TRAIN = "while True: manager.save(2), time.sleep(0.01)"


@pytest.mark.parametrize(
    ("size", "victim", "fate", "survivor", "script"),
    [
        (2, 1, signal.SIGKILL, 0, SAVE),
        (2, 0, signal.SIGKILL, 1, TRAIN),
        (2, 0, signal.SIGSTOP, 1, SAVE),
        (2, 0, signal.SIGSTOP, 1, COLLECTIVE),
        (2, 1, signal.SIGSTOP, 0, COLLECTIVE),
        (3, 2, signal.SIGKILL, 1, SAVE),
    ],
)
def test_a_survivor_that_catches_sigterm_exits_with_a_failure(
    run, size, victim, fate, survivor, script
):
    with job(run, size, SIGNALS, script) as ranks:
        ranks[victim].send_signal(fate)
        time.sleep(0.2)
        go(ranks[survivor])
        time.sleep(0.3)
        ranks[survivor].terminate()
        status, errors = end(ranks[survivor])
    assert status == 1
    assert "this step is not saved" in errors
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-1"]


def test_a_survivor_that_catches_no_signal_is_ended_by_it(run):
    with job(run, 2, "", SAVE) as (host, survivor):
        host.send_signal(signal.SIGSTOP)
        go(survivor)
        survivor.terminate()
        assert end(survivor)[0] == -signal.SIGTERM


@pytest.mark.parametrize("late", [0, 1])
def test_after_a_signal_a_rank_that_is_only_late_is_waited_for(run, late):
    with job(run, 2, SIGNALS, SAVE) as ranks:
        go(ranks[1 - late])
        ranks[1 - late].terminate()
        time.sleep(2.5)  # Twice as long as a dead rank is waited for.
        go(ranks[late])
        assert [end(rank) for rank in ranks] == [(143, "")] * 2
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-1", "ckpt-2"]


def test_a_manager_gives_back_the_wakeup_descriptor_and_the_stores_port(run):
    script = f"""
import socket
manager.close()
assert signal.set_wakeup_fd(-1) == -1
ours, theirs = socket.socketpair()
ours.setblocking(False), signal.set_wakeup_fd(ours.fileno())
manager = keepstep.CheckpointManager(ckpt, run, {SIGNALS})
assert signal.set_wakeup_fd(-1) == ours.fileno()
dist.barrier()
dist.destroy_process_group()
time.sleep(0.5)
if rank == 0:
    socket.create_server(("127.0.0.1", port)).close()
"""
    with job(run, 2, SIGNALS, script) as ranks:
        go(ranks[0]), go(ranks[1])
        for status, errors in list(map(end, ranks)):
            assert status == 0, errors


def test_a_failed_save_at_the_end_of_a_loop_does_not_exit_with_the_signals_status(run):
    script = """
    import signal, sys
    import keepstep
    from keepstep.storage.local_files import LocalWriteFile

    def refuse(_):
        raise OSError("no room")

    run = keepstep.Run(sys.argv[1], total=0)
    for step in run.steps(9):
        run.total += 1
        if step == 3:
            LocalWriteFile.finish = refuse
            signal.raise_signal(signal.SIGTERM)
            break
    print("went on")
    """
    done = processes.run_python(script, run, status=1)
    assert "no room" in done.stderr
    assert done.stdout == ""


def test_the_timeout_holds_when_jaxs_coordinator_is_silent(run):
    script = """
    import os, signal, sys, time
    import jax
    import keepstep

    address, index = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
    jax.distributed.initialize(
        address, 2, index, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    keepstep.save(sys.argv[3], {"step": 1})
    print("ready", flush=True)
    sys.stdin.readline()
    try:
        keepstep.save(sys.argv[3], {"step": 2}, options=keepstep.CheckpointOptions(timeout=1))
    except TimeoutError as error:
        print(error, flush=True)
    """
    port = free_port()
    with contextlib.ExitStack() as stack:
        ranks = []
        for index in (0, 1):
            ranks.append(processes.start_python(script, port, index, run, preload=processes.JAX))
            stack.callback(stack.enter_context(ranks[-1]).kill)
        assert [one.stdout.readline() for one in ranks] == ["ready\n"] * 2
        ranks[0].send_signal(signal.SIGSTOP)
        time.sleep(0.2)
        print(file=ranks[1].stdin, flush=True)
        assert "has not answered" in ranks[1].stdout.readline()
    assert keepstep.load(run) == {"step": 1}
