"""The rules against their formulas, and the methods that come from Keras."""

import copy
import json
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from keepstep import optim
from tests.support.compare import assert_same


def weight(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, requires_grad=True)


def sparse(rows, values, shape, index_dtype=torch.int64):
    indices = torch.tensor([rows], dtype=index_dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def adam_by_hand(w, grads, rates, amsgrad=False):
    m = v = most = 0.0
    for t, (g, rate) in enumerate(zip(grads, rates, strict=True), 1):
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        most = np.maximum(most, v) if amsgrad else v
        w = w - rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * m / (np.sqrt(most) + 1e-7)
    return w


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float16, 3e-3), (torch.bfloat16, 3e-2), (torch.float32, 1e-6), (torch.float64, 1e-7)],
)
@pytest.mark.parametrize(
    ("arguments", "rates"),
    [
        ({"learning_rate": 0.1}, [0.1] * 3),
        ({"learning_rate": 5.0, "lr": 0.1}, [0.1] * 3),
        ({"lr": lambda: 0.1, "beta_1": lambda: 0.9, "epsilon": lambda: 1e-7}, [0.1] * 3),
        ({"lr": torch.tensor(0.1), "beta_2": torch.tensor([0.999])}, [0.1] * 3),
        ({"lr": optim.InverseTimeDecay(0.1, 1, 1.0)}, [0.1, 0.05, 0.1 / 3]),
        ({"lr": lambda step: 0.1 * (step + 1)}, [0.1, 0.2, 0.3]),
        ({"lr": 0.1, "decay": 1.0}, [0.1, 0.05, 0.1 / 3]),
    ],
)
def test_three_adam_steps_follow_the_formula(arguments, rates, dtype, tolerance, strided):
    grads = np.array([[0.5, -1.0], [0.25, 2.0], [1.0, 0.5]])
    w = torch.tensor([1.0, 7.0, 2.0], dtype=dtype)[::2]
    w = w if strided else w.clone()
    adam = optim.Adam(**arguments)
    for grad in grads:
        adam.apply_gradients([(grad, w)])
    expected = adam_by_hand(np.array([1.0, 2.0]), grads, rates)
    np.testing.assert_allclose(w.double(), expected, atol=tolerance, rtol=0)
    assert adam.get_slot(w, "v").dtype == dtype


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_repeated_rows_are_summed_and_rows_left_out_still_move(index_dtype, amsgrad):
    w, adam = torch.ones(3, 1), optim.Adam(lr=0.1, amsgrad=amsgrad)
    adam.apply_gradients([(sparse([0, 1, 1], [[1.0], [2.0], [-0.5]], (3, 1), index_dtype), w)])
    first = w.clone()
    adam.apply_gradients([(sparse([2], [[1.0]], (3, 1), index_dtype), w)])
    grads = np.array([[1, 1.5, 0], [0, 0, 1]])
    np.testing.assert_allclose(w[:, 0], adam_by_hand(1, grads, [0.1] * 2, amsgrad), atol=1e-6)
    assert (w != first).all()


def test_minimize_sums_the_loss_and_leaves_gradients_alone():
    w, adam = weight(1.0, 2.0), optim.Adam(learning_rate=1.0)
    w.grad = earlier = torch.tensor([-50.0, -50.0])
    for expected in ([0.0, 1.0], [-1.0, 0.0]):
        adam.minimize(lambda: 3 * w, [w])
        np.testing.assert_allclose(w.detach(), expected, atol=1e-4)
    assert w.grad is earlier
    assert w.grad.tolist() == [-50, -50]


def test_a_callable_var_list_finds_weights_that_the_loss_builds():
    layer, sgd = nn.LazyLinear(1, bias=False), optim.SGD(lr=1.0)
    loss = sgd.minimize(lambda: layer(torch.ones(2)), layer.parameters)
    assert layer(torch.ones(2)).item() == pytest.approx(loss.item() - 2)


def test_variables_are_the_count_and_then_the_slots_of_all_that_was_minimized():
    a, b, c = weight(1.0), weight(1.0, 2.0), weight(3.0)
    adam = optim.Adam()
    adam.minimize(lambda: a + b, {"a": a, "b": b})
    names = ["Adam/iter", "Adam/a/m", "Adam/b/m", "Adam/a/v", "Adam/b/v"]
    assert [variable.name for variable in adam.variables()] == names
    before = a.item()
    adam.minimize(lambda: a * c, [c])
    assert a.item() == before
    assert {variable.name for variable in adam.variables()} == {*names, "Adam/2/m", "Adam/2/v"}
    adam.variables()[1].fill_(7)
    assert (adam.variables()[0].item(), adam.get_slot(a, "m").item()) == (2, 7)
    with pytest.raises(KeyError, match="no slot 'vhat'.*has m, v"):
        adam.get_slot(a, "vhat")


def test_the_rate_can_be_assigned_and_the_users_own_step_tensor_advances():
    w, rate = weight(0.0), torch.tensor(1.0)
    sgd = optim.SGD([w], rate, decay=1.0)
    sgd.iterations = step = torch.tensor(3)
    sgd.lr = 2.0
    sgd.minimize(lambda: w)
    assert (w.item(), step.item(), rate.item()) == (-0.5, 4, 2.0)
    sgd.learning_rate = optim.PiecewiseConstantDecay([3], [1.0, 5.0])
    sgd.minimize(lambda: w)
    assert w.item() == -1.5
    assert sgd.iterations is step


