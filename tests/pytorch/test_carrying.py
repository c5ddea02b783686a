"""The status of a restore, and what becomes of values that stay pending."""

import pytest
import torch
from torch import nn, optim

import keepstep
from keepstep import Checkpoint
from tests.support import codes, files
from tests.support.compare import assert_same
from tests.support.files import entries
from tests.support.models import Net, slots, trained, weights
from tests.support.processes import run_python
from tests.support.warns import ignoring, warns

ASSERTIONS = ("assert_consumed", "assert_existing_objects_matched", "assert_nontrivial_match")
expected_warning = ignoring("unclaimed-values")


def failing(status):
    failed = []
    for name in ASSERTIONS:
        try:
            result = getattr(status, name)()
        except AssertionError:
            failed.append(name)
        else:
            assert result is status
    return tuple(failed)


def contents(path):
    with keepstep.load_checkpoint(path) as reader:
        return {key: reader.get_tensor(key) for key in sorted(reader.keys())}


def test_each_assertion_fails_for_its_own_reason(path):
    Checkpoint(model=Net("ab")).write(path)
    assert failing(Checkpoint(model=Net("ab")).restore(path)) == ()
    assert failing(Checkpoint(model=Net("a")).restore(path)) == ASSERTIONS[:1]
    assert failing(Checkpoint(model=Net("abc")).restore(path, partial=True)) == ASSERTIONS[:2]
    assert failing(Checkpoint().restore(path)) == ASSERTIONS[::2]


def test_restoring_none_fails_every_assertion_and_does_no_harm():
    model = Net("a")
    before, status = weights(model), Checkpoint(model=model).restore(None)
    assert failing(status) == ASSERTIONS
    status.initialize_or_restore().expect_partial()
    assert_same(weights(model), before)
    assert (status.restored, status.missing) == ([], ["model/a/weight", "model/a/bias"])


def test_the_status_is_live_and_prints_as_a_line(path):
    ckpt = Checkpoint(model=Net("a"))
    status = ckpt.restore(Checkpoint(model=Net("ab"), log=[1, 2], step=1).write(path))
    ckpt.new = torch.zeros(1)
    assert str(status) == (
        f"<RestoreStatus of {path}: 2 restored, 1 missing (new), "
        "4 pending (model/b/weight, model/b/bias, log and 1 more)>"
    )


UNBUILT = {
    "empty": Checkpoint,
    "placeholders": lambda: Checkpoint(model=None, optimizer=None),
    "no-layers": lambda: Checkpoint(model=nn.Module()),
    "lazy": lambda: Checkpoint(model=nn.ModuleDict({"a": nn.LazyLinear(4)})),
    "half": lambda: Checkpoint(model=(net := Net("b")), optimizer=optim.Adam(net.parameters())),
}


@expected_warning
@pytest.mark.parametrize("blocking", [True, False])
@pytest.mark.parametrize("kind", UNBUILT)
def test_restoring_into_the_unbuilt_and_saving_at_once_loses_nothing(
    path, tmp_path, kind, blocking
):
    old = trained()
    Checkpoint(model=old[0], optimizer=old[1], log={"loss": [1.0]}).write(path)
    ckpt = UNBUILT[kind]()
    ckpt.restore(path)
    copied = ckpt.write(tmp_path / "copy", blocking=blocking)
    assert_same(contents(copied), contents(path))

    new = trained(0, Net("ba"))
    again = Checkpoint(model=new[0], optimizer=new[1], log={})
    again.restore(copied).assert_consumed()
    assert_same((slots(*new), again.log), (slots(*old), {"loss": [1.0]}))


@expected_warning
def test_what_a_rename_left_behind_is_carried_under_its_saved_path(path, tmp_path):
    ckpt = Checkpoint(body=nn.Linear(4, 4))
    ckpt.restore(Checkpoint(model=Net()).write(path), rename={"body": "model/a"})
    keys = list(contents(ckpt.write(tmp_path / "next")))
    assert keys == ["body/bias", "body/weight", "model/b/bias", "model/b/weight"]


def test_the_next_save_warns_once_and_expect_partial_ends_warning_and_carrying(path, tmp_path):
    old = Net()
    ckpt = Checkpoint(model=Net("a"))
    status = ckpt.restore(Checkpoint(model=old).write(path))
    keepstep.save(tmp_path / "unrelated", {"x": 1})
    with warns("unclaimed-values", "model/b/weight", "carried") as caught:
        ckpt.write(tmp_path / "1")
    assert caught[0].filename == __file__
    assert len(contents(ckpt.write(tmp_path / "2"))) == 4
    status.expect_partial()
    assert len(contents(ckpt.write(tmp_path / "3"))) == 2
    ckpt.model.b = nn.Linear(4, 4)
    assert_same(weights(ckpt.model), weights(old))


@pytest.mark.parametrize("expected", [False, True])
def test_the_exit_warns_of_what_was_never_claimed(path, expected):
    keepstep.save(path, {"a": 1, "forgotten": 2})
    script = f"""
        import sys, keepstep
        status = keepstep.Checkpoint(a=0).restore(sys.argv[1])
        status.expect_partial() if {expected} else None
        del status
    """
    lines = run_python(script, path).stderr.splitlines()
    assert sum(codes.matches(line, "unclaimed-values", "forgotten") for line in lines) == (
        not expected
    )


@expected_warning
@pytest.mark.parametrize("blocking", [True, False])
def test_pruning_cannot_strand_a_pending_value_or_be_held_up_by_one(run, blocking):
    old = Net()
    keepstep.CheckpointManager(Checkpoint(model=old), run).save(0)
    ckpt = Checkpoint(model=Net("a"))
    with keepstep.CheckpointManager(ckpt, run, 1, blocking=blocking) as manager:
        manager.restore_or_initialize()
        for step in (1, 2, 3):
            manager.save(step)
    assert entries(run) == ["ckpt-3"]
    assert files.held_under(run) == [str(files.data_files(run / "ckpt-3")[0])]
    ckpt.model.b = nn.Linear(4, 4)
    assert_same(weights(ckpt.model), weights(old))
