"""Resuming a script from each checkpoint that it makes."""

import contextlib
import shutil

import keepstep
from keepstep.checkpoint.global_rngs import live_states
from keepstep.graph.digest import digest
from keepstep.policies import EverySteps

EVERY_STEP = {"when": EverySteps(1), "blocking": False}


def runs_in(folder, **checkpointing):
    """A function that creates a `Run` in `folder`, which saves at every step."""
    return lambda **named: keepstep.Run(folder, checkpointing=EVERY_STEP | checkpointing, **named)


def final_state(run):
    """Every bit of the tracked objects and of the global RNGs, and the counts."""
    tracked = {name: obj for name, obj in vars(run.manager.checkpoint).items() if name != "loop"}
    return digest({"tracked": tracked, "rngs": live_states(), "counts": [run.epoch, run.step]})


def with_crash_folders(script, tmp_path):
    """Run a script unbroken. Return its run, and the folder that a kill at each save would leave.

    A kill at any line leaves one of those. Each has the history that the job went on to write.
    """
    folder, copies = tmp_path / "unbroken", []

    def keep_copy(report):
        copies.append(tmp_path / f"killed-{len(copies)}")
        shutil.copytree(folder, copies[-1], ignore=shutil.ignore_patterns("*.jsonl"))

    run = script(runs_in(folder, on_save=keep_copy, blocking=True))
    for copy in copies:
        for probes in (folder / ".keepstep").glob("*-probes-*"):
            shutil.copy(probes, copy / ".keepstep")
    return run, copies


def assert_resumes_from_each_save(script, tmp_path, state=final_state):
    unbroken, folders = with_crash_folders(script, tmp_path)
    expected = state(unbroken)
    assert len(folders) > 2
    for folder in folders:
        resumed = script(runs_in(folder, blocking=True))
        found = state(resumed)
        assert [path for path in expected | found if expected.get(path) != found.get(path)] == [], (
            folder.name
        )
        assert resumed.manager.resume_check.verdict in ("exact", "unchecked")


def preempted_until_done(script, new_run, between=lambda: None):
    """Stop a script after each save, and start it again until it finishes."""

    def preempted(**named):
        run = new_run(**named)
        run.manager.preempt()
        return run

    for starts in range(1, 30):
        with contextlib.suppress(SystemExit):
            return script(preempted), starts
        between()
    raise AssertionError("The script does not finish.")
