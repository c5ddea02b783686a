import copy
import itertools

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as lrs

import keepstep
from keepstep import Checkpoint
from tests.support.compare import assert_same
from tests.support.models import Net, batch, scramble, slots, train, trained, weights
from tests.support.warns import ignoring, warns

STOCK = [
    cls
    for cls in vars(optim).values()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
]
VARIANTS = [
    (optim.Adam, {"amsgrad": True, "foreach": True}),
    (optim.AdamW, {"fused": True}),
    (optim.SGD, {"momentum": 0.9, "nesterov": True}),
    (optim.SGD, {"momentum": 0.9, "fused": True}),
    (optim.RMSprop, {"momentum": 0.9, "centered": True}),
    (optim.LBFGS, {"line_search_fn": "strong_wolfe", "history_size": 3}),
]


class Sparse(nn.Embedding):
    def __init__(self):
        super().__init__(9, 4, sparse=True)

    def forward(self, x):
        return super().forward((x.abs() * 2).long().clamp(max=8))


def build(cls, settings, make=Net):
    model = Sparse() if cls is optim.SparseAdam else make()
    params = [p for p in model.parameters() if p.ndim == 2 or cls.__name__ != "Muon"]
    return Checkpoint(model=model, optimizer=cls(params, lr=0.01, **settings))


@pytest.mark.parametrize(("cls", "settings"), [*((cls, {}) for cls in STOCK), *VARIANTS])
def test_the_step_after_a_restore_repeats_bit_for_bit(path, cls, settings):
    ckpt = build(cls, settings)
    train(ckpt.model, ckpt.optimizer)
    ckpt.write(path)
    train(ckpt.model, ckpt.optimizer, first=1)
    expected = weights(ckpt.model), slots(ckpt.model, ckpt.optimizer)
    for again in (ckpt, build(cls, settings)):
        scramble(again.model)
        again.restore(path).assert_consumed()
        train(again.model, again.optimizer, first=1)
        assert_same((weights(again.model), slots(again.model, again.optimizer)), expected)


@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_momentum_is_restored(path):
    ckpt, again = (build(optim.SGD, {"momentum": 0.9}, Sparse) for _ in range(2))
    train(ckpt.model, ckpt.optimizer)
    again.restore(ckpt.write(path))
    for each in (ckpt, again):
        train(each.model, each.optimizer, first=1)
    assert_same(weights(again.model), weights(ckpt.model))


def grouped(layers, groups, rates):
    model = Net(layers)
    optimizer = optim.Adam(
        {"params": getattr(model, name).parameters(), "lr": rates[name]} for name in groups
    )
    return Checkpoint(
        optimizer=optimizer, model=model, scheduler=lrs.LambdaLR(optimizer, lambda n: 0.9**n)
    )


@pytest.mark.parametrize(("layers", "groups"), [("ba", "ab"), ("ab", "ba"), ("ba", "ba")])
def test_each_layer_keeps_its_moments_and_its_rate_in_any_order(path, layers, groups):
    def advance(ckpt):
        for _ in range(2):
            train(ckpt.model, ckpt.optimizer)
            ckpt.scheduler.step()

    old = grouped("ab", "ab", {"a": 0.1, "b": 0.001})
    advance(old)
    new = grouped(layers, groups, {"a": 5.0, "b": 6.0})
    new.restore(old.write(path)).assert_consumed()
    assert_same(slots(new.model, new.optimizer), slots(old.model, old.optimizer))
    advance(old)
    advance(new)
    assert_same(weights(new.model), weights(old.model))


def test_groups_that_were_merged_are_a_mismatch_only_if_their_settings_differ(path):
    model = Net()
    merged = Checkpoint(model=model, optimizer=optim.Adam(model.parameters()))
    merged.restore(grouped("ab", "ab", {"a": 0.5, "b": 0.5}).write(path)).expect_partial()
    assert merged.optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(keepstep.MismatchError, match=r"saved in groups \[0, 1\]"):
        merged.restore(grouped("ab", "ab", {"a": 0.5, "b": 0.1}).write(path))


