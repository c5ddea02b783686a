"""Metrics and quantized weights, whose libraries leave state out or do not load it again."""

import importlib

import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint
from tests.state import stacks
from tests.support.processes import run_python

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tm():
    return importlib.import_module("torchmetrics")


def carry(path, old, new, **restoring):
    return Checkpoint(it=new).restore(Checkpoint(it=old).write(path), **restoring)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("inside", [lambda metric: metric, lambda metric: nn.ModuleList([metric])])
def test_a_metric_goes_on_from_the_saved_state(path, tm, persistent, inside):
    old, new = tm.MeanMetric(), tm.MeanMetric()
    old.persistent(persistent), new.persistent(persistent)
    old.update(5.0), new.update(100.0), new.compute()
    carry(path, inside(old), inside(new)).assert_consumed()
    assert (new.compute(), new.update_count) == (5, 1)
    new.update(1.0)
    assert new.compute() == 3
    new.reset(), new.update(1.0)
    assert new.compute() == 1


def test_a_list_state_takes_the_saved_length(path, tm):
    old, new = tm.CatMetric(), tm.CatMetric()
    old.update(torch.ones(2))
    for _ in range(3):
        new.update(torch.zeros(4))
    carry(path, old, new).assert_consumed()
    assert new.compute().tolist() == [1, 1]


@pytest.mark.parametrize("was_used", [False, True])
def test_metrics_that_share_their_states_count_each_batch_once(path, tm, was_used):
    def collection():
        return tm.MetricCollection([tm.Precision("binary"), tm.Recall("binary")])

    first, second = (torch.tensor([[1, 0, 1], labels]) for labels in ([1, 1, 0], [1, 0, 1]))
    old, new = collection(), collection()
    old.update(*first), old.update(*first)
    if was_used:
        new.update(*second), new.update(*second)
    carry(path, old, new).assert_consumed()
    old.update(*second), new.update(*second)
    assert new.compute() == old.compute()


def test_a_metric_with_other_arguments_is_a_mismatch_and_can_be_kept(path, tm):
    old, new = (tm.ConfusionMatrix("multiclass", num_classes=count) for count in (2, 3))
    with pytest.raises(keepstep.MismatchError, match="confmat"):
        carry(path, old, new)
    carry(path, old, new, keep_live="it").assert_consumed()
    assert new.confmat.shape == (3, 3)


def four_bit(seed, quant_type="nf4", compress=True, outputs=64):
    import bitsandbytes

    torch.manual_seed(seed)
    layer = bitsandbytes.nn.Linear4bit(
        64, outputs, True, torch.float32, compress_statistics=compress, quant_type=quant_type
    )
    return nn.Sequential(layer)


@pytest.mark.parametrize("quant_type", ["nf4", "fp4"])
@pytest.mark.parametrize("compress", [False, True])
def test_a_4_bit_layer_gets_its_codes_and_its_scales(path, quant_type, compress):
    old, new = (four_bit(seed, quant_type, compress).to("cpu") for seed in (0, 1))
    carry(path, old, new).assert_consumed()
    inputs = torch.randn(2, 64)
    assert torch.equal(new(inputs), old(inputs))


@pytest.mark.parametrize("is_quantized", [True, False])
def test_a_4_bit_layer_that_does_not_fit_is_left_as_it_was(path, is_quantized):
    old = four_bit(0, outputs=128).to("cpu") if is_quantized else four_bit(0)
    new, inputs = four_bit(1).to("cpu"), torch.randn(2, 64)
    before = new(inputs)
    with pytest.raises(keepstep.MismatchError):
        carry(path, old, new)
    assert torch.equal(new(inputs), before)


def int8(**options):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    model = stacks.mlp()
    quantize_(model, Int8WeightOnlyConfig(**options))
    return model


def test_a_tensor_subclass_is_filled_in_place(path):
    old, new, inputs = int8(), int8(), torch.randn(2, 4)
    weight = new[0].weight
    carry(path, old, new).assert_consumed()
    assert new[0].weight is weight
    assert torch.equal(new(inputs), old(inputs))


@pytest.mark.parametrize("turn", [1, -1])
def test_a_subclass_and_a_plain_tensor_do_not_fit_each_other(path, turn):
    with pytest.raises(keepstep.MismatchError, match="it/0/weight"):
        carry(path, *[int8(), stacks.mlp()][::turn])


def test_a_subclass_is_read_as_its_parts_without_its_library(path):
    ckpt, step = stacks.eight_bit_slots()
    step(ckpt, 0)
    script = """
        import sys, keepstep
        print(*keepstep.load(sys.argv[1], select="optimizer/state/model/2/weight/exp_avg"))
        assert "torchao" not in sys.modules
    """
    assert run_python(script, ckpt.write(path)).stdout.split() == ["codes", "scale", "qmap"]
