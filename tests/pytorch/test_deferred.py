"""Restoring before the objects exist."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn, optim
from torch.nn.modules import module as module_hooks
from torch.optim.optimizer import _global_optimizer_pre_hooks

import keepstep
from keepstep import Checkpoint
from tests.support import files
from tests.support.compare import assert_same
from tests.support.models import Net, batch, slots, train, trained, weights
from tests.support.warns import warns


def hook_count():
    kinds = ("module_registration", "parameter_registration", "buffer_registration", "forward_pre")
    tables = [getattr(module_hooks, f"_global_{kind}_hooks") for kind in kinds]
    hooks = [hook for table in (*tables, _global_optimizer_pre_hooks) for hook in table.values()]
    # An export that fails in PyTorch 2.6 leaves one of its own.
    return sum(not hook.__module__.startswith("torch.") for hook in hooks)


@pytest.fixture
def old(path):
    model, optimizer = trained()
    Checkpoint(model=model, optimizer=optimizer, step=2).write(path)
    return model, optimizer


def test_a_late_submodule_gets_its_value_once(path):
    old, model = Net(), Net("a")
    status = Checkpoint(model=model).restore(Checkpoint(model=old).write(path))
    assert status.pending == ["model/b/weight", "model/b/bias"]
    with pytest.raises(AssertionError, match="model/b/weight"):
        status.assert_consumed()
    model.b = nn.Linear(4, 4)
    assert_same(weights(model), weights(old))
    status.assert_consumed()
    assert (hook_count(), files.held_under(path)) == (0, [])
    model.b = nn.Linear(4, 4)
    assert not torch.equal(model.b.weight, old.b.weight)


def test_late_parameters_and_buffers_get_their_values_once(path):
    old, model = nn.BatchNorm1d(4), nn.Module()
    old(batch())
    old.weight.data.fill_(3)
    status = Checkpoint(model).restore(keepstep.save(path, old))
    model.weight = nn.Parameter(torch.zeros(4))
    model.register_buffer("running_mean", torch.zeros(4))
    assert_same((model.weight, model.running_mean), (old.weight, old.running_mean))
    model.running_mean = torch.ones(4)
    assert status.pending == ["bias", "running_var", "num_batches_tracked"]
    model.weight.data.fill_(5)
    status.assert_existing_objects_matched()
    assert (model.running_mean.tolist(), model.weight.tolist()) == ([1] * 4, [5] * 4)


def test_delivery_needs_neither_the_checkpoint_object_nor_the_status(path):
    old, model = Net(), Net("a")
    Checkpoint(model=model).restore(Checkpoint(model=old).write(path))
    gc.collect()
    model.b = nn.Linear(4, 4)
    assert_same(weights(model), weights(old))


@pytest.mark.parametrize("order", ["model optimizer step", "step optimizer model"])
def test_checkpoint_attributes_may_come_in_any_order(path, old, order):
    ckpt, (model, optimizer) = Checkpoint(optimizer=None), trained(0, Net("ba"))
    status = ckpt.restore(path)
    for name in order.split():
        with pytest.raises(AssertionError):
            status.assert_consumed()
        setattr(ckpt, name, {"model": model, "optimizer": optimizer, "step": 0}[name])
    train(*old)
    train(model, optimizer)
    assert_same((weights(model), slots(model, optimizer)), (weights(old[0]), slots(*old)))
    assert ckpt.step == 2
    status.assert_consumed()


@pytest.mark.parametrize("event", ["status", "save", "forward", "step", "later-step"])
def test_what_no_hook_sees_is_found_by_a_rescan(path, tmp_path, event):
    old, model = (nn.Sequential(*[nn.Linear(4, 4) for _ in range(n)]) for n in (2, 1))
    ckpt, optimizer = Checkpoint(model=model), optim.SGD(model.parameters())
    status = ckpt.restore(Checkpoint(model=old).write(path))
    if event == "later-step":
        optimizer.step()
    model.insert(1, nn.Linear(4, 4))
    assert not torch.equal(model[1].bias, old[1].bias)
    {
        "status": status.run_restore_ops,
        "save": lambda: ckpt.write(tmp_path / "next"),
        "forward": lambda: model(batch()),
    }.get(event, optimizer.step)()
    assert_same(weights(model), weights(old))


def test_plain_dicts_and_lists_take_late_entries(path):
    saved = {"layers": [nn.Linear(1, 1)], "d": {"a": torch.ones(1), "b": torch.ones(2), "n": 5}}
    live = {"layers": [], "d": {"a": torch.zeros(1)}}
    status = Checkpoint(live).restore(keepstep.save(path, saved))
    live["layers"].append(nn.Linear(1, 1))
    live["d"] |= {"b": torch.zeros(2), "n": 0}
    live["d"]["a"] += 1
    status.assert_consumed()
    assert_same(weights(live["layers"][0]), weights(saved["layers"][0]))
    assert_same(live["d"], saved["d"] | {"a": torch.full((1,), 2.0)})


def test_a_late_parameter_group_gets_its_slots_and_its_rate(path):
    def build():
        model = Net()
        return model, optim.Adam(model.a.parameters(), lr=0.01)

    old, (model, optimizer) = build(), build()
    old[1].add_param_group({"params": old[0].b.parameters(), "lr": 0.3})
    train(*old, 2)
    Checkpoint(model=old[0], optimizer=old[1]).write(path)
    status = Checkpoint(model=model, optimizer=optimizer).restore(path)
    assert "optimizer/state/model/b/bias/exp_avg" in status.pending
    optimizer.add_param_group({"params": model.b.parameters()})
    train(*old, 2)
    train(model, optimizer, 2)
    assert_same((weights(model), slots(model, optimizer)), (weights(old[0]), slots(*old)))
    status.assert_consumed()


def test_rename_and_transform_apply_to_late_objects(path, old):
    model = Net("a")
    Checkpoint(model=model).restore(
        path, rename={"model/z": "model/b"}, transform=lambda p, a, s: -a
    )
    model.z = nn.Linear(4, 4)
    assert_same(model.z.bias, -old[0].b.bias)


def test_a_late_object_that_does_not_fit_raises_where_it_appears(path, old):
    ckpt = Checkpoint(model=Net("a"))
    ckpt.restore(path)
    for _ in range(2):
        with pytest.raises(keepstep.MismatchError, match=r"model/b/weight: live float32\[5, 4\]"):
            ckpt.model.b = nn.Linear(4, 5)
    with pytest.raises(keepstep.MismatchError, match="step: live float32"):
        ckpt.step = torch.zeros(2)
    ckpt.model.b = nn.Linear(4, 4)
    assert_same(weights(ckpt.model), weights(old[0]))


def test_a_misfit_that_a_rescan_finds_raises_once_and_is_left_whole(path):
    model = nn.ModuleList()
    status = Checkpoint(model).restore(keepstep.save(path, nn.ModuleList([nn.Linear(4, 4)])))
    model.insert(0, nn.Linear(5, 4))
    before = weights(model)
    with pytest.raises(keepstep.MismatchError, match="0/weight"):
        status.run_restore_ops()
    assert status.pending == status.missing == ["0/weight", "0/bias"]
    assert_same(weights(model), before)


def test_initialising_after_attaching_does_not_lose_the_saved_value(path, old):
    model = Net("a")
    Checkpoint(model=model).restore(path)
    model.b = nn.Linear(4, 4)
    model.b.weight.data.zero_()
    with warns("reinitialized", "model/b/weight"):
        assert_same(model(batch()), old[0](batch()))


@pytest.mark.parametrize(
    "wrap", [lambda f: f, torch.compile(backend="eager")], ids=["eager", "compiled"]
)
def test_a_layer_that_is_made_and_used_in_one_forward(path, wrap):
    class Grows(nn.Module):
        def forward(self, x):
            if not hasattr(self, "inner"):
                self.inner = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
            return self.inner(x)

    old, new = Grows(), Grows()
    old(batch())
    Checkpoint(new).restore(keepstep.save(path, old))
    assert_same((wrap(lambda x: new(x))(batch(1)), weights(new)), (old(batch(1)), weights(old)))


def test_a_late_tie_does_not_undo_training(path):
    old, model = Net(), Net("a")
    old.b.weight = old.a.weight
    status = Checkpoint(model).restore(keepstep.save(path, old))
    model.a.weight.data.fill_(9)
    late = nn.Linear(4, 4)
    late.weight = model.a.weight
    model.b = late
    status.assert_consumed()
    assert (model.a.weight == 9).all()


def test_pending_arrays_are_not_read(path, old):
    files.flip(files.data_files(path)[0], -1)
    ckpt = Checkpoint(model=Net())
    ckpt.restore(path)
    assert_same(weights(ckpt.model), weights(old[0]))
    with pytest.raises(keepstep.CorruptError, match="exp_avg_sq"):
        ckpt.optimizer = optim.Adam(ckpt.model.parameters())


def test_a_model_with_pending_values_can_be_copied_pickled_and_compiled(path, old):
    model = Net("a")
    Checkpoint(model=model).restore(path)
    pickled = pickle.dumps(model)
    assert b"keepstep" not in pickled
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    traced = torch.compile(lambda x: model(x), backend="eager", fullgraph=True)
    for twin in (traced, compiled, copy.deepcopy(model), pickle.loads(pickled)):
        assert_same(twin(batch()), torch.tanh(old[0].a(batch())))
    model.b = nn.Linear(4, 4)
    assert_same(compiled(batch()), old[0](batch()))


def test_hooks_and_files_go_with_the_model(path, old):
    model = Net("a")
    Checkpoint(model=model).restore(path)
    assert hook_count() > 0
    ref = weakref.ref(model)
    del model
    assert (ref(), hook_count(), files.held_under(path)) == (None, 0, [])


def test_nothing_is_held_for_values_that_nothing_can_claim_any_more(path, old):
    model = Net()
    Checkpoint(model=model).restore(path)
    assert (hook_count(), files.held_under(path)) == (0, [])


def test_the_last_delivery_does_not_disturb_other_peoples_hooks(path):
    model, seen = nn.Module(), []
    Checkpoint(model).restore(keepstep.save(path, {"b": torch.ones(1)}))
    with module_hooks.register_module_buffer_registration_hook(
        lambda _, name, __: seen.append(name)
    ):
        model.register_buffer("b", torch.zeros(1))
    assert (seen, model.b.item()) == (["b"], 1)
    model.register_buffer("c", torch.zeros(1))
    assert hook_count() == 0


def test_a_newer_restore_supersedes_what_was_pending(path, tmp_path, old):
    newer, model = Net(), Net("a")
    Checkpoint(model=model).restore(path)
    Checkpoint(model=model).restore(Checkpoint(model=newer).write(tmp_path / "newer"))
    model.b = nn.Linear(4, 4)
    assert_same(weights(model), weights(newer))


def test_a_restore_of_other_things_leaves_what_was_pending(path, tmp_path, old):
    other, ckpt = Net(), Checkpoint(model=Net())
    ckpt.restore(path)
    Checkpoint(model=ckpt.model).restore(Checkpoint(model=other).write(tmp_path / "other"))
    ckpt.optimizer = optim.Adam(ckpt.model.parameters())
    assert_same(
        (weights(ckpt.model), slots(ckpt.model, ckpt.optimizer)), (weights(other), slots(*old))
    )


def test_restoring_again_and_again_holds_one_file(path, old):
    ckpt = Checkpoint(model=Net())
    for _ in range(5):
        ckpt.restore(path)
    assert len(files.held_under(path)) == 1


def test_a_module_put_into_a_plain_dict_has_its_values_at_its_first_call(path):
    old, ckpt = Net(), Checkpoint(nets={}, other=Net())
    ckpt.restore(Checkpoint(nets={"g": old}, other=Net()).write(path))
    ckpt.other(batch())
    ckpt.nets["g"] = Net()
    assert_same(ckpt.nets["g"](batch()), old(batch()))
    assert hook_count() == 0


def test_values_that_arrive_after_their_object_was_used_are_pointed_out(path):
    state = {"w": torch.ones(1)}
    ckpt = Checkpoint(state)
    ckpt.restore(keepstep.save(path, state | {"best": 0.5, "p": nn.Parameter(torch.ones(1))}))
    state |= {"best": 0.1, "p": nn.Parameter(torch.zeros(1))}
    state["p"].sum().backward()
    with warns("restored-late", paths=["p", "best"]):
        ckpt.write(path)


def test_a_model_that_replaces_the_restored_one_is_missing_and_gets_no_slots(path, old):
    ckpt = Checkpoint(model=Net(), step=0)
    status, restored = ckpt.restore(path), ckpt.model
    ckpt.model = Net()
    assert status.missing == [f"model/{name.replace('.', '/')}" for name in restored.state_dict()]
    with pytest.raises(keepstep.MismatchError, match="optimizer/param_groups/0"):
        ckpt.optimizer = optim.Adam(ckpt.model.parameters())


def test_what_was_restored_stays_as_training_leaves_it_while_other_values_are_pending(path):
    def state():
        return {"best": None, "log": [], "step": 0, "d": {"w": torch.ones(1), "last": None}}

    ckpt = Checkpoint(**state())
    status = ckpt.restore(Checkpoint(**state(), forgotten=Net()).write(path))
    ckpt.best, ckpt.step, ckpt.d["last"] = torch.ones(1), 5, 0.5
    ckpt.log.append(1)
    status.assert_existing_objects_matched()
    assert (ckpt.best.item(), ckpt.step, ckpt.log, ckpt.d["last"]) == (1, 5, [1], 0.5)