def test_restoring_after_backward_fills_moments_and_leaves_gradients(path):
    old = trained()
    Checkpoint(model=old[0], optimizer=old[1]).write(path)
    model, optimizer = trained(0)
    model(batch()).sum().backward()
    gradients = [p.grad.clone() for p in model.parameters()]
    Checkpoint(model=model, optimizer=optimizer).restore(path)
    assert_same(slots(model, optimizer), slots(*old))
    assert_same([p.grad for p in model.parameters()], gradients)


def test_a_step_0_checkpoint_empties_a_stepped_optimizer(path):
    model, optimizer = trained(0)
    ckpt = Checkpoint(model=model, optimizer=optimizer)
    ckpt.write(path)
    train(model, optimizer)
    ckpt.restore(path)
    assert optimizer.state_dict()["state"] == {}


def test_existing_slots_are_filled_in_place(path):
    model, optimizer = trained()
    ckpt, moment = (
        Checkpoint(model=model, optimizer=optimizer),
        optimizer.state[model.a.bias]["exp_avg"],
    )
    saved = moment.clone()
    ckpt.write(path)
    train(model, optimizer)
    ckpt.restore(path)
    assert optimizer.state[model.a.bias]["exp_avg"] is moment
    assert_same(moment, saved)


@ignoring("unclaimed-values")
@pytest.mark.parametrize("left_out", [False, True], ids=["in-the-optimizer", "left-out"])
def test_a_frozen_parameter_keeps_its_moments_through_two_restores(path, left_out):
    model, optimizer = trained()
    expected = slots(model, optimizer)["a.weight"]
    Checkpoint(model=model, optimizer=optimizer).write(path)
    for _ in range(2):
        model = Net()
        model.a.requires_grad_(False)
        optimizer = optim.Adam((model.b if left_out else model).parameters())
        ckpt = Checkpoint(model=model, optimizer=optimizer)
        ckpt.restore(path)
        train(model, optimizer)
        ckpt.write(path)
    model, optimizer = trained(0)
    Checkpoint(model=model, optimizer=optimizer).restore(path).assert_consumed()
    assert_same(slots(model, optimizer)["a.weight"], expected)
    assert optimizer.state[model.b.bias]["step"] == 4


def test_slots_keep_their_own_dtype_and_type_beside_bfloat16_weights(path):
    model, optimizer = trained(0, Net().bfloat16())
    state = {"count": torch.tensor(1001), "m": torch.rand(4), "n": 3, "phase": "warm"}
    optimizer.state[model.a.bias] = dict(state)
    optimizer.state["k"] = torch.tensor([7])
    Checkpoint(model=model, optimizer=optimizer).write(path)
    new, optimizer = trained(0, Net().bfloat16())
    Checkpoint(model=new, optimizer=optimizer).restore(path).assert_consumed()
    assert_same((weights(new), optimizer.state[new.a.bias]), (weights(model), state))
    assert optimizer.state["k"].item() == 7


def test_how_to_compute_stays_live_and_a_tensor_rate_stays_the_same_tensor(path):
    old = trained()
    Checkpoint(model=old[0], optimizer=old[1]).write(path)
    model, rate = Net(), torch.tensor(5.0)
    ckpt = Checkpoint(model=model, optimizer=optim.Adam(model.parameters(), rate, fused=True))
    group = ckpt.optimizer.param_groups[0]
    ckpt.restore(path)
    assert ckpt.optimizer.param_groups[0] is group
    assert (group["fused"], group["lr"] is rate, rate.item()) == (True, True, pytest.approx(0.01))

    rate.fill_(0.25)
    Checkpoint(model=old[0], optimizer=old[1]).restore(ckpt.write(path))
    assert_same(old[1].param_groups[0]["lr"], 0.25)


