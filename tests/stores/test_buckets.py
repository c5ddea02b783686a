import itertools
import json
import os
import random
import signal
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import keepstep
from keepstep.restoring.fetch import CheckpointFetch
from tests.support.compare import assert_same
from tests.support.files import names, snapshot
from tests.support.processes import run_python, start_python
from tests.support.ranks import on_ranks
from tests.support.warns import ignoring, warns

BIG = np.random.default_rng(0).integers(0, 255, 20 << 20, "uint8")


def test_checkpoints_copied_file_by_file_are_listed_and_restored(bucket, run):
    manager = keepstep.CheckpointManager(keepstep.Checkpoint(w=np.zeros(3)), run)
    for step in (9, 10, 2):
        manager.checkpoint.w += 1
        manager.save(step)
    for name, data in snapshot(run).items():
        key = f"run/{name}/".replace("./", "") if data is None else f"run/{name}"
        bucket.client.put_object(Bucket=bucket.name, Key=key, Body=data or b"")
    found = keepstep.list_checkpoints(f"{bucket.url}/run/", options=bucket.options)
    assert found == [f"{bucket.url}/run/ckpt-{step}" for step in (9, 10, 2)]
    assert_same(keepstep.load(f"{bucket.url}/run", options=bucket.options), {"w": np.full(3, 3.0)})


@ignoring("untracked-object")  # The RNG that chooses the faults.
def test_retries_survive_errors_resets_and_paged_listings(faulty):
    rng = random.Random(0)
    kinds = itertools.cycle(["500", "reset", "cut"])

    def choose(environ):
        return next(kinds) if rng.random() < 0.15 else None

    faulty.faults.choose, faulty.faults.page = choose, 2
    ckpt = keepstep.Checkpoint(big=BIG.copy(), step=0)
    manager = keepstep.CheckpointManager(ckpt, f"{faulty.url}/run", 3, options=faulty.options)
    for ckpt.step in range(1, 6):
        manager.save(ckpt.step)
    ckpt.big[:], ckpt.step = 0, 0
    manager.restore_or_initialize()
    assert (ckpt.step, np.array_equal(ckpt.big, BIG)) == (5, True)
    assert names(manager.checkpoints) == ["ckpt-3", "ckpt-4", "ckpt-5"]
    assert any(
        "continuation-token" in request["QUERY_STRING"] for request in faulty.faults.requests
    )


def test_a_store_that_stays_down_is_an_error_and_never_a_new_run(faulty):
    manager = keepstep.CheckpointManager(
        keepstep.Checkpoint(big=BIG), f"{faulty.url}/run", options=faulty.options
    )
    manager.save(1)
    before = faulty.keys()
    faulty.faults.choose = lambda environ: (
        "500" if "partNumber=2" in environ["QUERY_STRING"] else None
    )
    with pytest.raises(OSError, match="ckpt-2/data-"):
        manager.save(2)
    assert faulty.keys() == before
    assert "Uploads" not in faulty.client.list_multipart_uploads(Bucket=faulty.name)
    faulty.faults.choose = lambda _: "500"
    with pytest.raises(OSError, match="500") as caught:
        manager.restore_or_initialize()
    assert not isinstance(caught.value, FileNotFoundError)
    faulty.faults.choose = lambda _: None
    with pytest.raises(OSError, match=r"[Bb]ucket") as caught:
        keepstep.latest_checkpoint("s3://no-such-bucket/run", options=faulty.options)
    assert not isinstance(caught.value, FileNotFoundError)


