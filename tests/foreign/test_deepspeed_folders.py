"""Stored folders of DeepSpeed: commands, managers, damage, and kinds that are refused."""

import json
import shutil
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import keepstep
from keepstep.catalog.finding import open_path
from keepstep.formats.foreign.deepspeed import partitions, state_files
from keepstep.manifest.schema import Box
from keepstep.storage.locate import locate
from keepstep.storage.store import write_whole
from tests.foreign.deepspeed_runs import STORED, build
from tests.support import files
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.warns import warns

STAGE_0, STAGE_2, STAGE_3 = "stage0-bf16", "stage2-fp32", "stage3-fp16"
MODEL = "mp_rank_00_model_states.pt"
OPTIMIZER = "zero_pp_rank_{}_mp_rank_00_optim_states.pt".format
RANK_MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt".format


def copied(name, folder):
    return shutil.copytree(STORED / name, folder / "run")


def tracked():
    net, optimizer, scheduler = build(1)
    counters = dict.fromkeys(("global_steps", "global_samples", "skipped_steps"), 0)
    client = {"epoch": -1, "seen": torch.zeros(3, dtype=torch.int64)}
    return keepstep.Checkpoint(
        model=net, optimizer=optimizer, scheduler=scheduler, deepspeed=counters, client_state=client
    )


def assert_restored(state, name):
    expected = torch.load(STORED / f"{name}.pt")
    for key, moments in expected["state"].items():
        param = state.model.get_parameter(key)
        assert_same(param, expected["model"][key])
        assert_same({slot: state.optimizer.state[param][slot] for slot in moments}, moments)


def edit(file, change):
    """Change the dict in a file that holds none of DeepSpeed's classes."""
    saved = torch.load(file)
    change(saved)
    torch.save(saved, file)


def test_folders_open_without_deepspeed_or_pytorch(tmp_path):
    script = """
        import sys
        sys.modules["deepspeed"] = sys.modules["torch"] = None
        from tests.support.command import keepstep_command

        for number, run in enumerate(sys.argv[2:]):
            for command in ("ls", "show", "verify"):
                keepstep_command(command, run)
            keepstep_command("convert", run, f"{sys.argv[1]}/{number}")
            keepstep_command("diff", run, f"{sys.argv[1]}/{number}")
    """
    names = (STAGE_0, STAGE_2, STAGE_3)
    run_python(script, tmp_path, *(STORED / name for name in names))
    for number, name in enumerate(names):
        state = tracked()
        state.restore(tmp_path / str(number), cast=True, partial=True).expect_partial()
        assert_restored(state, name)


def test_the_layout_is_that_of_a_plain_run(tmp_path):
    state = tracked()
    state.restore(STORED / STAGE_2).assert_consumed()
    state.write(tmp_path / "plain")
    keepstep_command("diff", STORED / STAGE_2, tmp_path / "plain")
    ours, theirs = keepstep.load(tmp_path / "plain"), keepstep.load(STORED / STAGE_2)
    assert_same(theirs["optimizer"], ours["optimizer"])
    assert theirs["model"]["head"]["weight"] is theirs["model"]["embed"]["weight"]


def test_the_model_is_exported(tmp_path):
    keepstep_command("convert", STORED / STAGE_3, tmp_path / "model.pt", "--select", "model")
    expected = torch.load(STORED / f"{STAGE_3}.pt")["model"]
    assert_same(dict(torch.load(tmp_path / "model.pt")), expected)


def test_a_single_file_still_opens_by_itself():
    assert keepstep.load(STORED / STAGE_2 / "early" / MODEL, select="global_steps") == 1


def test_a_run_in_a_bucket_is_restored():
    store, path = locate("memory://deepspeed/run")
    for file in filter(Path.is_file, (STORED / STAGE_2).rglob("*")):
        name = file.relative_to(STORED / STAGE_2).as_posix()
        write_whole(store, store.join(path, name), file.read_bytes())
    state = tracked()
    state.restore("memory://deepspeed/run").assert_consumed()
    assert_restored(state, STAGE_2)