def test_a_new_slot_is_laid_out_as_its_parameter_is(path):
    def build():
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        return Checkpoint(model=model, optimizer=optim.Adam(model.parameters(), fused=True))

    def step(ckpt):
        ckpt.optimizer.zero_grad()
        ckpt.model(torch.arange(27.0).view(1, 3, 3, 3)).square().sum().backward()
        ckpt.optimizer.step()
        return weights(ckpt.model)

    old, new = build(), build()
    step(old)
    with torch.inference_mode():
        new.restore(old.write(path))
    assert_same(step(new), step(old))


@pytest.mark.parametrize("saved_with_model", [True, False])
@pytest.mark.parametrize(("named", "order"), [(True, "ba"), (False, "ab")])
def test_an_optimizer_alone_goes_by_name_and_then_position(path, saved_with_model, named, order):
    def build(order):
        model = Net(order)
        return model, optim.Adam(model.named_parameters() if named else model.parameters())

    old, new = build("ab"), build(order)
    train(*old)
    Checkpoint(optimizer=old[1], model=old[0] if saved_with_model else None).write(path)
    Checkpoint(optimizer=new[1]).restore(path)
    assert_same(slots(*new), slots(*old))


def test_an_optimizer_alone_still_has_its_shapes_checked(path):
    Checkpoint(optimizer=trained()[1]).write(path)
    with pytest.raises(
        keepstep.MismatchError, match=r"values/0: live float32\[3, 4\], saved float32\[4, 4\]"
    ):
        Checkpoint(optimizer=optim.Adam(nn.Linear(4, 3).parameters())).restore(path)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adamax])
def test_another_kind_of_optimizer_is_a_mismatch(path, cls):
    with pytest.raises(keepstep.MismatchError, match=f"optimizer: live {cls.__name__}, saved Adam"):
        build(cls, {}).restore(build(optim.Adam, {}).write(path), partial=True)


class Counting(optim.Adam):
    calls = 0

    def state_dict(self):
        return super().state_dict() | {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]
        super().load_state_dict(state)


def test_a_subclass_gets_its_extra_state_and_its_slots_still_follow_parameters(path):
    old, new = build(Counting, {}), build(Counting, {}, lambda: Net("ba"))
    train(old.model, old.optimizer)
    old.optimizer.calls = 5
    new.restore(old.write(path)).assert_consumed()
    assert new.optimizer.calls == 5
    assert_same(slots(new.model, new.optimizer), slots(old.model, old.optimizer))


def test_a_state_dict_that_was_saved_whole_goes_through_load_state_dict(path):
    old, new = trained(), trained(0)
    keepstep.save(path, {"optimizer": old[1].state_dict()})
    Checkpoint(optimizer=new[1]).restore(path).assert_consumed()
    assert_same(slots(*new), slots(*old))


def warm_cosine(o):
    return lrs.SequentialLR(
        o, [lrs.LinearLR(o, 0.1, total_iters=5), lrs.CosineAnnealingLR(o, 30)], [5]
    )


SCHEDULERS = [
    warm_cosine,
    lambda o: lrs.ChainedScheduler([lrs.ConstantLR(o, 0.5, 9), lrs.ExponentialLR(o, 0.9)]),
    lambda o: lrs.LinearLR(o, 0.1, total_iters=14),
    lambda o: lrs.LambdaLR(o, lambda n: 1 / (1 + n)),
    lambda o: lrs.MultiplicativeLR(o, lambda n: 0.9),
    lambda o: lrs.StepLR(o, 4),
    lambda o: lrs.MultiStepLR(o, [3, 9, 9]),
    lambda o: lrs.PolynomialLR(o, 40),
    lambda o: lrs.CosineAnnealingWarmRestarts(o, 4, 2),
    lambda o: lrs.CyclicLR(o, 0.01, 0.1, 5, mode="triangular2"),
    lambda o: lrs.OneCycleLR(o, 0.1, 40),
    lambda o: lrs.ReduceLROnPlateau(o, patience=2, factor=0.5),
    lambda o: optim.swa_utils.SWALR(o, 0.001),
]