def test_a_restore_fetches_only_what_it_needs_and_only_once(faulty, monkeypatch):
    path = keepstep.save(f"{faulty.url}/a", {"big": BIG, "other": BIG + 1}, options=faulty.options)
    assert sum("partNumber" in request["QUERY_STRING"] for request in faulty.faults.requests) > 4
    faulty.faults.requests.clear()
    load = CheckpointFetch.load

    def with_the_store_gone(self, targets, *, verified):
        faulty.faults.choose = lambda _: "500" if verified else None
        load(self, targets, verified=verified)

    monkeypatch.setattr(CheckpointFetch, "load", with_the_store_gone)
    ckpt = keepstep.Checkpoint(big=np.zeros_like(BIG))
    ckpt.restore(path, options=faulty.options).expect_partial()
    assert np.array_equal(ckpt.big, BIG)
    spans = [r["HTTP_RANGE"][6:].split("-") for r in faulty.faults.requests if "HTTP_RANGE" in r]
    assert (
        BIG.size <= sum(int(last) - int(first) + 1 for first, last in spans) < BIG.size + (1 << 20)
    )


def test_an_incremental_save_has_the_server_copy_what_is_unchanged(faulty):
    base = torch.nn.Parameter(torch.rand(1 << 20), requires_grad=False)
    ckpt = keepstep.Checkpoint(base=base, head=torch.zeros(3))
    manager = keepstep.CheckpointManager(
        ckpt, faulty.url, 1, incremental=True, options=faulty.options
    )
    manager.save()
    faulty.faults.requests.clear()
    ckpt.head += 1
    manager.save()
    assert (
        sum(int(request.get("CONTENT_LENGTH") or 0) for request in faulty.faults.requests) < 40_000
    )
    assert torch.equal(
        keepstep.load(faulty.url, framework="torch", options=faulty.options)["base"], base
    )


@pytest.mark.slow
def test_the_command_reads_and_writes_buckets(bucket, monkeypatch, path):
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    keepstep.save(path, {"w": np.arange(3.0)})
    script = f"""
        from keepstep.cli import main
        import sys
        def run(*arguments):
            sys.argv[1:] = arguments
            try:
                main()
            except SystemExit as end:
                assert not end.code, arguments
        run("convert", "{path}", "{bucket.url}/run/ckpt-1", "--to", "keepstep")
        run("convert", "{bucket.url}/run", "{bucket.url}/w.safetensors", "--to", "safetensors")
        run("diff", "{path}", "{bucket.url}/w.safetensors")
        run("verify", "{bucket.url}/run")
        print("LISTING")
        run("ls", "{bucket.url}/run", "--json")
    """
    assert f"{bucket.url}/run/ckpt-1" in json.dumps(
        json.loads(run_python(script).stdout.partition("LISTING")[2])
    )


TRAIN = """
    import sys, numpy as np, keepstep
    ckpt = keepstep.Checkpoint(w=np.zeros(3 << 20, "float32"), step=0)
    manager = keepstep.CheckpointManager(ckpt, sys.argv[1], max_to_keep=2)
    manager.restore_or_initialize()
    assert (ckpt.w == ckpt.step).all()
    print(ckpt.step, flush=True)
    while True:
        ckpt.w += 1
        ckpt.step += 1
        manager.save(ckpt.step)
        print(ckpt.step, flush=True)
"""


@pytest.mark.slow
def test_a_run_that_is_killed_again_and_again_loses_no_acknowledged_save(bucket):
    acknowledged = 0
    for pause in (0.02, 0.08, 0.15, 0.3):
        with start_python(
            TRAIN, f"{bucket.url}/run", env=os.environ | bucket.environment
        ) as process:
            assert acknowledged <= int(process.stdout.readline()) <= acknowledged + 1
            acknowledged = int(process.stdout.readline())
            time.sleep(pause)
            process.send_signal(signal.SIGKILL)
            acknowledged = max([acknowledged, *map(int, process.stdout.read().split())])


def on_a_bucket(rank, url, options):
    ckpt = keepstep.Checkpoint(shared=np.arange(9), own=np.full(2, rank))
    keepstep.CheckpointManager(ckpt, url, options=options).save(1)
    ckpt.own[:] = 7
    keepstep.CheckpointManager(ckpt, url, options=options).restore_or_initialize()
    return ckpt.own.tolist()