def test_a_manager_resumes_and_leaves_the_folders_alone(tmp_path):
    run, state = copied(STAGE_2, tmp_path), tracked()
    before = files.snapshot(run)
    with keepstep.CheckpointManager(state, run, max_to_keep=1) as manager:
        assert manager.restore_or_initialize() == str(run / "global_step2")
        assert_restored(state, STAGE_2)
        manager.save(3)
        manager.save(4)
    assert before.items() <= files.snapshot(run).items()
    assert files.entries(run) == ["ckpt-4", "early", "global_step2", "latest"]
    with keepstep.CheckpointManager(tracked(), run, max_to_keep=1) as manager:
        assert manager.restore_or_initialize() == str(run / "ckpt-4")


@pytest.mark.parametrize("tag", ["early", "ckpt-7", "epoch9"])
def test_latest_decides_whatever_the_tag(tmp_path, tag):
    run = copied(STAGE_2, tmp_path)
    (run / "early").rename(run / tag)
    (run / "latest").write_text(tag)
    listing = as_json("ls", run)
    assert {row["name"]: row["step"] for row in listing["checkpoints"]} == {
        tag: 1,
        "global_step2": 2,
    }
    assert listing["latest"] == str(run / tag)
    assert keepstep.load(run / "latest", select="deepspeed/global_steps") == 1
    with keepstep.CheckpointManager(tracked(), run, max_to_keep=1) as manager:
        assert manager.restore_or_initialize() == str(run / tag)


def test_without_latest_the_highest_step_is_taken(tmp_path):
    run = copied(STAGE_2, tmp_path)
    (run / "early").rename(run / "global_step1")
    (run / "latest").unlink()
    assert keepstep.load(run, select="deepspeed/global_steps") == 2


@pytest.mark.parametrize("lose", ["a rank", "the folder"])
def test_a_manager_falls_back_past_a_damaged_save(tmp_path, lose):
    run = copied(STAGE_2, tmp_path)
    (run / "global_step2" / OPTIMIZER(1)).unlink()
    if lose == "the folder":
        shutil.rmtree(run / "global_step2")
    before = files.snapshot(run)
    with pytest.raises(keepstep.CorruptError, match="global_step2"):
        keepstep.load(run)
    with keepstep.CheckpointManager(tracked(), run, max_to_keep=1) as manager:
        with warns("damaged-checkpoint", "global_step2"):
            assert manager.restore_or_initialize() == str(run / "early")
        manager.save(2)
        manager.save(3)
    assert before.items() <= files.snapshot(run).items()


RANK_FILES = [
    *((STAGE_2, name) for name in (MODEL, OPTIMIZER(0), OPTIMIZER(1))),
    *((STAGE_3, name) for name in (RANK_MODEL(0), RANK_MODEL(1), OPTIMIZER(0), OPTIMIZER(1))),
]


@pytest.mark.parametrize(("run", "name"), RANK_FILES)
@pytest.mark.parametrize("fault", ["missing", "did not finish", "same save"])
def test_a_missing_truncated_or_mixed_file_is_named(tmp_path, run, name, fault):
    folder = copied(run, tmp_path) / "global_step2"
    whole = (folder / name).read_bytes()
    (folder / name).unlink()
    if fault == "did not finish":
        (folder / name).write_bytes(whole[:-100])
    if fault == "same save":
        shutil.copy(folder.parent / "early" / name, folder)
    with pytest.raises(keepstep.CorruptError) as caught:
        keepstep.load(folder)
    assert fault in str(caught.value)
    assert name in str(caught.value) or (fault == "missing" and MODEL in str(caught.value))
    assert not files.held_under(tmp_path)