@pytest.mark.parametrize("late", [False, True], ids=["before", "after"])
@pytest.mark.parametrize("make", SCHEDULERS)
@pytest.mark.filterwarnings("ignore:The epoch parameter")  # In 2.6, `SequentialLR` passes it.
def test_rates_go_on_whether_the_scheduler_comes_before_or_after_the_restore(path, make, late):
    def rates(ckpt, count):
        found = []
        for _ in range(count):
            found.append(copy.deepcopy(ckpt.optimizer.state_dict()["param_groups"]))
            ckpt.optimizer.step()
            ckpt.scheduler.step(*[1.0] * isinstance(ckpt.scheduler, lrs.ReduceLROnPlateau))
        return found

    old, new = (build(optim.SGD, {"momentum": 0.9}) for _ in range(2))
    old.scheduler = make(old.optimizer)
    rates(old, 7)
    old.write(path)
    status = new.restore(path) if late else None
    new.scheduler = make(new.optimizer)
    (status or new.restore(path)).assert_consumed()
    assert rates(new, 20) == rates(old, 20)


def test_another_kind_of_scheduler_is_not_taken_in_silence(path):
    optimizer = trained()[1]
    Checkpoint(scheduler=lrs.StepLR(optimizer, 4)).write(path)
    with warns("class-changed", "LinearLR", "StepLR"):
        Checkpoint(scheduler=lrs.LinearLR(optimizer)).restore(path)


@pytest.mark.parametrize("queried", [False, True])
@pytest.mark.parametrize(
    "order", list(itertools.permutations(["model", "optimizer", "scheduler"])), ids="-".join
)
def test_reordered_groups_keep_their_rates_in_whatever_order_things_are_attached(
    path, order, queried
):
    ckpt, parts = Checkpoint(), grouped("ab", "ba", {"a": 5.0, "b": 6.0})
    status = ckpt.restore(grouped("ab", "ab", {"a": 1.0, "b": 0.01}).write(path))
    for name in order:
        setattr(ckpt, name, getattr(parts, name))
        if queried:
            status.run_restore_ops()
    ckpt.optimizer.step()
    ckpt.scheduler.step()
    assert [group["lr"] for group in ckpt.optimizer.param_groups] == [0.01 * 0.9, 0.9]


@pytest.mark.parametrize(("groups", "rates"), [("b", [0.01]), ("cb", [7.0, 0.01])])
def test_a_scheduler_goes_on_when_a_group_has_been_dropped_or_added(path, groups, rates):
    ckpt = grouped("abc", groups, {"b": 6.0, "c": 7.0})
    ckpt.restore(grouped("ab", "ab", {"a": 1.0, "b": 0.01}).write(path), partial=True)
    ckpt.optimizer.step()
    ckpt.scheduler.step()
    assert [group["lr"] for group in ckpt.optimizer.param_groups] == [r * 0.9 for r in rates]


def test_adamw_can_take_over_from_adam_and_stays_adamw(path):
    ckpt = build(optim.AdamW, {})
    ckpt.restore(build(optim.Adam, {}).write(path)).assert_consumed()
    assert ckpt.optimizer.param_groups[0].get("decoupled_weight_decay", True) is True


def test_adam_takes_over_the_decay_of_adamw_or_says_that_it_cannot(path):
    ckpt = build(optim.Adam, {})
    build(optim.AdamW, {}).write(path)
    if issubclass(optim.AdamW, optim.Adam):
        ckpt.restore(path)
        assert ckpt.optimizer.param_groups[0]["decoupled_weight_decay"] is True
    else:
        with warns("unsupported-setting", "Adam"):
            ckpt.restore(path)


def test_lbfgs_refuses_another_order_of_parameters(path):
    with pytest.raises(keepstep.MismatchError, match="another order"):
        build(optim.LBFGS, {}, lambda: Net("ba")).restore(build(optim.LBFGS, {}).write(path))