MAKERS = [
    lambda p=None: optim.Adam(p, optim.CosineDecay(0.1, 9), 0.5, amsgrad=True, decay=0.1),
    lambda p=None: optim.SGD(p, lambda: 0.1, 0.5, True, variant="tf1"),
    lambda p=None: optim.RMSprop(p, torch.tensor(0.125), momentum=0.5, centered=True),
]


def train(optimizer, params, steps=2):
    for _ in range(steps):
        optimizer.minimize(lambda: sum(p.pow(3).sum() for p in params), params)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", MAKERS)
def test_config_and_weights_continue_identically(make, dtype):
    params, first = [weight(1.0, dtype=dtype), weight(1.0, 2.0, dtype=dtype)], make()
    train(first, params)
    others = copy.deepcopy(params)
    second = type(first).from_config(json.loads(json.dumps(first.get_config())), others)
    second.set_weights(first.get_weights())
    train(first, params)
    train(second, others)
    assert_same([others, second.get_weights()], [params, first.get_weights()])


def test_a_copy_or_a_pickle_continues_identically():
    params, first = [weight(1.0, 2.0)], MAKERS[0]()
    train(first, params)
    copies = [copy.deepcopy((first, params)), pickle.loads(pickle.dumps((first, params)))]
    train(first, params)
    for second, others in copies:
        train(second, others)
        assert_same(others, params)


def test_weights_that_do_not_fit_are_refused_with_both_counts_and_change_nothing():
    params = [weight(1.0), weight(1.0, 2.0)]
    adam, fresh = optim.Adam(), optim.Adam(params)
    train(adam, params)
    before = adam.get_weights()
    zeros = [np.zeros_like(w) for w in before]
    for optimizer in (adam, fresh):
        with pytest.raises(ValueError, match="got 4 weights, but the optimizer has 5"):
            optimizer.set_weights(zeros[:4])
        with pytest.raises(ValueError, match=r"got 5 .* has 5 .*Adam/1/v is \[2\].* \[3\]"):
            optimizer.set_weights([*zeros[:4], np.zeros(3)])
    assert_same(adam.get_weights(), before)
    assert len(fresh.variables()) == 1


def test_the_oldest_keras_list_and_a_bare_count_are_accepted():
    adam = optim.Adam([weight(1.0), weight(1.0, 2.0)])
    adam.set_weights([np.array(4)])
    assert [w.tolist() for w in adam.get_weights()] == [4]
    adam.set_weights([7, [1], [2, 3], [4], [5, 6], np.zeros(1), np.zeros(1)])
    assert [w.tolist() for w in adam.get_weights()] == [7, [1], [2, 3], [4], [5, 6]]


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda w: optim.Adam(0.1).step(), ValueError, "has no parameters to step"),
        (lambda w: optim.Adam(beta_2=1), ValueError, "beta_2 must be at least 0 and below 1"),
        (lambda w: optim.SGD(lr=float("nan")), ValueError, "learning_rate must be"),
        (lambda w: optim.SGD(lr="0.1"), TypeError, "must be a number"),
        (lambda w: optim.SGD(variant="keras"), ValueError, "one of .*'current'"),
        (lambda w: optim.SGD([{"params": [w], "momentum": 2}]), ValueError, "at most 1"),
        (lambda w: optim.SGD().step(), ValueError, "no parameters"),
        (lambda w: optim.SGD().apply_gradients([(None, w)]), ValueError, "None of the 1"),
        (lambda w: optim.SGD().apply_gradients([([1, 2], w)]), ValueError, r"\[1\].*\[2\]"),
        (lambda w: optim.SGD().apply_gradients([([1], w)] * 2), ValueError, "twice"),
        (lambda w: optim.SGD().apply_gradients([(w, 1.0)]), TypeError, "one is a float"),
        (lambda w: optim.SGD().apply_gradients([([1], w.long())]), TypeError, "floating-point"),
        (lambda w: optim.SGD().minimize(lambda: w.detach(), [w]), ValueError, "requires a grad"),
        (lambda w: optim.ExponentialDecay(0.1, 0, 0.5), ValueError, "above 0"),
        (lambda w: optim.PiecewiseConstantDecay([1], [1]), ValueError, "one value more"),
        (lambda w: optim.SGD(lr={"class_name": "os.system"}), ValueError, "not a stored schedule"),
    ],
)
def test_bad_input_is_refused_with_the_reason(action, error, text):
    w = weight(1.0)
    with pytest.raises(error, match=text):
        action(w)
    assert w.item() == 1


@pytest.mark.parametrize("name", ["Adam", "SGD", "RMSprop"])
@pytest.mark.parametrize(
    "rate", [1, 0.5, torch.tensor(0.5), lambda: 0.5, optim.InverseTimeDecay(0.5, 1, 0.1)]
)
def test_the_rate_may_come_first_as_in_keras(name, rate):
    first, second = weight(1.0, 2.0), weight(1.0, 2.0)
    late, bound = getattr(optim, name)(rate, 0.5), getattr(optim, name)([second], rate, 0.5)
    for _ in range(2):
        late.minimize(first.square().sum(), [first])
        bound.minimize(second.square().sum())
    assert first.tolist() == second.tolist() != [1, 2]


def test_no_weights_fit_only_an_optimizer_that_has_taken_no_step():
    w, adam = weight(1.0), optim.Adam(1.0)
    adam.set_weights([])
    adam.apply_gradients([(torch.ones(1), w)])
    with pytest.raises(ValueError, match="0"):
        adam.set_weights([])