def test_swapped_ranks_are_refused(tmp_path):
    folder = copied(STAGE_3, tmp_path) / "early"
    for rank in range(2):
        shutil.copy(STORED / STAGE_3 / "early" / OPTIMIZER(rank), folder / OPTIMIZER(1 - rank))
    with pytest.raises(keepstep.CorruptError, match="rank 1, renamed"):
        keepstep.load(folder)


def test_an_optimizer_that_was_reset_is_not_taken_for_a_mix(tmp_path):
    folder = copied(STAGE_2, tmp_path) / "early"
    edit(folder / MODEL, lambda saved: saved.update(global_steps=500))
    assert keepstep.load(folder, select="deepspeed/global_steps") == 500


@pytest.mark.parametrize(("run", "name"), RANK_FILES)
def test_verify_finds_a_flipped_bit_in_any_tensor(tmp_path, run, name):
    file = copied(run, tmp_path) / "early" / name
    with zipfile.ZipFile(file) as archive:
        held = [m for m in archive.infolist() if "/data/" in m.filename and m.file_size]
        offsets = [file.read_bytes().index(archive.read(m), m.header_offset + 64) for m in held]
    for offset in offsets:
        files.flip(file, offset)
        assert name in keepstep_command("verify", file.parent, status=1).output
        files.flip(file, offset)


def test_damage_changes_nothing_and_spares_the_other_partitions(tmp_path):
    folder, state = copied(STAGE_2, tmp_path) / "global_step2", tracked()
    moment = torch.load(STORED / f"{STAGE_2}.pt")["state"]["conv.weight"]["exp_avg"]
    file = folder / OPTIMIZER(1)
    files.flip(file, file.read_bytes().index(moment[-1].numpy().tobytes()))
    with pytest.raises(keepstep.CorruptError, match=file.name):
        state.restore(folder)
    assert_same(state.model.state_dict(), build(1)[0].state_dict())
    keepstep.load(folder, select="model")
    keepstep.load(folder, select="optimizer/state/model/embed/weight")


def test_a_box_is_read_without_the_other_ranks_partitions(tmp_path):
    folder = copied(STAGE_3, tmp_path) / "global_step2"
    weight = torch.load(STORED / f"{STAGE_3}.pt")["model"]["embed.weight"].numpy()
    file = folder / OPTIMIZER(1)
    files.flip(file, file.read_bytes().index(weight[-1].tobytes()))
    with closing(open_path(*locate(str(folder)))) as stored:
        array = stored.graph.array_at(stored.find("model/embed/weight"))
        assert_same(stored.read_array(stored.window(array, Box((1, 1), (2, 3)))), weight[1:3, 1:4])
        with pytest.raises(keepstep.CorruptError, match=file.name):
            stored.read_array(stored.window(array, Box((3, 0), (1, 5))))


def test_the_live_optimizer_may_hold_frozen_parameters():
    state = tracked()
    state.optimizer.param_groups[0]["params"].insert(1, state.model.frozen.weight)
    state.restore(STORED / STAGE_2).assert_consumed()
    assert_restored(state, STAGE_2)


def test_files_beyond_the_limit_are_opened_on_demand(monkeypatch):
    monkeypatch.setattr(state_files, "_MOST_OPEN", 1)
    state = tracked()
    state.restore(STORED / STAGE_3, cast=True, partial=True).expect_partial()
    assert_restored(state, STAGE_3)


