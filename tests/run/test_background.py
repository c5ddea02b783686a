import errno
import os
import threading

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.policies import EverySteps, Overhead
from keepstep.storage.local import LocalStore
from tests.support.compare import assert_same
from tests.support.files import entries, names
from tests.support.processes import run_python


@pytest.fixture
def gate(monkeypatch):
    """Holds every write back until it is set."""
    event, create = threading.Event(), LocalStore.create
    monkeypatch.setattr(LocalStore, "create", lambda *args: event.wait() and create(*args))
    yield event
    event.set()


def state():
    return Checkpoint(t=torch.ones(3), view=np.ones((2, 3)).T, nested=[[1], {"a": [2]}])


def test_what_changes_after_the_call_is_not_saved_and_a_restore_waits(path, gate):
    ckpt = state()
    ckpt.write(path, blocking=False)
    ckpt.t.zero_()
    ckpt.view[:] = 0
    ckpt.nested[1]["a"].append(3)
    assert keepstep.latest_checkpoint(path.parent) is None
    threading.Timer(0.1, gate.set).start()
    assert_same(keepstep.load(path.parent, select="nested"), state().nested)
    ckpt.restore(path)
    assert_same(vars(ckpt), vars(state()))


def test_a_save_waits_for_the_one_in_flight_before_it_reuses_the_buffer(run, gate):
    with CheckpointManager(state(), run, blocking=False, when=Overhead(0.999999)) as manager:
        manager.save(1)
        assert (manager.checkpoints, manager.should_save(2)) == ([], False)
        manager.checkpoint.t.fill_(2)
        threading.Timer(0.1, gate.set).start()
        manager.save(2, force=True)
    assert [keepstep.load(path)["t"][0] for path in manager.checkpoints] == [1, 2]


@pytest.mark.parametrize("when", ["now", "at-exit", "before-import"])
def test_a_process_that_ends_without_waiting_still_finishes_the_save(path, when):
    script = """
        import atexit, sys, time
        def save():
            keepstep.Checkpoint(x=np.ones(3 << 20)).write(sys.argv[1], blocking=False)
        if sys.argv[2] == "before-import":
            atexit.register(save)
        import keepstep, numpy as np
        from keepstep.storage.local import LocalStore
        create = LocalStore.create
        LocalStore.create = lambda *args: time.sleep(0.2) or create(*args)
        {"now": save, "at-exit": lambda: atexit.register(save)}.get(sys.argv[2], list)()
    """
    assert run_python(script, path, when).stderr == ""
    assert keepstep.load(path)["x"].sum() == 3 << 20


def test_a_save_that_fails_in_an_exit_handler_says_so(path):
    script = """
        import atexit, sys, keepstep
        from keepstep.storage.local import LocalStore
        def fail(*_):
            raise OSError("the disk is gone")
        LocalStore.create = fail
        atexit.register(lambda: keepstep.Checkpoint(x=1).write(sys.argv[1], blocking=False))
    """
    assert "the disk is gone" in run_python(script, path, status=1).stderr


@pytest.mark.parametrize("call", ["save", "save-not-due", "wait", "close"])
def test_a_failure_is_raised_once_by_the_next_call_and_nothing_is_pruned(run, monkeypatch, call):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    manager = CheckpointManager(state(), run, 1, when=EverySteps(2), blocking=False)
    manager.save(2)
    manager.wait()
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "replace", fail)
        manager.save(4)
        manager.checkpoint.restore(run)
    calls = {"save": lambda: manager.save(6), "save-not-due": lambda: manager.save(5)}
    with pytest.raises(OSError, match="background save to .*ckpt-4"):
        calls.get(call, getattr(manager, call, None))()
    manager.close()
    assert entries(run) == names(manager.checkpoints) == ["ckpt-2"]


def test_a_failure_that_nobody_collects_is_printed_at_exit(path):
    script = """
        import sys, keepstep
        from keepstep.storage.local import LocalStore
        LocalStore.replace = lambda *_: open("/no/such/file")
        keepstep.Checkpoint(x=1).write(sys.argv[1], blocking=False)
    """
    printed = run_python(script, path, status=1).stderr
    assert all(part in printed for part in ("background save failed", "/no/such/file", str(path)))


MEMORY = """
    import sys, time, keepstep, numpy as np
    from pathlib import Path
    from keepstep.storage.local import LocalStore

    def mib(field):
        return int(Path("/proc/self/status").read_text().split(field + ":")[1].split()[0]) >> 10
"""


@pytest.mark.slow
def test_thirty_saves_to_a_slow_store_take_one_extra_copy(run):
    script = """
    create = LocalStore.create
    LocalStore.create = lambda *args: time.sleep(0.02) or create(*args)
    ckpt = keepstep.Checkpoint(x=[np.ones(1 << 20) for _ in range(8)])
    before = mib("VmRSS")
    with keepstep.CheckpointManager(ckpt, sys.argv[1], 2, blocking=False) as manager:
        for step in range(30):
            manager.save(step)
    print(mib("VmHWM") - before, mib("VmRSS") - before)
    """
    peak, left = map(int, run_python(MEMORY + script, run).stdout.split())
    assert 64 <= peak < 64 + 24
    assert left < 16


@pytest.mark.slow
def test_a_blocking_save_and_a_restore_take_no_copy(path):
    script = """
    ckpt = keepstep.Checkpoint(x=np.ones(40 << 20), strided=np.ones((40 << 10, 1 << 10))[::-1])
    before = mib("VmRSS")
    ckpt.restore(ckpt.write(sys.argv[1]))
    print(mib("VmHWM") - before)
    """
    assert int(run_python(MEMORY + script, path).stdout) < 256


def test_importing_and_using_keepstep_imports_no_framework(path):
    script = """
        import sys, keepstep, numpy as np
        ckpt = keepstep.Checkpoint(x=np.ones(2), rng=keepstep.RandomState())
        ckpt.restore(ckpt.write(sys.argv[1]))
        keepstep.load(sys.argv[1] + "-torch")
        print(*{"torch", "ml_dtypes", "rich"} & set(sys.modules))
    """
    keepstep.save(f"{path}-torch", [torch.nn.Linear(1, 1), torch.Generator(), torch.float16])
    assert run_python(script, path).stdout.split() == []


def test_progress_is_drawn_only_on_a_terminal_and_shows_names_as_text(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr("keepstep.storage.progress_bar._PATIENCE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "400")
    path = keepstep.save("[red]\x1b[2J", np.ones(9))
    assert capfd.readouterr().err == ""

    master, slave = os.openpty()
    with (
        open(slave, "w") as terminal,
        open(master, "rb", 0) as screen,
        monkeypatch.context() as patch,
    ):
        patch.setattr("sys.stderr", terminal)
        keepstep.load(keepstep.save(path, np.ones(9)))
        drawn = screen.read(1 << 16).decode()
    assert f"Saving {tmp_path}/[red]\\x1b[2J" in drawn
    assert "\x1b[2J" not in drawn
