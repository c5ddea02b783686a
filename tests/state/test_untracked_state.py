"""A manager warns of attributes that change and are in no checkpoint, and of nothing else."""

import collections
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import keepstep
from keepstep import Attributes, Checkpoint, CheckpointManager, KeepstepWarning
from keepstep.checks.untracked_state.check import FULL_INSPECTIONS
from tests.support import codes
from tests.support.warns import warns


class Forgetful:
    """Saves its count, and not its `extra`."""

    def __init__(self, extra=0):
        self.count, self.extra = 0, extra

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Helper:
    def __init__(self):
        self.total = 0.0


def save_after_each(ckpt, folder, change, saves=3, **options):
    with CheckpointManager(ckpt, folder, **options) as manager:
        for step in range(saves):
            change()
            manager.save(step)


def setting(new):
    return lambda obj: setattr(obj, "extra", new(obj.extra))


CHANGES = {
    "int": (lambda: 0, setting(lambda old: old + 7)),
    "float": (lambda: 1.0, setting(lambda old: old / 2)),
    "bool": (lambda: False, setting(lambda old: not old)),
    "array": (lambda: np.zeros(3), lambda obj: np.add(obj.extra, 1, out=obj.extra)),
    "large array": (lambda: np.zeros(10**6), lambda obj: np.add(obj.extra, 1, out=obj.extra)),
    "tensor": (lambda: torch.zeros(3), lambda obj: obj.extra.data.add_(1)),
    "one value of a large tensor": (lambda: torch.zeros(10**6), lambda obj: obj.extra[777].add_(1)),
    "new tensor": (lambda: torch.zeros(3), setting(lambda old: old + 1)),
    "strided tensor": (lambda: torch.zeros(3, 2).T, lambda obj: obj.extra.add_(1)),
    "list": (lambda: [0.5], lambda obj: obj.extra.append(0.5)),
    "empty list": (list, lambda obj: obj.extra.append(0.5)),
    "deque": (lambda: collections.deque([0], 1), lambda obj: obj.extra.append(obj.extra[0] + 1)),
    "dict": (lambda: {"a": [0]}, lambda obj: obj.extra["a"].append(1)),
    "set": (set, lambda obj: obj.extra.add(len(obj.extra))),
    "Python's generator": (random.Random, lambda obj: obj.extra.random()),
    "NumPy's generator": (np.random.default_rng, lambda obj: obj.extra.random()),
    "PyTorch's generator": (torch.Generator, lambda obj: torch.rand(1, generator=obj.extra)),
}
changes = pytest.mark.parametrize(("make", "change"), CHANGES.values(), ids=CHANGES)


@changes
@pytest.mark.parametrize("blocking", [True, False])
def test_state_that_a_state_dict_forgets_is_told_of_once(run, make, change, blocking):
    obj = Forgetful(make())

    def step():
        obj.count += 1
        change(obj)

    with warns("untracked-state", paths=["it/extra"]) as caught:
        save_after_each(Checkpoint(it=obj), run, step, saves=6, blocking=blocking)
    [warning] = caught
    assert codes.matches(warning.message, "untracked-state", 'keepstep.Attributes(it, "extra")')
    assert warning.filename == __file__


@changes
def test_either_remedy_ends_the_warning(tmp_path, make, change):
    obj = Forgetful(make())
    save_after_each(Checkpoint(it=obj), tmp_path / "a", lambda: change(obj), harmless=["it/extra"])
    ckpt = Checkpoint(it=obj, extra=Attributes(obj, "extra"))
    save_after_each(ckpt, tmp_path / "b", lambda: change(obj))
    assert "extra/extra" in keepstep.list_objects(ckpt)


@changes
def test_what_stays_the_same_draws_no_warning(run, make, change):
    obj = Forgetful(make())
    save_after_each(Checkpoint(it=obj), run, lambda: setattr(obj, "count", obj.count + 1))
    assert keepstep.load(run, select="it") == {"count": 3}


def test_a_modules_attributes_helpers_and_unsaved_buffers_are_all_named(run):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model.register_buffer("mean", torch.zeros(2), persistent=False)
    model.helper = Helper()
    model[0].calls = model[1].calls = 0

    def step():
        model.mean += 1
        model.helper.total += 1
        model[0].calls += 1
        model[1].calls += 1

    with warns("untracked-state") as caught:
        save_after_each(Checkpoint(model=model), run / "a", step)
    advice = codes.argument(caught[0].message, "harmless")
    assert sorted(advice) == ["model/*/calls", "model/helper/total", "model/mean"]
    save_after_each(Checkpoint(model=model), run / "b", step, harmless=advice)


def test_harmless_covers_only_what_it_names(run):
    first, second = Forgetful(), Forgetful()

    def step():
        first.extra = second.extra = first.extra + 1

    with warns("untracked-state", paths=["b/extra"]):
        save_after_each(Checkpoint(a=first, b=second), run, step, harmless="a")


