"""Each private part of PyTorch that keepstep relies on, checked against public behaviour."""

import importlib
import inspect
import re

import pytest
import torch
from torch import nn, optim
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.optim import lr_scheduler as lrs

from keepstep.adapters.torch import private
from tests.support.versions import needs


def test_a_modules_registries_hold_what_its_state_dict_does():
    norm = nn.BatchNorm1d(2, affine=False)
    norm.register_buffer("scratch", torch.ones(1), persistent=False)
    norm.child = nn.ReLU()
    assert private.parameters(norm) == {"weight": None, "bias": None}
    assert list(private.buffers(norm)) == [*norm.state_dict(), "scratch"]
    assert (private.non_persistent(norm), private.submodules(norm)) == (
        {"scratch"},
        {"child": norm.child},
    )
    assert (
        private.metadata(norm.state_dict())[""]
        == {"version": private.version(norm)}
        == {"version": 2}
    )
    assert isinstance(norm, private.NORMS)
    assert isinstance(nn.LazyInstanceNorm1d(), private.NORMS)
    assert private.EXTRA_STATE == nn.modules.module._EXTRA_STATE_KEY_SUFFIX


# `tests/ranks/test_deepspeed.py` unwraps real engines.
@pytest.mark.parametrize("name", [name for name in private.WRAPPERS if name.startswith("torch.")])
def test_each_wrapper_is_where_it_was(name):
    module, _, cls = name.rpartition(".")
    source = inspect.getsource(getattr(importlib.import_module(module), cls))
    assert f"self.{private.WRAPPERS[name][0]} = mod" in source


@pytest.mark.parametrize(
    "register",
    [
        "state_dict_pre_hook",
        "state_dict_post_hook",
        "load_state_dict_pre_hook",
        "load_state_dict_post_hook",
    ],
)
def test_every_kind_of_state_dict_hook_is_seen(register):
    module = nn.LazyBatchNorm1d()
    optimizer = optim.SGD(module.parameters())
    assert not private.customises_state(module)
    assert not private.optimizer_has_hooks(optimizer)
    for target in (module, optimizer):
        getattr(target, f"register_{register}")(lambda *_: None)
    assert private.customises_state(module)
    assert private.optimizer_has_hooks(optimizer)


def test_a_schedulers_lists_by_group_are_all_known():
    optimizer = optim.SGD(
        [{"params": [nn.Parameter(torch.ones(1))]} for _ in range(3)], momentum=0.9
    )
    made = [
        lrs.LambdaLR(optimizer, lambda _: 1),
        lrs.CyclicLR(optimizer, 0.1, 1),
        lrs.ReduceLROnPlateau(optimizer),
    ]
    found = {
        k for s in made for k, v in s.state_dict().items() if isinstance(v, list) and len(v) == 3
    }
    assert found == set(private.PER_GROUP)
    assert len(lrs.ChainedScheduler(made[:2]).state_dict()[private.NESTED_SCHEDULERS]) == 2


def test_the_last_hook_is_told_from_the_others():
    with register_module_buffer_registration_hook(print) as first:
        assert private.runs_last(first)
        with register_module_buffer_registration_hook(print):
            assert not private.runs_last(first)


@needs("torch", "2.9")
def test_compile_still_words_its_warning_so():
    source = inspect.getsource(torch._dynamo.eval_frame.OptimizedModule.__call__)
    assert re.search(private.COMPILE_WARNING, source)


def test_only_subclasses_that_dispatch_are_told_apart():
    from torch._subclasses import FakeTensor

    assert private.is_dispatch_subclass(FakeTensor)
    assert not private.is_dispatch_subclass(type("Tagged", (nn.Parameter,), {}))


def test_a_tensors_version_counts_its_writes():
    tensor = torch.zeros(2)
    before = private.tensor_version(tensor)
    tensor[0].add_(1)
    assert private.tensor_version(tensor) == before + 1
    with torch.inference_mode():
        assert private.tensor_version(torch.zeros(2)) == 0
    assert private.tensor_version(nn.LazyLinear(2).weight) >= 0


def test_only_an_optimizer_that_was_initialised_takes_step_hooks():
    assert private.takes_step_hooks(optim.SGD(nn.Linear(2, 2).parameters()))
    bare = optim.SGD.__new__(optim.SGD)
    assert not private.takes_step_hooks(bare)
    with pytest.raises(AttributeError):
        bare.register_step_post_hook(print)


def test_a_scaler_shows_that_it_has_skipped_a_step():
    weight, scaler = torch.nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu")
    optimizer, seen = torch.optim.SGD([weight]), [private.may_have_skipped_a_step(scaler)]
    for factor in (1, torch.inf, 1):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(private.may_have_skipped_a_step(scaler))
    assert seen == [False, False, True, False]
