"""Incremental saves of replay buffers, of which a few rows change between two saves."""

import errno
import os
import re
import shutil
import signal

import numpy as np
import pytest
import safetensors.numpy
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, Mirror
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.policies import EverySteps
from tests.support import buffers, files
from tests.support.buffers import Meter, Ring, noise
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.warns import ignoring, warns

# A `Ring` changes the tracked arrays through views of its own.
pytestmark = ignoring("untracked-object")
MOST_FILES = 120


def manager_of(state, run, max_to_keep=2, **how):
    return CheckpointManager(Checkpoint(buffer=state), run, max_to_keep, incremental=True, **how)


def shares_written(ring, manager, saves, share=0.01, meter=None):
    """Advance and save several times, and return the share of the buffer that each save wrote."""
    meter, shares = meter or Meter(), []
    for _ in range(saves):
        ring.advance(share)
        path = manager.save()
        manager.wait()
        shares.append(meter.added(path) / ring.size)
    assert_same(keepstep.load(path)["buffer"], ring.state)
    return shares


@pytest.mark.parametrize(
    "layout",
    [
        buffers.one_array,
        buffers.views,
        buffers.named_views,
        buffers.transitions,
        buffers.environments_first,
        buffers.array_for_each_environment,
        buffers.fortran_order,
        buffers.three_buffers,
    ],
)
def test_a_change_of_1_percent_writes_under_5_also_at_the_wrap_and_after_a_restart(layout, run):
    ring, meter = layout(), Meter()
    shares = shares_written(ring, manager_of(ring.state, run), 5, meter=meter)
    again = layout()
    manager = manager_of(again.state, run)
    manager.restore_or_initialize()
    assert_same(again.state, ring.state)
    shares += shares_written(again, manager, 2, meter=meter)
    assert shares[0] > 1
    assert max(shares[1:]) < 0.05


@pytest.mark.slow
def test_a_buffer_whose_stripes_have_several_chunks(run):
    array = np.zeros((1_000_000, 1000), np.uint8)
    ring, manager, meter, sizes = Ring(array, [array]), manager_of(array, run, 1), Meter(), []
    for _ in range(4):
        ring.advance()
        sizes.append(meter.added(manager.save()))
    assert max(sizes[1:]) < 0.05 * array.nbytes
    array[::1000] = 7
    manager.restore_or_initialize()
    assert array.sum(dtype=np.int64) == 0.04 * array.size
    assert (array[975_000:].min(), array[:15_000].min()) == (1, 1)
    shutil.rmtree(run)


@pytest.mark.parametrize("how", [{"blocking": False}, {"blocking": False, "overlap": True}])
def test_a_background_save_holds_the_buffer_as_it_was_at_the_call(how, run):
    ring, meter, shares = buffers.one_array(), Meter(), []
    with manager_of(ring.state, run, **how) as manager:
        for _ in range(4):
            path, expected = manager.save(), ring.state.copy()
            ring.advance()
            manager.wait()
            shares.append(meter.added(path) / ring.size)
            assert_same(keepstep.load(path)["buffer"], expected)
    assert max(shares[1:]) < 0.05


@pytest.mark.slow
def test_hundreds_of_saves_stay_small_and_in_few_files(run):
    ring, meter = buffers.transitions(), Meter()
    manager, shares, counts = manager_of(ring.state, run, 1), [], []
    for _ in range(250):
        ring.advance()
        shares.append(meter.added(path := manager.save()) / ring.size)
        counts.append(len(files.data_files(path)))
    assert max(shares[1:]) < 0.05
    assert max(counts) <= MOST_FILES
    assert files.entries(run) == ["ckpt-250"]
    assert_same(keepstep.load(run)["buffer"], ring.state)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["slice", "list"])
def test_a_buffer_that_grows_stays_in_few_files(layout, run):
    rows, meter, shares, counts = noise(400, 100, 1000, dtype="uint8"), Meter(), [], []
    manager = manager_of(None, run, 1)
    for length in range(200, 401):
        held = rows[:length].reshape(-1, 1000) if layout == "slice" else list(rows[:length])
        manager.checkpoint.buffer = held
        shares.append(meter.added(path := manager.save()) / rows[:length].nbytes)
        counts.append(len(files.data_files(path)))
    assert max(counts) <= MOST_FILES
    assert max(shares[1:]) < 0.05
    assert_same(keepstep.load(run)["buffer"], held)


