"""Ctrl-C, or a signal handler that saves, at any moment of a save."""

import itertools
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch

import keepstep
from keepstep.storage import thread_pool
from keepstep.storage.local_files import LocalMarker
from tests.support import runs
from tests.support.files import names
from tests.support.processes import run_python

PACKAGE = Path(keepstep.__file__).parent
# The code that hands a save from one thread to another.
HANDOVER = tuple(
    str(PACKAGE / name) for name in ("saving", "runtime/background.py", "storage/thread_pool.py")
)

TIMERS = """
    import faulthandler, random, signal, sys, keepstep
    from tests.support import runs

    faulthandler.dump_traceback_later(120, exit=True)
    run, action, blocking = sys.argv[1], sys.argv[2], sys.argv[3] == "True"
    size = 600_000  # Enough for several threads to copy and to write.
    manager = runs.manager_for(run, 2, size, blocking=blocking, harmless="rng")
    ckpt, rng, inside, hits = manager.checkpoint, random.Random(0), False, 0

    def handle(*_):
        global hits
        if inside:
            hits += 1
            if action == "raise":
                raise KeyboardInterrupt
            path = manager.save(ckpt.version)
            manager.wait()
            assert runs.version_of(keepstep.load(path)) == ckpt.version

    signal.signal(signal.SIGALRM, handle)
    runs.save(manager, 0, 0)
    for version in range(1, 80, 2):
        runs.save(manager, version, version)
        assert runs.version_of(keepstep.load(run)) == version
        for path in manager.checkpoints:
            runs.version_of(keepstep.load(path))
        ckpt.version = ckpt.moving[:] = version + 1
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, manager.last_save.held_seconds))
        try:
            inside = True
            manager.save(version + 1)
            inside = False
        except KeyboardInterrupt:
            inside = False
        signal.setitimer(signal.ITIMER_REAL, 0)
    print(hits)
"""


@pytest.mark.slow
@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "background"])
@pytest.mark.parametrize("action", ["raise", "save"])
def test_real_signals_at_seeded_moments_never_mix_two_steps(run, action, blocking):
    done = run_python(TIMERS, run, action, blocking)
    assert int(done.stdout) >= 10
    assert done.stderr == ""
    assert runs.resume(run, 600_000) in (79, 80)


def test_a_released_marker_has_no_weakref_callback_that_could_swallow_an_interrupt(tmp_path):
    marker = LocalMarker(str(tmp_path / "marker"), create=True)
    assert weakref.getweakrefcount(marker) > 0
    marker.release()
    assert weakref.getweakrefcount(marker) == 0


def at_line(number, action, call):
    """Call something, and do the action before one of its lines. Returns whether it got there."""
    lines, reached = itertools.count(), []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(HANDOVER):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            action()
        return trace

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return bool(reached)


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "background"])
@pytest.mark.parametrize("action", ["raise", "save"])
@pytest.mark.slow
def test_every_line_of_the_handover_can_be_interrupted(tmp_path, monkeypatch, action, blocking):
    monkeypatch.setattr("os.fsync", lambda _: None)

    def interrupt():
        if action == "raise":
            raise KeyboardInterrupt
        assert runs.version_of(keepstep.load(manager.save(1))) == 1

    for number in itertools.count():
        manager = runs.manager_for(tmp_path / str(number), None, blocking=blocking)
        reached = at_line(number, interrupt, lambda m=manager: runs.save(m, 1, 1))
        runs.save(manager, 2, 2)
        manager.close()
        # A save that interrupts another of the same step leaves that one's name alone.
        found = [runs.version_of(keepstep.load(p)) for p in manager.checkpoints]
        assert found in ([1, 1, 2], [1, 2], [2])
        if not reached:
            break
    assert number > 80


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "background"])
@pytest.mark.parametrize("action", ["save", "restore"])
def test_a_handler_that_changes_the_state_leaves_no_mixture(
    tmp_path, monkeypatch, action, blocking
):
    monkeypatch.setattr("os.fsync", lambda _: None)
    other = runs.save(runs.manager_for(tmp_path / "other"), 2, 2)

    def interrupt():
        if action == "save":
            runs.save(manager, 2, 2)
        else:
            manager.checkpoint.restore(other)

    for number in itertools.count(step=3):
        manager = runs.manager_for(tmp_path / str(number), None, blocking=blocking)
        reached = at_line(number, interrupt, lambda m=manager: runs.save(m, 1, 1))
        manager.close()
        assert {runs.version_of(keepstep.load(path)) for path in manager.checkpoints} <= {1, 2}
        assert "ckpt-1" in names(manager.checkpoints)
        if not reached:
            break
    assert number > 80


