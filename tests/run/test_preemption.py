import errno
import os
import signal

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import EverySteps
from keepstep.storage.local import LocalStore
from keepstep.storage.local_files import LocalWriteFile
from tests.support import files
from tests.support.files import entries
from tests.support.processes import start_python


@pytest.mark.parametrize("blocking", [True, False])
def test_sigterm_in_mid_step_finishes_that_step_saves_it_and_exits_with_143(run, blocking):
    script = f"""
        import signal, sys, keepstep
        ckpt = keepstep.Checkpoint(begun=0, ended=0)
        when = keepstep.policies.EveryMinutes(60)
        with keepstep.CheckpointManager(
            ckpt, sys.argv[1], when=when, blocking={blocking}, signals=[signal.SIGTERM]
        ) as manager:
            for step in range(1, 9):
                ckpt.begun = step
                if step == 3:
                    print("in step 3", flush=True)
                    input()
                ckpt.ended = step
                manager.save(step)
    """
    with start_python(script, run) as process:
        process.stdout.readline()
        process.terminate()
        process.communicate("go on\n")
    assert process.returncode == 143
    assert (entries(run), keepstep.load(run)) == (["ckpt-3"], {"begun": 3, "ended": 3})


@pytest.fixture
def earlier():
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda number, _: seen.append(number))
    yield seen
    signal.signal(signal.SIGUSR1, before)


def catching(run, **settings):
    return CheckpointManager(
        Checkpoint(x=1), run, when=EverySteps(10), signals=signal.SIGUSR1, **settings
    )


def test_earlier_handlers_come_back_and_get_a_signal_that_no_save_has_heeded(run, earlier):
    with catching(run) as manager:
        signal.raise_signal(signal.SIGUSR1)
        assert (earlier, manager.should_save(1)) == ([], True)
    signal.raise_signal(signal.SIGUSR1)
    assert earlier == [signal.SIGUSR1] * 2


def test_an_earlier_failure_does_not_cost_the_last_save(run, earlier, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    with catching(run, blocking=False) as manager:
        with monkeypatch.context() as patch:
            patch.setattr(LocalStore, "replace", fail)
            manager.save(10)
            manager.checkpoint.restore(None)
        signal.raise_signal(signal.SIGUSR1)
        with (
            pytest.warns(keepstep.KeepstepWarning, match="failed"),
            pytest.raises(SystemExit) as caught,
        ):
            manager.save(11)
        assert (caught.value.code, entries(run)) == (128 + signal.SIGUSR1, ["ckpt-11"])
    assert earlier == [signal.SIGUSR1]


def test_signals_that_cannot_be_caught_are_refused_and_no_handler_is_left(run):
    before = signal.getsignal(signal.SIGTERM)
    with pytest.raises(ValueError, match="SIGKILL cannot be caught"):
        CheckpointManager(Checkpoint(), run, signals=[signal.SIGTERM, signal.SIGKILL])
    assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize("step", [1, 2], ids=["overwrite", "new"])
def test_ctrl_c_during_a_save_leaves_the_folder_sound(run, monkeypatch, step):
    manager = CheckpointManager(Checkpoint(x=[np.ones(1 << 19) for _ in range(12)]), run, 1)
    manager.save(1)
    before, write, calls = files.snapshot(run), LocalWriteFile.write, iter(range(99))

    def interrupted(*args):
        if next(calls) == 5:
            os.kill(os.getpid(), signal.SIGINT)
        write(*args)

    with monkeypatch.context() as patch:
        patch.setattr(LocalWriteFile, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            manager.save(step)
    assert files.snapshot(run) == before
    assert files.held_under(run) == []