@pytest.mark.parametrize(
    ("name", "feature"),
    [
        ("layer_0_expert_1_mp_rank_00_model_states.pt", "MoE"),
        ("expp_rank_0_mp_rank_00_optim_states.pt", "MoE"),
        ("layer_01-model_states.pt", "pipeline parallelism"),
        ("layer_01-model_00-model_states.pt", "pipeline parallelism"),
        ("mp_rank_01_model_states.pt", "tensor parallelism"),
        ("zero", "universal checkpoint"),
        ("offloaded_tensors", "NVMe"),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, name, feature):
    run = copied(STAGE_2, tmp_path)
    (run / "global_step2" / name).touch()
    for path in (run, run / "global_step2"):
        with pytest.raises(keepstep.UnsupportedError, match=feature):
            keepstep.load(path)
    with pytest.raises(keepstep.UnsupportedError, match=feature):
        keepstep.CheckpointManager(tracked(), run, max_to_keep=1).restore_or_initialize()


@pytest.mark.parametrize(
    ("degree", "feature"), [("tp_degree", "tensor"), ("pp_degree", "pipeline")]
)
def test_one_rank_of_a_model_parallel_job_is_refused(tmp_path, degree, feature):
    folder = copied(STAGE_2, tmp_path) / "early"
    edit(folder / MODEL, lambda saved: saved["checkpoint_parallel_dimensions"].update({degree: 2}))
    with pytest.raises(keepstep.UnsupportedError, match=f"{feature} parallelism"):
        keepstep.load(folder)


def test_a_universal_copy_beside_the_run_is_passed_over(tmp_path):
    run = copied(STAGE_2, tmp_path)
    (run / "global_step2_universal" / "zero").mkdir(parents=True)
    shutil.copy(run / "early" / MODEL, run / "global_step2_universal")
    assert keepstep.load(run, select="deepspeed/global_steps") == 2


@pytest.mark.parametrize("twin", ["blocks.2.bias", "frozen.bias"])
def test_equal_weights_without_zero_are_paired_only_if_all_are_trained(tmp_path, twin):
    def make_equal(saved):
        saved["module"][twin].copy_(saved["module"]["blocks.0.bias"])
        if twin == "blocks.2.bias":
            _, first, second, *_ = saved["optimizer"]["fp32_groups"][1]
            second.data.copy_(first * (1 + 1e-6))

    folder = copied(STAGE_0, tmp_path) / "global_step1"
    edit(folder / MODEL, make_equal)
    blocks = keepstep.load(folder, select="model/blocks", framework="torch")
    if twin == "blocks.2.bias":
        assert_same(blocks["2"]["bias"], blocks["0"]["bias"] * (1 + 1e-6))
    else:
        assert blocks["0"]["bias"].dtype == torch.bfloat16
        with pytest.raises(keepstep.UnsupportedError, match="records no names"):
            keepstep.load(folder)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_masters_are_rounded_as_in_pytorch(dtype):
    bits = np.random.default_rng(0).integers(0, 0x7F80, 1000, np.uint32) << 16
    masters = np.concatenate([bits + low for low in (0, 0x1000, 0x7FFF, 0x8000, 0x8001)]).view("f4")
    expected = torch.from_numpy(masters).to(getattr(torch, dtype)).view(torch.uint8)
    assert partitions.rounded(masters.tobytes(), "float32", dtype) == expected.numpy().tobytes()


@pytest.mark.parametrize("has_weights", [True, False])
def test_a_trainers_folder_has_the_engines_state(tmp_path, has_weights):
    folder, state = shutil.copytree(STORED / STAGE_2, tmp_path / "checkpoint-2"), tracked()
    shutil.rmtree(folder / "early")
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": 2}))
    if has_weights:
        rounded = {"gain": torch.tensor(0.5).half()}
        safetensors.torch.save_file(rounded, folder / "model.safetensors")
        assert_same(keepstep.load(folder, framework="torch"), rounded)
    state.trainer_state = {"global_step": 0}
    with keepstep.CheckpointManager(state, tmp_path, max_to_keep=1) as manager:
        assert manager.restore_or_initialize() == str(folder)
    assert_restored(state, STAGE_2)
    assert state.trainer_state == {"global_step": 2}
    assert keepstep.load(folder, select="deepspeed/global_steps") == 2
    assert as_json("verify", folder)["checkpoints"][0]["state"] == "ok"