def test_a_checkpoint_that_was_not_incremental_is_built_on_after_one_full_save(run):
    ring = buffers.transitions()
    CheckpointManager(Checkpoint(buffer=ring.state), run).save()
    manager = manager_of(ring.state, run)
    manager.restore_or_initialize()
    assert max(shares_written(ring, manager, 4)[1:]) < 0.05


def test_a_buffer_that_is_refilled_once_stays_in_stripes(run):
    ring, meter = buffers.one_array(), Meter()
    manager = manager_of(ring.state, run)
    shares_written(ring, manager, 2, meter=meter)
    assert shares_written(ring, manager, 1, share=1, meter=meter)[0] > 1
    assert max(shares_written(ring, manager, 2, meter=meter)) < 0.05


def test_a_buffer_that_was_refilled_at_every_save_is_recognised_later(run):
    ring, meter = buffers.one_array(), Meter()
    manager = manager_of(ring.state, run)
    shares_written(ring, manager, 5, share=1, meter=meter)
    assert len(files.data_files(manager.latest_checkpoint)) == 1
    assert max(shares_written(ring, manager, 4, meter=meter)[2:]) < 0.05


def test_separate_arrays_that_are_filled_in_turn_are_recognised(run):
    rows = [noise(60_000, seed=seed) for seed in range(100)]
    manager, meter, sizes = manager_of(rows, run), Meter(), []
    for row in rows[:6]:
        row += 1
        sizes.append(meter.added(manager.save()))
    assert max(sizes[3:]) < 0.05 * 100 * rows[0].nbytes
    assert_same(keepstep.load(run)["buffer"], rows)


def test_a_change_that_stays_in_one_view_stays_small(run):
    ring, meter = buffers.views(), Meter()
    manager, sizes = manager_of(ring.state, run), []
    for _ in range(5):
        ring.state[7] += 1
        sizes.append(meter.added(manager.save()))
    assert max(sizes[1:]) < 0.05 * ring.size


def test_priorities_and_a_model_that_change_throughout_leave_the_buffer_alone(run):
    ring, model = buffers.one_array(), torch.nn.Linear(100, 100)
    priorities = noise(len(ring.state))
    ckpt = Checkpoint(buffer=ring.state, priorities=priorities, model=model)
    manager, meter, sizes = CheckpointManager(ckpt, run, incremental=True), Meter(), []
    for _ in range(5):
        ring.advance()
        priorities += 1
        model.weight.data.add_(1)
        sizes.append(meter.added(manager.save()))
    assert max(sizes[1:]) < 0.05 * ring.size


@pytest.mark.parametrize("trained", [r".*", r"layer1[01]_", r"layer(9|1.)_q", r".*_bias"])
def test_weights_without_flags_are_not_cut_into_stripes(trained, run):
    shapes = {"q": (256, 256), "up": (256, 1024), "down": (1024, 256), "bias": (256,)}
    tree = {f"layer{n}_{k}": noise(*shape) for n in range(12) for k, shape in shapes.items()}
    changing = [array for key, array in tree.items() if re.match(trained, key)]
    manager = manager_of(tree, run)
    for _ in range(4):
        for array in changing:
            array += 1
        assert len(files.data_files(manager.save())) <= 2
    assert manager.last_save.bytes_written == sum(array.nbytes for array in changing)


def test_dense_training_gets_the_files_of_a_full_save(run, path):
    model = torch.nn.Linear(2000, 2500)
    ckpt = Checkpoint(model=model, optimizer=torch.optim.Adam(model.parameters()))
    manager = CheckpointManager(ckpt, run, 1, incremental=True)
    for _ in range(3):
        model(torch.randn(2000)).sum().backward()
        ckpt.optimizer.step()
        (ours,), (full,) = files.data_files(manager.save()), files.data_files(ckpt.write(path))
        assert ours.read_bytes() == full.read_bytes()