@pytest.mark.parametrize("given", [3, [None], [""]])
def test_harmless_takes_paths(run, given):
    with pytest.raises(TypeError, match="harmless= takes paths"):
        CheckpointManager(Checkpoint(), run, harmless=given)


@pytest.mark.parametrize(
    "pack",
    [
        lambda obj: {"steps_taken": obj.count, "mean": obj.extra.tolist()},
        lambda obj: {"inner": {"n": torch.tensor(obj.count), "values": obj.extra.copy()}},
        lambda obj: {"all": repr(vars(obj))},
        lambda obj: (obj.count, obj.extra),
    ],
    ids=["renamed", "converted", "as text", "by position"],
)
def test_a_state_dict_that_renames_or_converts_draws_no_warning(run, pack):
    obj = type("Packing", (Forgetful,), {"state_dict": pack})(np.zeros(3))

    def step():
        obj.count += 1
        obj.extra += 0.5

    save_after_each(Checkpoint(it=obj), run, step)
    assert len(keepstep.list_checkpoints(run)) == 3


def test_what_is_tracked_under_another_name_draws_no_warning(run):
    obj = Forgetful(np.random.default_rng(0))
    save_after_each(Checkpoint(it=obj, rng=obj.extra), run, obj.extra.random)
    assert len(keepstep.list_checkpoints(run)) == 3


def test_what_begins_to_change_late_in_a_run_is_found(run):
    obj = Forgetful()
    manager = CheckpointManager(Checkpoint(it=obj), run)
    for step in range(3 * FULL_INSPECTIONS):
        manager.save(step)

    def go_on():
        for obj.extra in range(100, 400):
            manager.save(obj.extra)

    with warns("untracked-state", "it/extra"):
        go_on()


def test_a_restore_is_no_change(run):
    old, new = Forgetful(1), Forgetful(2)
    save_after_each(Checkpoint(it=old), run, lambda: None)
    manager = CheckpointManager(Checkpoint(it=new), run)
    manager.restore_or_initialize()
    assert all(manager.save(step) for step in (4, 5))


def test_it_keeps_nothing_alive(run):
    model = nn.Linear(2, 2)
    model.cache, model.sparse, model.helper = torch.ones(3), torch.eye(2).to_sparse(), Helper()
    ckpt = Checkpoint(model=model)
    manager = CheckpointManager(ckpt, run)
    manager.save(1), manager.save(2)
    references = [weakref.ref(x) for x in (model, model.cache, model.sparse, model.helper)]
    del model, ckpt.model
    gc.collect()
    assert [reference() for reference in references] == [None] * 4


def test_it_does_not_read_a_tensor_that_is_not_on_the_host(run):
    class Elsewhere(torch.Tensor):
        """It claims to be on a GPU, and notes each attempt to compute with it."""

        operations = []  # noqa: RUF012

        @staticmethod
        def __new__(cls):
            return torch.Tensor._make_wrapper_subclass(cls, (3,), device="cuda")

        @classmethod
        def __torch_dispatch__(cls, operation, *_, **__):
            cls.operations.append(operation)

    obj = Forgetful()
    with warns("untracked-state", "it/extra"):
        save_after_each(Checkpoint(it=obj), run, lambda: setattr(obj, "extra", Elsewhere()))
    assert Elsewhere.operations == []


def test_it_runs_no_property_and_an_odd_object_costs_no_save(run):
    class Odd:
        def __getattr__(self, name):
            raise RuntimeError(name)

        @property
        def costly(self):
            pytest.fail("A property was run.")

    save_after_each(Checkpoint(it=Forgetful(Odd())), run, lambda: None)
    assert len(keepstep.list_checkpoints(run)) == 3


def test_a_warning_that_is_made_an_error_costs_no_checkpoint(run):
    obj = Forgetful()
    manager = CheckpointManager(Checkpoint(it=obj), run)
    manager.save(1)
    obj.extra = 1
    with pytest.raises(KeepstepWarning, match=codes.pattern("untracked-state")):
        manager.save(2)
    assert manager.latest_checkpoint.endswith("ckpt-2")


def test_an_optimizer_whose_slots_are_plain_numbers_draws_no_warning(run):
    optimizer = torch.optim.SGD(nn.Linear(2, 2).parameters())

    def step():
        slots = optimizer.state[optimizer.param_groups[0]["params"][0]]
        slots["history"] = [*slots.get("history", []), 0.5]
        slots["step"] = len(slots["history"])

    save_after_each(Checkpoint(optimizer=optimizer), run, step)
    assert len(keepstep.list_checkpoints(run)) == 3


def test_an_attribute_that_could_not_be_saved_hides_no_other(run):
    obj = Forgetful()
    obj.odd = np.array([None]), np.ma.masked_array([1]), torch.ones(2).to_mkldnn()
    with warns("untracked-state", paths=["it/extra"]):
        save_after_each(Checkpoint(it=obj), run, lambda: setattr(obj, "extra", obj.extra + 1))
