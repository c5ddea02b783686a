"""A mirror gets whole checkpoints in the background, and a run comes back from either place."""

import logging
import shutil
import signal
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest

import keepstep
from keepstep import CheckpointOptions, Mirror, MirrorStatus
from keepstep.formats.native import checkpoint_copy
from keepstep.policies import Best, EveryMinutes, EverySteps
from keepstep.run.mirror.mirroring import Mirroring
from tests.support import runs
from tests.support.files import data_files, entries, flip, names, snapshot
from tests.support.processes import run_python
from tests.support.runs import until
from tests.support.warns import warns


@pytest.fixture
def safe(tmp_path):
    return tmp_path / "mount" / "safe"


def steps(folder):
    return [int(name.partition("-")[2]) for name in names(keepstep.list_checkpoints(folder))]


def train(run, mirror, numbers, max_to_keep=1, **how):
    with runs.manager_for(run, max_to_keep, mirror=mirror, **how) as manager:
        manager.restore_or_initialize()
        for step in numbers:
            runs.save(manager, step, step)
            until(lambda: mirror is None or not manager._run.tiers._mirroring.backlog.wanted())
    return manager


def resumed(run, mirror):
    with runs.manager_for(run, mirror=mirror) as manager:
        manager.checkpoint.still[:] = -1
        path = manager.restore_or_initialize()
    return Path(path), runs.version_of(vars(manager.checkpoint))


class Gate:
    """Holds copies up before their first file, and notes which they are."""

    def __init__(self, monkeypatch):
        self.open, self.begun, write = threading.Event(), [], checkpoint_copy._Copy.write

        def held(copy, mine):
            self.begun.append(int(copy._job.source.rpartition("-")[2]))
            assert self.open.wait(60)
            return write(copy, mine)

        monkeypatch.setattr(checkpoint_copy._Copy, "write", held)


@pytest.fixture
def gate(monkeypatch):
    yield (held := Gate(monkeypatch))
    held.open.set()


IMPATIENT = CheckpointOptions(retry_seconds=0.1)


def go_down(safe):
    safe.parent.mkdir(exist_ok=True)
    safe.parent.rename(safe.parent.with_name("away"))
    safe.parent.symlink_to(safe.parent.with_name("nothing"))


def come_up(safe):
    safe.parent.with_name("away").rename(safe.parent.with_name("nothing"))


@pytest.mark.parametrize("how", [{}, {"blocking": False}, {"incremental": True}], ids=str)
def test_the_mirror_has_the_same_bytes(how, run, safe):
    manager = train(run, Mirror(safe, 2), [1, 2, 3], 2, size=1_100_000, **how)
    assert snapshot(safe / "ckpt-3") == snapshot(run / "ckpt-3")
    assert manager.mirror_status == MirrorStatus(str(safe / "ckpt-3"), 3)


def test_it_has_its_own_rules_and_close_adds_the_last_save(run, safe):
    train(run, Mirror(safe, 2, when=EverySteps(2), keep=EverySteps(5)), range(1, 12))
    assert (steps(run), steps(safe)) == ([11], [5, 10, 11])


def test_a_timed_mirror_counts_from_its_newest_checkpoint_across_restarts(run, safe, monkeypatch):
    mirror = Mirror(safe, when=EveryMinutes(10))
    train(run, mirror, [1])
    start = time.time()
    with runs.manager_for(run, mirror=mirror) as manager:
        for step, minutes in ((2, 6), (3, 12), (4, 18)):
            monkeypatch.setattr(time, "time", lambda minutes=minutes: start + 60 * minutes)
            runs.save(manager, step, step) if step > 2 else manager.restore_or_initialize()
        until(lambda: manager.mirror_status.step == 3)
        assert manager.mirror_status.saves_behind == 1
        assert manager.mirror_status.seconds_behind == pytest.approx(360)


