"""Several processes at one run folder, and short seeded versions of the torture runs."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import keepstep
from keepstep.formats.native import reader
from keepstep.storage.local import LocalStore
from tests.support import files, runs
from tests.support.files import entries
from tests.support.processes import ROOT, start_python
from tests.support.warns import ignoring

STALLED = """
    import os, sys
    from keepstep.storage.local import LocalStore
    from tests.support import runs

    replace = LocalStore.replace
    def stall(*args):
        if os.fork() == 0:  # As a data loader's worker would be, which outlives a kill.
            print("in flight", flush=True)
            os.read(int(sys.argv[2]), 1)
            os._exit(0)
        input()
        replace(*args)
    LocalStore.replace = stall
    runs.save(runs.manager_for(sys.argv[1], 9), 1, 1)
"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_save_in_flight_is_swept_only_when_its_writer_is_gone(run, killed):
    wait_end, release_end = os.pipe()
    with start_python(STALLED, run, wait_end, pass_fds=[wait_end]) as writer:
        try:
            writer.stdout.readline()
            in_flight = files.snapshot(run / "ckpt-1")
            runs.save(runs.manager_for(run), 2, 2)
            assert files.snapshot(run / "ckpt-1") == in_flight
            with pytest.raises(keepstep.NotFoundError, match="unfinished"):
                keepstep.load(run / "ckpt-1")
            if killed:
                writer.kill()
            else:
                print(file=writer.stdin, flush=True)
            assert writer.wait() == (-9 if killed else 0)
            assert runs.resume(run) == 2
            assert (run / "ckpt-1").exists()  # Readers change nothing.
            runs.save(runs.resumed_manager(run, 9), 3, 3)
            assert (run / "ckpt-1").exists() != killed
        finally:
            os.close(release_end)
            os.close(wait_end)


@pytest.mark.slow
@ignoring("forked-run")
@pytest.mark.parametrize("steps", ["own", "shared"])
def test_two_writers_and_a_reader_never_see_a_mixture(run, steps):
    script = """
        import sys, warnings
        from tests.support import runs
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*(another-writer|forked-run)]$")
        who = int(sys.argv[2])
        manager = runs.manager_for(sys.argv[1], 2, incremental=bool(who))
        manager.restore_or_initialize()
        for n in range(1, 150):
            runs.save(manager, 2 * n + who if sys.argv[3] == "own" else n % 3, 2 * n + who)
    """
    runs.save(runs.manager_for(run), 0, 1)
    seen = set()
    with (
        start_python(script, run, 0, steps) as first,
        start_python(script, run, 1, steps) as second,
    ):
        while first.poll() is None or second.poll() is None:
            seen |= {runs.resume(run), runs.version_of(keepstep.load(run))}
    assert (first.returncode, second.returncode) == (0, 0)
    assert None not in seen
    assert len(seen) > 5
    runs.save(runs.resumed_manager(run), 999, 999)
    assert entries(run) == ["ckpt-999"]


@pytest.mark.parametrize("step", [1, 2], ids=["overwritten", "pruned"])
def test_a_reader_that_loses_the_race_for_the_files_reads_the_newer_save(run, monkeypatch, step):
    manager, read, races = runs.manager_for(run), reader.read_manifest, [step]
    runs.save(manager, 1, 1)

    def newer_restores(*args):
        found = read(*args)
        while races:
            runs.save(manager, races.pop(), 2)
        return found

    monkeypatch.setattr(reader, "read_manifest", newer_restores)
    assert runs.resume(run) == 2


def test_an_open_reader_outlives_its_checkpoint(run):
    manager = runs.manager_for(run)
    with keepstep.load_checkpoint(runs.save(manager, 1, 1)) as opened:
        runs.save(manager, 2, 2)
        assert (entries(run), opened.get_tensor("moving")[0]) == (["ckpt-2"], 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "trial",
    [
        "kills=25",
        "lost-runs=22",
        "shared-folders=12",
        "mirrors=8",
        "damage=400",
        "mutations=2000",
        "format-mutations=400",
    ],
)
def test_a_short_torture_run_finds_nothing(tmp_path, trial):
    command = [sys.executable, "-m", "torture", "--folder", tmp_path, trial]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert f"{int(trial.partition('=')[2]):,}" in done.stdout


def test_a_deletion_that_is_held_up_does_not_take_the_manifest_of_a_newer_save(path, monkeypatch):
    keepstep.save(path, {"version": np.array(1)})
    writer = threading.Thread(target=keepstep.save, args=(path, {"version": np.array(2)}))
    delete = LocalStore.delete

    def held_up(store, file):
        if file.endswith("manifest.json") and writer.ident is None:
            writer.start()
            writer.join(1)  # Time for the whole save, unless that waits for this deletion.
        delete(store, file)

    monkeypatch.setattr(LocalStore, "delete", held_up)
    keepstep.delete(path)
    writer.join()
    assert keepstep.load(path)["version"] == 2
