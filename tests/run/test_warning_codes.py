"""A manager's `harmless=` takes warning codes as well as paths."""

import contextlib
import pickle
import warnings

import numpy as np
import pytest
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, KeepstepWarning
from keepstep.policies import Best, EverySteps
from keepstep.runtime.warnings import WarningScope
from tests.support.files import data_files, flip, names


@contextlib.contextmanager
def recorded():
    """Yields a list that has keepstep's warnings once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield found
    found += [one.message for one in caught if isinstance(one.message, KeepstepWarning)]


def codes(found):
    return [warning.code for warning in found]


class Forgetful:
    """Its state dict omits all of its counters."""

    def __init__(self, *counters):
        vars(self).update(dict.fromkeys(counters, 0))

    def advance(self):
        vars(self).update({name: count + 1 for name, count in vars(self).items()})

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


def train(manager, steps=4):
    with recorded() as found, manager:
        for _ in range(steps):
            manager.checkpoint.obj.advance()
            manager.save()
    return found


def diverged():
    return Checkpoint(weight=torch.nn.Parameter(torch.full((2,), torch.nan)))


def fail(_):
    raise RuntimeError("no dashboard")


@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize(
    ("harmless", "expected"),
    [
        ((), ["not-finite", "on-save-failed"]),
        ("not-finite", ["on-save-failed"]),
        ("on-save-failed", ["not-finite"]),
        (["on-save-failed", "not-finite"], []),
    ],
)
def test_a_code_silences_only_that_warning_of_a_save(run, blocking, harmless, expected):
    manager = CheckpointManager(diverged(), run, blocking=blocking, on_save=fail, harmless=harmless)
    with recorded() as found, manager:
        manager.save(1)
    assert sorted(codes(found)) == expected


@pytest.mark.parametrize("harmless", [(), "damaged-checkpoint"])
@pytest.mark.parametrize("method", ["restore_or_initialize", "rollback"])
def test_a_code_silences_a_warning_of_a_restore(run, method, harmless):
    first = CheckpointManager(Checkpoint(weights=np.ones(4)), run)
    first.save(1)
    first.save(2)
    flip(data_files(run / "ckpt-2")[0], -1)
    manager = CheckpointManager(Checkpoint(weights=np.zeros(4)), run, harmless=harmless)
    with recorded() as found:
        assert names([getattr(manager, method)()]) == ["ckpt-1"]
    assert codes(found) == ([] if harmless else ["damaged-checkpoint"])


@pytest.mark.parametrize("harmless", [(), "unrecognized-checkpoints"])
def test_a_code_silences_a_warning_of_a_listing(run, harmless):
    keepstep.save(run / "other-1", {"step": 1})
    manager = CheckpointManager(Checkpoint(step=0), run, harmless=harmless)
    with recorded() as found:
        assert manager.latest_checkpoint is None
        assert manager.latest_checkpoint is None
    assert codes(found) == ([] if harmless else ["unrecognized-checkpoints"])


@pytest.mark.parametrize("managers", [1, 2])
def test_codes_reach_the_checkpoints_own_saves_and_restores(tmp_path, managers):
    ckpt = diverged()
    CheckpointManager(ckpt, tmp_path / "a", harmless=["not-finite", "pattern-unmatched"])
    if managers == 2:
        CheckpointManager(ckpt, tmp_path / "b")
    with recorded() as found:
        path = ckpt.write(tmp_path / "final", blocking=False)
        ckpt.wait()
        ckpt.restore(path, keep_live="typo")
    assert codes(found) == []


def test_other_managers_and_code_outside_the_manager_still_warn(tmp_path):
    ckpt = diverged()
    quiet = CheckpointManager(ckpt, tmp_path / "a", harmless=["not-finite", "pattern-unmatched"])
    other = CheckpointManager(ckpt, tmp_path / "b")
    with recorded() as found:
        path = quiet.save(1)
        other.save(1)
        diverged().restore(path, keep_live="typo")
    assert codes(found) == ["not-finite", "pattern-unmatched"]
    assert str(tmp_path / "b") in str(found[0])


def test_a_code_changes_neither_the_verdict_nor_what_is_pruned(run):
    weight = torch.nn.Parameter(torch.ones(2))
    ckpt = Checkpoint(**{"not-finite": weight})  # The code must not match this path.
    manager = CheckpointManager(ckpt, run, max_to_keep=1, harmless="not-finite")
    with recorded() as found:
        manager.save(1)
        weight.data.fill_(torch.nan)
        manager.save(2)
        manager.save(3)
    assert (found, manager.last_save.finite) == ([], False)
    assert names(manager.checkpoints) == ["ckpt-1", "ckpt-3"]


def test_paths_and_codes_mix(run):
    ckpt = Checkpoint(obj=Forgetful("logged", "needed"))
    harmless = ["obj/logged", "on-save-failed"]
    found = train(CheckpointManager(ckpt, run, on_save=fail, harmless=harmless))
    assert [(one.code, one.paths) for one in found] == [("untracked-state", ("obj/needed",))]


def test_once_means_once_for_each_manager(tmp_path):
    for folder in ("a", "b"):
        ckpt = Checkpoint(obj=Forgetful("count"))
        found = train(CheckpointManager(ckpt, tmp_path / folder, 1, keep=Best("loss")), steps=6)
        assert sorted(codes(found)) == ["metric-missing", "untracked-state"]


def test_gradients_are_reported_once_by_the_first_manager_that_does_not_ignore_them(tmp_path):
    model = torch.nn.Linear(2, 2)
    ckpt = Checkpoint(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    for folder, harmless, expected in (
        ("a", "untracked-gradients", []),
        ("b", (), [("untracked-gradients", ("optimizer",))]),
        ("c", (), []),
    ):
        manager = CheckpointManager(ckpt, tmp_path / folder, harmless=harmless)
        model(torch.ones(2)).sum().backward()
        with recorded() as found:
            manager.save(1)
        assert [(one.code, one.paths) for one in found] == expected


def test_paths_has_all_paths_although_the_message_does_not(tmp_path):
    letters = "abcdefghijkl"
    (untracked,) = train(CheckpointManager(Checkpoint(obj=Forgetful(*letters)), tmp_path / "a"))
    weights = {name: torch.nn.Parameter(torch.full((2,), torch.nan)) for name in letters}
    with recorded() as found:
        CheckpointManager(Checkpoint(obj=weights), tmp_path / "b").save(1)
    for warning in (untracked, *found):
        assert warning.paths == tuple(f"obj/{name}" for name in letters)
        assert "obj/l" not in str(warning)
    assert codes(found) == ["not-finite"]


def test_a_call_that_does_not_save_activates_no_scope(run, monkeypatch):
    manager = CheckpointManager(Checkpoint(step=0), run, when=EverySteps(100))
    monkeypatch.delattr(WarningScope, "active")
    assert manager.save(1) is None


def test_a_warning_survives_pickling(run):
    (warning,) = train(CheckpointManager(Checkpoint(obj=Forgetful("count")), run))
    copy = pickle.loads(pickle.dumps(warning))
    assert (type(copy), str(copy)) == (KeepstepWarning, str(warning))
    assert (copy.code, copy.paths) == ("untracked-state", ("obj/count",))