def test_a_slow_mirror_holds_up_no_save_and_skips_all_but_what_it_keeps(run, safe, gate):
    mirror = Mirror(safe, None, keep=[EverySteps(4), Best("loss")])
    with runs.manager_for(run, mirror=mirror) as manager:
        manager.save(1)
        until(lambda: gate.begun)
        for step in range(2, 11):
            manager.save(step, metrics={"loss": abs(step - 6)})
        assert steps(run) == [1, 4, 6, 8, 10]
        assert manager.last_save.mirror.saves_behind == 10
        assert "mirror 10 saves and" in repr(manager.last_save)
        gate.open.set()
    assert sorted(gate.begun) == steps(safe) == [1, 4, 6, 8, 10]
    assert gate.begun[:3] == [1, 4, 10]
    assert steps(run) == [10]


def test_a_save_that_is_not_finite_takes_the_last_finite_one_along(run, safe):
    with runs.manager_for(run, mirror=Mirror(safe, 1, when=EverySteps(3))) as manager:
        runs.save(manager, 1, 1)
        with warns("not-finite"):
            runs.save(manager, 2, np.nan), runs.save(manager, 3, np.nan)
    shutil.rmtree(run)
    with runs.manager_for(run, mirror=Mirror(safe, 1)) as manager:
        assert manager.rollback() == str(safe / "ckpt-1")
        runs.save(manager, 2, 2)
    assert resumed(run.with_name("other"), Mirror(safe)) == (safe / "ckpt-2", 2)


def test_a_step_that_is_saved_again_during_its_copy_arrives_as_saved_last(run, safe, gate):
    with runs.manager_for(run, mirror=Mirror(safe)) as manager:
        runs.save(manager, 1, 1)
        until(lambda: gate.begun)
        runs.save(manager, 1, 2)
        gate.open.set()
    assert runs.resume(safe) == 2
    runs.assert_no_litter(safe)


def test_a_restart_takes_the_newest_that_verifies_and_the_local_one_of_two(run, safe):
    mirror = Mirror(safe)
    train(run, mirror, [1, 2], 2)
    assert resumed(run, mirror) == (run / "ckpt-2", 2)
    train(run.with_name("other node"), mirror, [3])
    assert resumed(run, mirror) == (safe / "ckpt-3", 3)
    flip(data_files(safe / "ckpt-3")[0], -1)
    with warns("damaged-checkpoint", run / "ckpt-2", safe / "ckpt-3"):
        assert resumed(run, mirror) == (run / "ckpt-2", 2)
    shutil.rmtree(safe / "ckpt-3")
    flip(data_files(run / "ckpt-2")[0], -1)
    with warns("damaged-checkpoint", safe / "ckpt-2", run / "ckpt-2"):
        assert resumed(run, mirror) == (safe / "ckpt-2", 2)


def test_on_a_new_disk_the_run_goes_on_with_its_numbers_and_its_best(run, safe):
    mirror = Mirror(safe, 1, keep=Best("loss"))
    with runs.manager_for(run, mirror=mirror, keep=Best("loss")) as manager:
        for loss in (2, 1, 3):
            manager.save(metrics={"loss": loss})
        manager.wait_for_mirror()
        assert manager.best_checkpoint == str(run / "ckpt-2")
    shutil.rmtree(run)
    with runs.manager_for(run, mirror=mirror, keep=Best("loss")) as manager:
        assert manager.latest_checkpoint == manager.restore_or_initialize() == str(safe / "ckpt-3")
        assert manager.save(metrics={"loss": 4}) == manager.latest_checkpoint == str(run / "ckpt-4")
        assert manager.best_checkpoint == str(safe / "ckpt-2")
    assert steps(safe) == [2, 4]


def test_saves_come_after_those_of_a_node_whose_clock_was_ahead(run, safe, monkeypatch):
    train(run, Mirror(safe), [1])
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda real=time.time: real() + 3000)
        train(run.with_name("other node"), Mirror(safe), [2, 3])
    with runs.manager_for(run, mirror=Mirror(safe)) as manager:
        manager.rollback(before=2)
        runs.save(manager, 2, 7)
    assert runs.resume(safe) == 7


def test_a_restart_catches_up_with_what_never_arrived(run, safe):
    train(run, None, [1, 2, 3, 4, 5], 5)
    resumed(run, Mirror(safe, keep=EverySteps(2)))
    assert steps(safe) == [2, 4, 5]


