"""TensorFlow's workers and parameter servers, as real processes on loopback."""

import contextlib
import json
import os
import re
import subprocess
import tempfile

import numpy as np
import pytest

import keepstep
from tests.support import processes
from tests.support.files import data_files
from tests.support.ranks import free_port

pytestmark = pytest.mark.slow

WORKERS, WITH_CHIEF = {"worker": 2}, {"chief": 1, "worker": 2}
each_cluster = pytest.mark.parametrize("jobs", [WORKERS, WITH_CHIEF], ids=["workers", "chief"])


def on_tasks(jobs, *arguments, status=0, waits_for=None):
    """Run a function of `tensorflow_cluster` on each task, and return the results by rank."""
    cluster = {job: [f"127.0.0.1:{free_port()}" for _ in range(n)] for job, n in jobs.items()}
    env = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
    tasks, results = [], []
    with contextlib.ExitStack() as stack:
        for job, index in [(job, index) for job, count in jobs.items() for index in range(count)]:
            config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            task = processes.start(
                *("-m", "tests.ranks.tensorflow_cluster", *arguments),
                env=env | {"TF_CONFIG": config},
                preload=processes.TENSORFLOW,
                stdout=subprocess.PIPE,
                stderr=log,
            )
            stack.callback(stack.enter_context(task).kill)
            tasks.append((task, log))
        for task, log in tasks if waits_for is None else [tasks[waits_for]]:
            with contextlib.suppress(subprocess.TimeoutExpired):
                task.wait(150)
            log.seek(0)
            assert task.returncode == status, log.read()[-4000:]
            results.append(json.loads(task.stdout.read() or "null"))
    return results


@pytest.mark.parametrize(("jobs", "how"), [(WORKERS, "background"), (WITH_CHIEF, "blocking")])
def test_a_signal_to_one_worker_stops_all_and_they_resume_exactly(jobs, how, tmp_path):
    whole = on_tasks(jobs, "train", tmp_path / "whole", 14, "", how)
    on_tasks(jobs, "train", tmp_path / "run", 14, 5, how, status=143)
    assert keepstep.load(tmp_path / "run", rank=0)["step"] in (5, 6, 7)
    on_tasks(jobs, "train", tmp_path / "run", 11, "", how)
    resumed = on_tasks(jobs, "train", tmp_path / "run", 14, "", how)
    assert [one["state"] for one in resumed] == [one["state"] for one in whole]
    assert [one["state"][3] for one in resumed] == [14, 28, 42][: len(resumed)]
    assert {one["verdict"] for one in resumed} == {"exact"}
    assert sorted(path.name for path in (tmp_path / "run").glob("ckpt*")) == ["ckpt-12", "ckpt-8"]
    assert len(data_files(tmp_path / "run/ckpt-12")) == len(resumed)


@each_cluster
def test_sums_and_means_over_the_workers_come_back(jobs, path):
    count = sum(jobs.values())
    total, mean = count * (count + 1) / 2, (count + 1) / 2
    assert on_tasks(jobs, "reduced_values", path) == [[total, mean]] * count
    assert keepstep.load(path) == {"total": total, "mean": mean}


@each_cluster
def test_timed_saves_are_agreed_and_leave_the_collectives_of_training_alone(jobs, run):
    first, *others = on_tasks(jobs, "timed_saves", run)
    assert others == [first] * len(others)
    assert first["sums"] == [1 + len(others)]
    assert len(first["saved"]) == len(keepstep.list_checkpoints(run)) >= 3


def test_an_error_on_one_worker_is_raised_on_all_and_the_job_goes_on(tmp_path):
    expected = [
        "UnsupportedError: .*Cannot track 'other'",
        "UnsupportedError: .*the same sync-on-read variables",
        "UnsupportedError: Cannot save first on one worker",
        "UnsupportedError: .*needs all workers",
        "MismatchError: .*does not fit",
        "RuntimeError: .*the same calls",
    ]
    for errors, weight, replicas in on_tasks(WITH_CHIEF, "failures", tmp_path):
        assert (weight, replicas) == (0, 3)
        for pattern, error in zip(expected, errors, strict=True):
            assert re.match(pattern, error)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["alone", "good"]


@pytest.mark.parametrize(("victim", "fate"), [(0, "SIGKILL"), (1, "SIGKILL"), (0, "SIGSTOP")])
def test_a_worker_that_is_killed_or_frozen_fails_the_others_save(victim, fate, run):
    assert on_tasks(WORKERS, "death", run, victim, fate, waits_for=1 - victim) == ["raised"]
    assert keepstep.latest_checkpoint(run) == str(run / "ckpt-1")


def test_a_key_never_seems_unset_while_it_is_overwritten(run):
    assert on_tasks(WITH_CHIEF, "shared_keys", run) == [[0, True]] * 3


def test_fit_resumes_on_all_workers(tmp_path):
    on_tasks(WORKERS, "fit", tmp_path / "run", 2)
    resumed, whole = (on_tasks(WORKERS, "fit", tmp_path / name, 4) for name in ("run", "whole"))
    np.testing.assert_allclose(resumed, whole, atol=1e-6)


def test_a_run_resumes_on_all_workers_and_on_fewer_of_them(run):
    assert on_tasks(WORKERS, "loop", run, 1) == [[3, 66]] * 2
    assert on_tasks(WORKERS, "loop", run, 2) == [[6, 132]] * 2
    assert on_tasks({"worker": 1}, "loop", run, 3) == [[9, 198]]


def test_all_workers_save_together_inside_a_function(run):
    assert on_tasks(WORKERS, "traced_saves", run) == [[2, 4, 6]] * 2


def test_parameter_servers_resume_with_another_partitioner(tmp_path):
    jobs = {"chief": 1, "worker": 1, "ps": 2}
    assert on_tasks(jobs, "coordinate", tmp_path, waits_for=0)[0] < 1e-6
