import errno
import itertools
import os
import signal
import threading

import numpy as np
import pytest

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import EverySteps
from keepstep.storage.local import LocalStore
from keepstep.storage.local_files import LocalWriteFile
from tests.support import files
from tests.support.files import entries
from tests.support.processes import run_python, start_python
from tests.support.warns import warns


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
            warns("background-save-failed"),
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


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_several_managers_all_listen_and_may_close_in_any_order(run, earlier, order):
    before = signal.getsignal(signal.SIGUSR1)
    managers = [catching(run / str(number)) for number in range(3)]
    managers[order[0]].close()
    signal.raise_signal(signal.SIGUSR1)
    assert [manager.preempted for manager in managers] == [n != order[0] for n in range(3)]
    managers[order[1]].close()
    assert earlier == []
    managers[order[2]].close()
    assert (earlier, signal.getsignal(signal.SIGUSR1)) == ([signal.SIGUSR1], before)


def test_the_earlier_handler_is_called_once_and_only_when_the_save_is_durable(run, earlier):
    signal.signal(signal.SIGUSR1, lambda *_: earlier.append(keepstep.list_checkpoints(run / "a")))
    with catching(run / "a", blocking=False) as first, catching(run / "b") as second:
        signal.raise_signal(signal.SIGUSR1)
        for manager in (first, second):
            with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
                manager.save(3)
    assert (earlier, entries(run / "b")) == ([[str(run / "a/ckpt-3")]], ["ckpt-3"])


def test_it_is_not_called_after_a_save_that_failed(run, earlier, capsys):
    with catching(run) as manager:
        manager.checkpoint.x = object()
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(SystemExit, match=r"^1$"):
            manager.save(3)
    assert (earlier, "not saved" in capsys.readouterr().err) == ([], True)


def test_sigint_exits_with_its_status_and_not_with_pythons_own_exception(run):
    manager = CheckpointManager(Checkpoint(), run, signals=signal.SIGINT)
    with manager, pytest.raises(SystemExit, match="130"):
        signal.raise_signal(signal.SIGINT), manager.save(1)


def test_a_handler_that_was_installed_after_ours_stays_and_can_still_call_ours(run, earlier):
    with catching(run):
        ours = signal.signal(signal.SIGUSR1, later := lambda *arguments: ours(*arguments))
    assert signal.getsignal(signal.SIGUSR1) is later
    signal.raise_signal(signal.SIGUSR1)
    assert earlier == [signal.SIGUSR1]


def test_any_thread_can_preempt_a_manager_that_catches_no_signal(run):
    with CheckpointManager(Checkpoint(x=1), run, when=EverySteps(10), blocking=False) as manager:
        assert manager.save(1) is None
        (watcher := threading.Thread(target=manager.preempt)).start()
        watcher.join()
        assert manager.preempted
        with pytest.raises(SystemExit, match="143"):
            manager.save(2)
        assert entries(run) == ["ckpt-2"]


@pytest.mark.slow
def test_submitit_requeues_a_job_that_has_saved_on_its_signal(tmp_path):
    script = """
        import signal, sys
        import keepstep, submitit

        class Training:
            def __call__(self, run):
                ckpt, when = keepstep.Checkpoint(step=0), keepstep.policies.EverySteps(100)
                manager = keepstep.CheckpointManager(ckpt, run, when=when, signals=signal.SIGUSR2)
                with manager:
                    if manager.restore_or_initialize() is None:
                        ckpt.step = 3
                        signal.raise_signal(signal.SIGUSR2)
                        manager.save(ckpt.step)
                        return "not preempted"
                return ckpt.step

            def checkpoint(self, run):
                return submitit.helpers.DelayedSubmission(self, run)

        executor = submitit.LocalExecutor(sys.argv[1] + "/logs")
        executor.update_parameters(timeout_min=2)
        print(executor.submit(Training(), sys.argv[1] + "/run").result())
    """
    assert run_python(script, tmp_path).stdout == "3\n"
