"""Folders that DeepSpeed has just written, with the live engine's state as the reference."""

import importlib.util

import pytest
import torch

import keepstep
from tests.foreign.deepspeed_runs import Case, batch, build, train
from tests.support.compare import assert_same
from tests.support.ranks import on_ranks

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="It needs DeepSpeed."),
]

EVERY_STAGE = [Case(stage, kind) for stage in range(4) for kind in ("fp32", "bf16", "fp16")]
CASES = {
    1: [Case(0), Case(1), Case(2, "bf16"), Case(3)],
    2: [
        Case(0, "fp16", option="fused"),
        Case(1, "bf16", option="bf16_optimizer"),
        Case(2),
        Case(3),
    ],
    3: [
        *EVERY_STAGE,
        Case(1, "bf16", option="bf16_optimizer"),
        Case(2, "bf16", zero=(("parameter_alignment", True),)),
        Case(2, zero=(("offload_optimizer", {"device": "cpu"}),)),
        Case(2, option="nadam"),
        Case(2, option="no_frozen"),
        Case(3, zero=(("sub_group_size", 10),)),
        Case(3, zero=(("stage3_param_persistence_threshold", 10),)),
        Case(3, option="no_frozen"),
    ],
}
ELASTIC = Case(2, zero=(("elastic_checkpoint", True),))
ROUND_ROBIN = Case(2, zero=(("round_robin_gradients", True),))
RUNS = [
    pytest.param(size, case, id=f"{size}-{case.name}") for size in CASES for case in CASES[size]
]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """The folder with the runs of each world size."""
    folders = {size: tmp_path_factory.mktemp(f"ranks{size}") for size in CASES}
    for size, folder in folders.items():
        on_ranks(size, train, folder, CASES[size] + ([ELASTIC, ROUND_ROBIN] if size == 3 else []))
    return folders


def flat(tree, prefix=""):
    found = {}
    for key, value in tree.items():
        found |= (
            flat(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
        )
    return dict(sorted(found.items()))


@pytest.mark.parametrize(("size", "case"), RUNS)
def test_a_plain_model_and_optimizer_get_the_engines_state(written, size, case):
    run, expected = written[size] / case.name, torch.load(written[size] / f"{case.name}.pt")
    assert_same(
        flat(keepstep.load(run, select="model", framework="torch")), flat(expected["model"])
    )

    net, optimizer, scheduler = build(
        1, torch.optim.NAdam if "nadam" in case else torch.optim.AdamW
    )
    state = keepstep.Checkpoint(model=net, optimizer=optimizer, scheduler=scheduler)
    absent = ["model/frozen"] if "no_frozen" in case else []
    state.restore(run, cast=True, keep_live=absent).expect_partial()
    # Without ZeRO, DeepSpeed creates the state for its master copies by taking a step.
    steps = 3.0 if case.stage == 0 and case.precision != "fp32" else 2.0
    for name, moments in expected["state"].items():
        param = net.get_parameter(name)
        assert_same(param, expected["model"][name])
        assert_same({key: optimizer.state[param][key] for key in moments}, moments)
        assert_same(optimizer.state[param]["step"], torch.tensor(steps))
    counters = [v for slots in optimizer.state.values() for v in slots.values() if not v.ndim]
    assert len({counter.data_ptr() for counter in counters}) == len(counters)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01 * 0.9 * 0.9, 0.02 * 0.9 * 0.9]
    assert scheduler.last_epoch == 2

    engine = keepstep.load(run, select="deepspeed")
    if case.precision == "fp16":
        scaler = {"cur_scale": 16, "cur_iter": 2, "last_overflow_iter": -1, "cur_hysteresis": 2}
        assert engine.pop("loss_scaler") == scaler
    assert engine == {"global_steps": 2, "global_samples": 8 * size, "skipped_steps": 0}
    assert_same(
        keepstep.load(run, select="client_state", framework="torch"),
        {"epoch": 1, "seen": torch.arange(3)},
    )


@pytest.mark.parametrize("stage", range(4))
def test_plain_pytorch_continues_to_the_same_bits(written, stage):
    net, optimizer, scheduler = build(1)
    state = keepstep.Checkpoint(model=net, optimizer=optimizer, scheduler=scheduler)
    case = next(case for case in CASES[3] if case.stage == stage)
    size = 1 if case in CASES[1] else 2
    state.restore(written[size] / case.name / "early").expect_partial()
    net(batch(1)).backward()
    optimizer.step()
    expected = torch.load(written[size] / f"{case.name}.pt")["model"]
    assert_same(flat(net.state_dict()), flat(expected))


def test_parameters_in_round_robin_order_are_found(written):
    # DeepSpeed's accessors overlook that order, so the reference is a run that sums in another.
    saved, expected = (
        keepstep.load(written[3] / case.name, framework="torch") for case in (ROUND_ROBIN, Case(2))
    )
    torch.testing.assert_close(saved["model"], expected["model"])
    torch.testing.assert_close(saved["optimizer"]["state"], expected["optimizer"]["state"])


def test_an_elastic_checkpoint_gives_its_weights_and_refuses_its_optimizer(written):
    run, expected = written[3] / ELASTIC.name, torch.load(written[3] / f"{ELASTIC.name}.pt")
    assert_same(
        flat(keepstep.load(run, select="model", framework="torch")), flat(expected["model"])
    )
    with pytest.raises(keepstep.UnsupportedError, match="elastic_checkpoint"):
        keepstep.load(run)


@pytest.mark.parametrize("case", [Case(2), Case(3)], ids=lambda case: case.name)
def test_a_file_from_another_world_size_is_refused(written, tmp_path, case):
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    for file in (written[3] / case.name / "early").iterdir():
        source = written[2] / case.name / "early" / name if file.name == name else file
        (tmp_path / file.name).write_bytes(source.read_bytes())
    with pytest.raises(keepstep.CorruptError, match=f"{name}.*world size"):
        keepstep.load(tmp_path)