def test_a_save_that_is_disturbed_again_and_again_is_given_up(run):
    class Disturbing:
        inside = False

        def state_dict(self):
            if not self.inside:
                self.inside = True
                manager.save(2)
                self.inside = False
            return {}

        def load_state_dict(self, state):
            raise AssertionError

    manager = keepstep.CheckpointManager(keepstep.Checkpoint(it=Disturbing()), run, harmless="it")
    with pytest.raises(keepstep.UnsupportedError, match="ckpt-1 was given up"):
        manager.save(1)
    assert names(manager.checkpoints) == ["ckpt-2"]


@pytest.mark.parametrize("related", [True, False])
def test_a_save_in_the_middle_of_a_restore_is_refused_if_it_has_its_objects(run, path, related):
    class Interrupting:
        action = None

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            if action := vars(self).pop("action", None):
                action()

    manager = runs.manager_for(run)
    ckpt = manager.checkpoint
    ckpt.it = Interrupting()
    runs.save(manager, 1, 1)
    ckpt.it.action = lambda: keepstep.save(path, {"x": ckpt.moving if related else 1})
    if related:
        with pytest.raises(keepstep.UnsupportedError, match="in the middle of the restore"):
            manager.restore_or_initialize()
    else:
        manager.restore_or_initialize()
    assert path.exists() != related


def test_a_save_in_the_middle_of_the_resume_check_is_whole(run, tmp_path):
    class Interrupting:
        def state_dict(self):
            if action := vars(self).pop("action", None):
                action()
            return {}

        def load_state_dict(self, state):
            pass

    loader = keepstep.ResumableLoader(torch.utils.data.DataLoader(range(12), 2))
    ckpt = keepstep.Checkpoint(loader=loader, it=Interrupting())
    manager = keepstep.CheckpointManager(ckpt, run, when=keepstep.policies.EverySteps(100))
    next(batches := iter(loader))
    manager.save(1, force=True)
    next(batches)
    ckpt.it.action = lambda: ckpt.write(tmp_path / "during")
    assert manager.save(2) is None  # It only takes a probe.
    after = keepstep.load(ckpt.write(tmp_path / "after"))
    assert keepstep.load(tmp_path / "during")["loader"] == after["loader"]


def test_a_save_whose_thread_did_not_start_is_written_before_the_next(run, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    manager = runs.manager_for(run, None, blocking=False)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupted)
        with pytest.raises(KeyboardInterrupt):
            runs.save(manager, 1, 1)
    runs.save(manager, 2, 2)
    manager.close()
    assert [runs.version_of(keepstep.load(path)) for path in manager.checkpoints] == [1, 2]


def test_a_save_whose_thread_did_not_start_is_written_at_exit(path):
    script = """
        import sys, threading, keepstep
        def interrupted(_):
            raise KeyboardInterrupt
        threading.Thread.start = interrupted
        try:
            keepstep.Checkpoint(x=1).write(sys.argv[1], blocking=False)
        except KeyboardInterrupt:
            pass
    """
    run_python(script, path)
    assert keepstep.load(path) == {"x": 1}


def test_a_handler_that_interrupts_a_log_call_can_wait_for_a_save_that_logs(run):
    script = """
        import faulthandler, logging, signal, sys, time
        from keepstep.storage.local import LocalStore
        from tests.support import runs

        class Interrupted(logging.Handler):
            def emit(self, record):  # Its lock is held here.
                if record.msg == "training":
                    signal.raise_signal(signal.SIGTERM)

        faulthandler.dump_traceback_later(30, exit=True)
        logging.basicConfig(level=logging.INFO, handlers=[Interrupted()])
        create = LocalStore.create
        LocalStore.create = lambda *args: time.sleep(0.1) or create(*args)
        manager = runs.manager_for(sys.argv[1], blocking=False, on_save=logging.info)
        signal.signal(signal.SIGTERM, lambda *_: (manager.save(2), manager.wait()))
        manager.save(1)
        logging.info("training")
    """
    run_python(script, run)
    assert names(keepstep.list_checkpoints(run)) == ["ckpt-2"]


def test_no_worker_is_busy_once_an_interrupt_has_been_raised():
    busy = set()

    def work(task, _):
        if threading.get_ident() == threading.main_thread().ident:
            while not busy:
                time.sleep(0.001)
            raise KeyboardInterrupt
        busy.add(task)
        time.sleep(0.05)
        busy.remove(task)

    with pytest.raises(KeyboardInterrupt):
        thread_pool.run(work, range(50), 4)
    assert not busy