def test_an_array_that_stops_changing_amid_dense_training_is_noticed(run):
    tree = [noise(1000, seed=seed) for seed in range(40)]
    manager = manager_of(tree, run)
    for number in range(14):
        for array in tree if number < 4 else tree[:13] + tree[14:]:
            array += 1
        manager.save()
    assert manager.last_save.bytes_written == 39 * 4000
    assert_same(keepstep.load(run)["buffer"], tree)


def test_the_layout_of_a_save_is_not_applied_to_another_checkpoint(run):
    tree = {"still": noise(1 << 19), "moving": noise(9)}
    manager = manager_of(tree, run, 9)
    for value in (1, 2):
        tree["still"][0] = value
        for _ in range(4):
            tree["moving"] += 1
            manager.save()
    for step in (5, 6, 7, 8):  # The last one left has the same files, but the earlier value.
        keepstep.delete(run / f"ckpt-{step}")
    tree["moving"] += 1
    assert_same(keepstep.load(manager.save())["buffer"], tree)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_changes_comes_back(seed, run, monkeypatch):
    """Small arrays count as buffers here, so that odd shapes and dtypes are cut in odd places."""
    monkeypatch.setattr("keepstep.formats.native.buffers._SMALLEST_BUFFER", 1)
    monkeypatch.setattr("keepstep.formats.native.buffers._SMALLEST_SHARE", 1)
    monkeypatch.setattr("keepstep.formats.native.rings._SMALLEST_DIVIDED_BLOCK", 1)
    rng, tree = np.random.default_rng(seed), {}
    shapes = [(), (0, 3), (1,), (300,), (300, 7), (301, 2, 3), (3, 300, 5), (2, 2, 70), (5, 3)]
    dtypes = ["uint8", "float16", "float32", "complex128", "S3", "U2", "bool"]
    manager = manager_of(tree, run, harmless="*")
    for _ in range(25):
        for _ in range(3):
            key, action = f"{'abc'[rng.integers(3)]}{rng.integers(5)}", rng.integers(8)
            if key not in tree or action == 0:
                shape, dtype = shapes[rng.integers(len(shapes))], rng.choice(dtypes)
                tree[key] = noise(*shape, dtype=dtype, seed=rng.integers(99))
            elif action == 1:
                del tree[key]
            elif action < 4 and (array := tree[key]).ndim:
                tree[key] = np.concatenate([array, array[:9]]) if action == 2 else array[:-9].copy()
            elif (array := tree[key]).size:
                first, count = rng.integers(array.size), rng.choice([1, 20, array.size])
                window = array.reshape(-1)[first : first + count]
                window[:] = noise(len(window), dtype=array.dtype, seed=rng.integers(99))
        path = manager.save()
        assert_same(keepstep.load(path)["buffer"], tree)
        assert len(files.data_files(path)) <= MOST_FILES


@pytest.fixture
def saved(run):
    """A buffer, and its manager after three saves, of which the last crosses the wrap-around."""
    ring = buffers.one_array()
    shares_written(ring, manager := manager_of(ring.state, run), 3)
    return ring, manager


def test_a_folder_restores_by_itself_and_holds_plain_safetensors(saved, run, tmp_path):
    ring, _ = saved
    alone = shutil.copytree(run / "ckpt-3", tmp_path / "alone")
    shutil.rmtree(run)
    restored, joined = np.zeros_like(ring.state), np.zeros_like(ring.state)
    Checkpoint(buffer=restored).restore(alone).assert_consumed()
    for file in files.data_files(alone):
        for name, rows in safetensors.numpy.load_file(file).items():
            first, last = re.fullmatch(r"buffer\[(\d+):(\d+),0:250]", name).groups()
            joined[int(first) : int(last)] = rows
    assert_same([restored, joined], [ring.state] * 2)