def test_a_script_that_forgot_to_restore_does_not_prune_the_mirror(run, safe):
    train(run.with_name("other node"), Mirror(safe), [100])
    with warns("not-resumed"):  # noqa: SIM117
        with runs.manager_for(run, mirror=Mirror(safe, 1)) as manager:
            manager.save(1)
    assert steps(safe) == [100, 1]


@pytest.mark.parametrize("has_local", [False, True])
def test_a_mirror_that_cannot_be_reached_is_not_taken_for_an_empty_one(has_local, run, safe):
    train(run if has_local else run.with_name("other node"), Mirror(safe), [1])
    go_down(safe)
    with runs.manager_for(
        run, mirror=Mirror(safe, options=IMPATIENT), init_fn=pytest.fail
    ) as manager:
        for ask in (manager.restore_or_initialize, lambda: manager.latest_checkpoint):
            with pytest.raises(OSError, match="may have the run's newest"):
                ask()


def test_an_outage_warns_once_stops_nothing_and_is_caught_up(run, safe, caplog_lines):
    with runs.manager_for(run, mirror=Mirror(safe, 1, keep=EverySteps(3))) as manager:
        manager.restore_or_initialize()
        runs.save(manager, 1, 1), manager.wait_for_mirror()
        go_down(safe)
        with warns("mirror-failed", safe) as told:
            for step in range(2, 6):
                runs.save(manager, step, step)
                time.sleep(0.1)
            until(lambda: manager.mirror_status.error)
        assert len(told) == 1
        assert (manager.mirror_status.step, manager.mirror_status.saves_behind) == (1, 4)
        assert manager.rollback() == str(run / "ckpt-5")
        come_up(safe)
        until(lambda: steps(safe) == [3, 5])
    assert manager.mirror_status == MirrorStatus(str(safe / "ckpt-5"), 5)
    assert any("Saved" in line and "mirror failing" in line for line in caplog_lines)
    assert any(line.startswith("Mirrored") and "up to date" in line for line in caplog_lines)


@pytest.fixture
def caplog_lines():
    lines, handler, logger = [], logging.Handler(), logging.getLogger("keepstep")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler), logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler), logger.setLevel(logging.NOTSET)


def test_close_raises_if_the_last_save_never_arrived_and_can_try_again(run, safe):
    manager = runs.manager_for(run, mirror=Mirror(safe, when=EverySteps(9), options=IMPATIENT))
    go_down(safe)
    manager.save(1)
    with pytest.raises(OSError, match="has no checkpoint. Keep .*run"):
        manager.close()
    come_up(safe)
    manager.close()
    assert steps(safe) == [1]


@pytest.mark.parametrize("when", [None, EverySteps(2)])
def test_saving_a_step_again_during_its_copy_is_no_loss(run, safe, gate, monkeypatch, when):
    note_save = Mirroring.record_save

    def after_the_copy_has_failed(mirroring, *arguments):
        gate.open.set()
        until(lambda: not mirroring.backlog.needed())
        return note_save(mirroring, *arguments)

    manager = runs.manager_for(run, mirror=Mirror(safe, when=when))
    with warnings.catch_warnings(record=True, action="always") as caught, manager:
        runs.save(manager, 2, 1)
        until(lambda: gate.begun)
        monkeypatch.setattr(Mirroring, "record_save", after_the_copy_has_failed)
        runs.save(manager, 2, 2)
        until(lambda: manager.mirror_status.step == 2)
    assert [str(warning.message) for warning in caught] == []
    assert runs.version_of(keepstep.load(safe)) == 2


def test_a_checkpoint_that_is_deleted_during_its_copy_warns(run, safe, gate):
    with runs.manager_for(run, mirror=Mirror(safe)) as manager:
        manager.save(1)
        until(lambda: gate.begun)
        shutil.rmtree(run / "ckpt-1")
        with warns("mirror-failed", "ckpt-1"):
            gate.open.set()
            with pytest.raises(OSError, match="damaged or gone"):
                manager.wait_for_mirror()
        manager.save(2)
    assert steps(safe) == [2]


