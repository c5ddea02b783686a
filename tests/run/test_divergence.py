"""Saves record whether they are finite, the last finite one stays, and a run can go back to it."""

import json
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, CheckpointOptions
from keepstep.formats import finite
from keepstep.manifest import dtypes
from tests.support import codes
from tests.support.files import data_files, edit_manifest, entries, flip, names
from tests.support.processes import run_python
from tests.support.warns import warns

NAN, INF = float("nan"), float("inf")
SMALL = [name for name in dir(ml_dtypes) if "float" in name and dtypes.find(name)]


@pytest.mark.parametrize("dtype", ["float16", *SMALL])
def test_every_value_of_a_small_type_is_told_as_numpy_tells_it(dtype):
    size, bits = dtypes.get(dtype).size, ml_dtypes.finfo(dtypes.to_numpy(dtype)).bits
    patterns = np.arange(1 << bits, dtype=f"u{size}")
    patterns = patterns[(patterns % 128 < 3) | (patterns % 128 > 125)] if size > 1 else patterns
    with np.errstate(invalid="ignore"):
        values = patterns.view(dtypes.to_numpy(dtype)).astype(np.float32)
    expected = np.isinf(values) * finite.INFINITE + np.isnan(values) * finite.NAN
    found = [finite.worst(dtypes.bytes_of(patterns[i : i + 1]), dtype) for i in range(len(values))]
    assert found == expected.tolist()


@pytest.mark.parametrize("dtype", ["float32", "float64", "complex64", "complex128"])
def test_the_extremes_of_a_wide_type_are_told_apart(dtype):
    most = np.finfo(dtype).max
    for value, kind in ((most, finite.FINITE), (INF, finite.INFINITE), (NAN, finite.NAN)):
        for signed in (value, -value):
            assert (
                finite.worst(dtypes.bytes_of(np.array([1, signed, signed], dtype)), dtype) == kind
            )


def trained():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return Checkpoint(
        model=model,
        optimizer=optimizer,
        mask=torch.full((2,), -INF),
        best=np.array(INF),
        history=np.array([0.5, NAN]),
        mean=np.zeros(2),
        grads=[model.weight.grad],
        counts=np.full(2, -1),
    )


SPOIL = {
    "model/weight": lambda c, value: c.model.weight.data.fill_(value),
    "optimizer/state/model/bias/exp_avg_sq": lambda c, value: c.optimizer.state[c.model.bias][
        "exp_avg_sq"
    ].fill_(value),
    "mean": lambda c, value: c.mean.fill(value),
    "grads/0": lambda c, value: c.grads[0].fill_(value),
}
WAYS = {
    "blocking": {},
    "background": {"blocking": False},
    "incremental": {"incremental": True},
    "tensorflow": {"options": CheckpointOptions("tensorflow")},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [NAN, -INF])
@pytest.mark.parametrize("key", SPOIL)
def test_what_counts_as_divergence_warns_once_and_spares_the_last_finite(run, key, value, way):
    diverges = key.startswith(("model", "optimizer")) or (key == "mean" and value is NAN)
    ckpt, reports = trained(), []
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        with CheckpointManager(ckpt, run, 2, on_save=reports.append, **WAYS[way]) as manager:
            for step in range(1, 7):
                if step == 3:
                    SPOIL[key](ckpt, value)
                manager.save(step)
    assert [report.finite for report in reports] == [True, True] + [not diverges] * 4
    is_expected = [codes.matches(w.message, "not-finite", run / "ckpt-3", key) for w in told]
    assert is_expected == [True] * diverges
    assert names(manager.checkpoints) == ["ckpt-2", "ckpt-5", "ckpt-6"][int(not diverges) :]


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("at", [0, (1 << 20) - 1025, (1 << 20) - 1024, -1])
def test_one_nan_is_found_and_named_wherever_it_lies(path, at, blocking):
    sizes = {"first": 3, "empty": 0, "large": 5 << 20, "last": 3}
    model = torch.nn.ParameterDict({name: torch.zeros(size) for name, size in sizes.items()})
    model["large"].data[at] = NAN
    ckpt = Checkpoint(model=model, wide=np.full(3, INF), narrow=np.ones(3, "float16"))
    with warns("not-finite", paths=["model/large"]):
        ckpt.write(path, blocking=blocking)
        ckpt.wait()
    with keepstep.load_checkpoint(path) as reader:
        assert reader.finite is False