@pytest.mark.slow
def test_ranks_save_to_a_bucket_together(bucket):
    assert on_ranks(2, on_a_bucket, f"{bucket.url}/run", bucket.options) == [[0, 0], [1, 1]]


def test_bad_urls_and_settings_and_a_missing_extra_say_what_to_do(faulty, monkeypatch):
    for url in ("s3://", "gs://bucket/a/../b", "az://container/a\n"):
        with pytest.raises(ValueError, match="needs a bucket"):
            keepstep.save(url, {})
    wrong = keepstep.CheckpointOptions(storage=faulty.options.storage | {"no_such_setting": "1"})
    with pytest.raises(ValueError, match="Cannot set up a client.*no_such_setting"):
        keepstep.save(faulty.url, {}, options=wrong)
    assert "dummy-secret" not in repr(faulty.options)
    monkeypatch.setitem(sys.modules, "keepstep.storage.object_store", None)
    with pytest.raises(keepstep.UnsupportedError, match="'cloud' extra"):
        keepstep.save(faulty.url, {}, options=faulty.options)


@pytest.mark.parametrize("way", ["manager", "numbered", "checkpoint", "tensorflow"])
def test_requests_for_a_save_do_not_grow_with_the_checkpoints_kept(faulty, way):
    ckpt, counts = keepstep.Checkpoint(w=np.ones(3)), []
    options = replace(faulty.options, format="tensorflow" if way == "tensorflow" else "keepstep")
    every = keepstep.policies.EverySteps(1)
    manager = keepstep.CheckpointManager(ckpt, f"{faulty.url}/a", 2, keep=every, options=options)
    for step in range(1, 9):
        faulty.faults.requests.clear()
        if way == "checkpoint":
            ckpt.save(f"{faulty.url}/a/ckpt", options=options)
        else:
            manager.save(None if way == "numbered" else step)
        # The timeline is written by the clock, so on a slow machine it may fall into any save.
        counts.append(sum("-timeline-" not in r["RAW_URI"] for r in faulty.faults.requests))
    assert counts[-1] == counts[2] <= 30
    assert names(manager.checkpoints) == [f"ckpt-{step}" for step in range(1, 9)]


@ignoring("resume-differs")  # The second job saves step 1 again.
def test_what_another_process_changes_in_a_bucket_is_seen(bucket):
    def manager():
        ckpt = keepstep.Checkpoint(w=np.ones(3))
        return keepstep.CheckpointManager(ckpt, f"{bucket.url}/a", None, options=bucket.options)

    watcher = manager()
    for step in (1, 2, 3):
        watcher.save(step)
    assert names(watcher.checkpoints) == ["ckpt-1", "ckpt-2", "ckpt-3"]
    (other := manager()).restore_or_initialize()
    other.save(1)
    bucket.client.delete_object(Bucket=bucket.name, Key="a/ckpt-3/manifest.json")
    with warns("damaged-checkpoint", "ckpt-3/manifest.json"):
        assert names(watcher.checkpoints) == ["ckpt-2", "ckpt-1"]


def test_a_large_sibling_is_not_listed_to_its_end(faulty, monkeypatch):
    monkeypatch.setattr("keepstep.storage.object_survey._PAGE", 4)
    for index in range(60):
        faulty.client.put_object(Bucket=faulty.name, Key=f"a/audio/{index}", Body=b"x")
    ckpt = keepstep.Checkpoint(w=np.ones(3))
    manager = keepstep.CheckpointManager(ckpt, f"{faulty.url}/a", 2, options=faulty.options)
    faulty.faults.page = 4
    for step in (1, 2, 3):
        faulty.faults.requests.clear()
        manager.save(step)
    assert sum("continuation-token" in r["QUERY_STRING"] for r in faulty.faults.requests) < 5
    assert names(manager.checkpoints) == ["ckpt-2", "ckpt-3"]