def test_damage_is_not_copied_and_the_next_save_goes_instead(run, safe, gate):
    with runs.manager_for(run, 3, mirror=Mirror(safe, when=EverySteps(2))) as manager:
        manager.save(2)
        flip(data_files(run / "ckpt-2")[0], -1)
        with warns("mirror-failed", "ckpt-2"):
            gate.open.set()
            with pytest.raises(OSError, match="damaged or gone"):
                manager.wait_for_mirror()
        assert entries(safe) == []
        manager.save(3)
        until(lambda: manager.mirror_status.step == 3)


def test_a_damaged_file_in_the_mirror_is_not_linked_to(run, safe):
    train(run, Mirror(safe), [1, 2, 3], incremental=True, size=200_000)
    [linked] = [file for file in data_files(safe / "ckpt-3") if file.stat().st_nlink > 1]
    flip(linked, -1)
    with warns("damaged-shared-file"):
        train(run, Mirror(safe), [4], incremental=True, size=200_000)
    assert runs.version_of(keepstep.load(safe / "ckpt-4")) == 4


def test_a_preemption_gives_up_an_older_copy_for_its_own_save(run, safe, gate):
    how = {"mirror": Mirror(safe, when=EverySteps(2)), "signals": signal.SIGUSR1}
    with runs.manager_for(run, **how) as manager:
        manager.save(2)
        until(lambda: gate.begun)
        threading.Thread(
            target=lambda: (
                until(lambda: manager._run.tiers._mirroring._is_urgent),
                gate.open.set(),
            )
        ).start()
        signal.raise_signal(signal.SIGUSR1)
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
            manager.save(3)
        assert entries(safe) == ["ckpt-3"]


def test_a_preemption_whose_save_does_not_arrive_is_no_good_exit(run, safe, capsys):
    how = {"mirror": Mirror(safe, when=EverySteps(2), options=IMPATIENT), "signals": signal.SIGUSR1}
    go_down(safe)
    with pytest.raises(SystemExit, match="^1$"), runs.manager_for(run, **how) as manager:
        signal.raise_signal(signal.SIGUSR1), manager.save(1)
    assert "did not reach the mirror" in capsys.readouterr().err
    assert steps(run) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["plain", "background", "exit handler", "child", "down"])
def test_a_process_that_just_ends_mirrors_its_last_save_or_fails(ending, run, safe):
    script = """
        import atexit, multiprocessing, sys
        run, safe, ending = sys.argv[1:]
        atexit.register(lambda: ending == "exit handler" and train())
        import keepstep

        options = keepstep.CheckpointOptions(retry_seconds=0.1)
        mirror = keepstep.Mirror(safe, when=keepstep.policies.EverySteps(9), options=options)
        def train():
            how = {"mirror": mirror, "blocking": ending != "background"}
            keepstep.CheckpointManager(keepstep.Checkpoint(step=0), run, **how).save(1)

        if ending == "child":
            multiprocessing.get_context("fork").Process(target=train).start()
        elif ending != "exit handler":
            train()
    """
    if ending == "down":
        go_down(safe)
        assert (
            "did not reach a safe place" in run_python(script, run, safe, ending, status=1).stderr
        )
    else:
        run_python(script, run, safe, ending)
        assert steps(safe) == [1]


def test_what_cannot_be_a_mirror_is_refused(run, safe):
    cases = [
        (TypeError, "keepstep.Mirror", lambda: {"mirror": safe}),
        (ValueError, "its own mirror", lambda: {"mirror": Mirror(run)}),
        (ValueError, "at least 1", lambda: {"mirror": Mirror(safe, 0)}),
        (TypeError, "when=", lambda: {"mirror": Mirror(safe, when=3)}),
        (
            ValueError,
            "ranks",
            lambda: {"mirror": Mirror(safe, options=CheckpointOptions(local=True))},
        ),
        (
            ValueError,
            "own format",
            lambda: {"mirror": Mirror(safe), "options": CheckpointOptions("tensorflow")},
        ),
    ]
    for kind, told, how in cases:
        with pytest.raises(kind, match=told):
            runs.manager_for(run, **how())