@pytest.fixture
def diverged(run):
    """Steps 1 to 3 are finite, and 4 and 5 are not."""
    ckpt = Checkpoint(w=np.zeros(2), gaps=np.full(2, NAN))
    manager = CheckpointManager(ckpt, run, None)
    with warns("not-finite", "ckpt-4"):
        for step in range(1, 6):
            ckpt.w[:] = step if step < 4 else NAN
            manager.save(step)
    return manager


def anew(run, **settings):
    return CheckpointManager(Checkpoint(w=np.zeros(2), gaps=np.zeros(2)), run, **settings)


@pytest.mark.parametrize("same_process", [True, False])
def test_rollback_takes_the_newest_finite_and_the_run_goes_on_from_it(diverged, run, same_process):
    manager = diverged if same_process else anew(run)
    assert names([manager.rollback()]) == ["ckpt-3"]
    assert manager.checkpoint.w[0] == 3
    assert names([manager.rollback(before=3)]) == ["ckpt-2"]
    manager.restore_status.assert_consumed()
    manager.save(3)
    assert manager.last_save.finite
    assert names([anew(run).restore_or_initialize()]) == ["ckpt-3"]
    manager.checkpoint.w[0] = NAN
    with warns("not-finite", "ckpt-4"):
        manager.save(4)


def test_rollback_passes_over_damage_and_says_when_nothing_is_left(diverged, run):
    flip(data_files(run / "ckpt-3")[0], -1)
    diverged.checkpoint.gaps[:] = diverged.checkpoint.w[:] = 0  # Or they could stand in.
    with warns("damaged-checkpoint", "ckpt-3"):
        assert names([diverged.rollback()]) == ["ckpt-2"]
    with pytest.raises(keepstep.NotFoundError, match="no finite checkpoint below step 1"):
        diverged.rollback(before=1)
    assert diverged.checkpoint.w[0] == 2


def test_rollback_takes_the_keywords_of_restore(diverged, run):
    manager = CheckpointManager(Checkpoint(v=np.zeros(2), gaps=np.zeros(2)), run)
    manager.rollback(rename={"v": "w"})
    assert manager.checkpoint.v[0] == 3


def test_rollback_reads_checkpoints_that_have_no_record(diverged, run):
    for folder in run.glob("ckpt-*"):
        edit_manifest(folder, lambda head, _: head.pop("finite"))
    assert names([diverged.rollback()]) == ["ckpt-3"]


def test_a_new_process_does_not_take_the_nan_for_a_placeholder(diverged, run):
    manager = anew(run, max_to_keep=1)
    with warns("not-finite", "ckpt-5", "rollback()"):
        manager.restore_or_initialize()
    with warns("not-finite", paths=["w"]):
        manager.save(6)
    assert entries(run) == ["ckpt-3", "ckpt-6"]


def test_nor_does_one_that_has_loaded_the_values_by_itself(diverged, run):
    manager = anew(run, max_to_keep=1)
    vars(manager.checkpoint).update(keepstep.load(run))
    with warns("not-finite|not-resumed") as caught:
        manager.save(6)
    assert not any(codes.matches(one.message, "not-finite", "gaps") for one in caught)
    assert manager.last_save.finite is False


def test_the_only_finite_checkpoint_is_not_overwritten_by_one_that_is_not(run):
    manager = anew(run)
    manager.save(1)
    manager.checkpoint.w[0] = NAN
    with pytest.raises(FileExistsError, match="only finite checkpoint"):
        manager.save(1)
    assert keepstep.load(run)["w"][0] == 0


def test_the_command_marks_what_is_not_finite(diverged, run, tmp_path):
    script = "from keepstep.cli import main; main()"
    lines = run_python(script, "ls", run).stdout.splitlines()
    assert [line.split()[0] for line in lines if "not finite" in line] == ["ckpt-4", "ckpt-5"]
    run_python(script, "convert", run, tmp_path / "copy")
    listed = json.loads(run_python(script, "ls", tmp_path / "copy", "--json").stdout)
    assert listed["checkpoints"][0]["finite"] is False