def test_pruning_frees_the_old_stripes_and_keeps_the_shared_ones(run):
    ring, states = buffers.one_array(), []
    manager = manager_of(ring.state, run, 3)
    for _ in range(12):
        ring.advance()
        manager.save()
        states = [*states[-2:], ring.state.copy()]
    assert_same([keepstep.load(path)["buffer"] for path in manager.checkpoints], states)
    sizes = {file.stat().st_ino: file.stat().st_size for file in run.glob("*/data-*")}
    assert sum(sizes.values()) < 1.1 * ring.size


def test_saving_over_the_same_step_links_its_own_files(saved, run):
    (ring, manager), meter = saved, Meter()
    meter.added(run / "ckpt-3")
    ring.advance()
    assert meter.added(manager.save(3)) < 0.05 * ring.size
    assert_same(keepstep.load(run / "ckpt-3")["buffer"], ring.state)


def test_without_hard_links_all_is_written_and_little_is_read(run, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    read, verify = [], OpenCheckpoint.verify_file
    monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(OpenCheckpoint, "verify_file", lambda *a: read.append(a) or verify(*a))
    ring = buffers.one_array()
    assert min(shares_written(ring, manager_of(ring.state, run), 3)) > 1
    assert len(read) <= 2 * 3


def _delete(file):
    file.unlink()


def _truncate(file):
    os.truncate(file, 5000)


def _overwrite(file):
    files.flip(file, -1)


def _decay(file):
    """Damage a file as a disk does, which leaves its modification time alone."""
    before = file.stat()
    files.flip(file, -1)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def shared_file(folder):
    return next(file for file in files.data_files(folder)[20:] if file.stat().st_nlink > 1)


@pytest.mark.parametrize("damage", [_delete, _truncate, _overwrite])
def test_a_stripe_that_was_damaged_after_its_verification_is_not_linked(damage, saved, run):
    (ring, manager), meter = saved, Meter()
    meter.added(run / "ckpt-3")
    damage(file := shared_file(run / "ckpt-3"))
    with warns("damaged-shared-file", file.name):
        assert shares_written(ring, manager, 1, meter=meter)[0] < 0.06


@pytest.mark.parametrize("after", ["a restart", "100 saves", "an hour"])
def test_silent_damage_is_found_when_a_stripe_is_verified_again(after, saved, run, monkeypatch):
    ring, manager = saved
    if after == "a restart":
        manager = manager_of(ring.state, run)
        manager.restore_or_initialize()
    elif after == "100 saves":
        monkeypatch.setattr("keepstep.formats.native.incremental._VERIFY_AFTER_SAVES", 2)
    else:
        monkeypatch.setattr("keepstep.formats.native.linking._VERIFY_AFTER_SECONDS", 0)
    _decay(shared_file(run / "ckpt-3"))
    with warns("damaged-shared-file"):
        shares_written(ring, manager, 1)


def test_nan_in_a_linked_stripe_is_still_known(run):
    table = torch.nn.Embedding(24_000, 250)
    table.weight.data[5000] = torch.nan
    manager = CheckpointManager(Checkpoint(table=table), run, incremental=True)
    with warns("not-finite"):
        manager.save()
    for row in range(4):
        table.weight.data[-1 - row] += 1
        manager.save()
        assert manager.last_save.finite is False
    assert manager.last_save.bytes_written < 0.05 * table.weight.nbytes


def test_stripes_do_not_change_the_checksum_of_the_weights(run, tmp_path):
    ring, sums = buffers.one_array(), []
    for folder, incremental in ((run, True), (tmp_path / "full", False)):
        manager = CheckpointManager(Checkpoint(w=ring.state), folder, incremental=incremental)
        sums.append(files.manifest(manager.save(metrics={"loss": 1}))["head"]["weights_checksum"])
    assert sums[0] == sums[1] != ""


def test_equal_arrays_that_were_cut_differently_fit_one_live_array(run):
    ring = buffers.one_array()
    weight = torch.nn.Parameter(torch.from_numpy(ring.state.copy()), requires_grad=False)
    ckpt = Checkpoint(a=torch.from_numpy(ring.state), b=weight)
    manager = CheckpointManager(ckpt, run, incremental=True)
    for _ in range(3):
        ring.advance()
        manager.save()
    weight.copy_(ckpt.a)
    chunks = files.manifest(path := manager.save())["body"]["table"]["chunks"]
    assert len({sum(chunk[0] == array for chunk in chunks) for array in (0, 1)}) == 2
    tied = torch.zeros_like(ckpt.a)
    Checkpoint(a=tied, b=tied).restore(path).assert_consumed()
    assert torch.equal(tied, ckpt.a)


KILLED = """
    import itertools, os, signal, sys
    import keepstep
    from keepstep.storage.local import LocalStore
    from tests.support import buffers

    ring, method = buffers.one_array(), sys.argv[2]
    manager = keepstep.CheckpointManager(
        keepstep.Checkpoint(buffer=ring.state), sys.argv[1], 1, incremental=True
    )
    for _ in range(2):
        ring.advance()
        manager.save()
    calls, real = itertools.count(1), getattr(os if method == "unlink" else LocalStore, method)

    def die(*args):
        if ".keepstep" not in str(args) and next(calls) == int(sys.argv[3]):
            os.kill(os.getpid(), signal.SIGKILL)
        return real(*args)

    setattr(os if method == "unlink" else LocalStore, method, die)
    ring.advance()
    manager.save()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "call", "step"),
    [("link", 20, 2), ("create", 2, 2), ("replace", 1, 2), ("unlink", 20, 3)],
)
def test_a_kill_during_a_save_costs_only_that_save(method, call, step, run):
    run_python(KILLED, run, method, call, status=-signal.SIGKILL)
    expected, ring, meter = buffers.one_array(), buffers.one_array(seed=1), Meter()
    for _ in range(step):
        expected.advance()
    manager = manager_of(ring.state, run, 1)
    meter.added(manager.restore_or_initialize())
    assert_same(ring.state, expected.state)
    assert shares_written(ring, manager, 1, meter=meter)[0] < 0.05
    assert files.entries(run) == [f"ckpt-{step + 1}"]


def test_a_mirror_that_gets_every_other_save_receives_only_the_changed_stripes(run, tmp_path):
    ring, meter, shares = buffers.one_array(), Meter(), []
    with manager_of(
        ring.state, run, mirror=Mirror(tmp_path / "safe", when=EverySteps(2))
    ) as manager:
        for step in range(1, 9):
            ring.advance(0.005)
            manager.save(step)
            if step % 2 == 0:
                manager.wait_for_mirror()
                shares.append(meter.added(tmp_path / "safe" / f"ckpt-{step}") / ring.size)
    assert max(shares[1:]) < 0.05
    assert_same(keepstep.load(tmp_path / "safe")["buffer"], ring.state)


def test_a_damaged_stripe_in_the_mirror_is_sent_again(run, tmp_path):
    ring, safe = buffers.one_array(), tmp_path / "safe"
    manager = manager_of(ring.state, run, mirror=Mirror(safe))
    for _ in range(2):
        ring.advance()
        manager.save()
        manager.wait_for_mirror()
    _overwrite(shared_file(safe / "ckpt-2"))
    with warns("damaged-shared-file"), manager:
        manager.save()
    assert_same(keepstep.load(safe / "ckpt-3")["buffer"], ring.state)


def test_the_command_sees_whole_arrays(saved, run, path, tmp_path):
    ring, _ = saved
    keepstep.save(path, {"buffer": ring.state})
    striped, whole = (as_json("show", one, "--stats")["items"] for one in (run, path))
    assert striped == whole
    keepstep_command("diff", run / "ckpt-3", path)
    assert "buffer" in keepstep_command("diff", run / "ckpt-2", path, status=1).output
    keepstep_command("convert", run, tmp_path / "one.safetensors")
    assert_same(safetensors.numpy.load_file(tmp_path / "one.safetensors"), {"buffer": ring.state})
    keepstep_command("copy", run, tmp_path / "copy")
    assert shared_file(tmp_path / "copy" / "ckpt-3")
    keepstep_command("verify", run)
    _overwrite(shared_file(run / "ckpt-3"))
    assert "buffer" in keepstep_command("verify", run / "ckpt-3", status=1).output
