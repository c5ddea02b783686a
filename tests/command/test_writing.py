"""`convert` and `average`."""

import os

import ml_dtypes
import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import keepstep
from tests.support import codes, files
from tests.support.command import as_json, keepstep_command
from tests.support.compare import assert_same
from tests.support.files import FORMATS
from tests.support.processes import run_python


def trained():
    model = nn.ModuleDict(
        {"body": nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), "head": nn.Linear(3, 1)}
    )
    adam = torch.optim.Adam(model.parameters())
    model.head(model.body(torch.randn(4, 3))).sum().backward()
    adam.step()
    return keepstep.Checkpoint(model=model, adam=adam, step=1, name="first")


@pytest.mark.parametrize("target", FORMATS)
@pytest.mark.parametrize("source", FORMATS)
def test_a_model_converts_from_any_format_to_any(source, target, tmp_path):
    old, new = trained().model, trained().model
    keepstep.save(tmp_path / "a", old, options=keepstep.CheckpointOptions(source))
    assert as_json("convert", tmp_path / "a", tmp_path / "b", "--to", target)["arrays"] == 9
    keepstep.Checkpoint(new).restore(tmp_path / "b").assert_consumed()
    assert_same(new.state_dict(), old.state_dict())


def test_select_rename_and_cast_make_a_file_for_another_model(path, tmp_path):
    ckpt, out = trained(), tmp_path / "out.safetensors"
    renames = [f"--rename={move}" for move in ("body/0=encoder/fc", "body/1=norm", "head=")]
    keepstep_command(
        "convert", ckpt.write(path), out, "--select", "model", *renames, "--cast", "bf16"
    )
    expected = {
        key.replace("body.0", "encoder.fc").replace("body.1", "norm").removeprefix("head."): (
            value.bfloat16() if value.is_floating_point() else value
        )
        for key, value in ckpt.model.state_dict().items()
    }
    assert_same(sorted(safetensors.torch.load_file(out).items()), sorted(expected.items()))


@pytest.mark.parametrize(
    ("keys", "arguments", "expected"),
    [
        (["module.a.w", "module.b"], ["--rename", "module.="], ["a.w", "b"]),
        (["a.w", "b"], ["--rename", "=net.x"], ["net.x.a.w", "net.x.b"]),
        (["a.w", "a.v", "b.u"], ["--rename", "a.w=b.w"], ["a.v", "b.u", "b.w"]),
        (["a/w", "ab/w"], ["--rename", "a=c/d"], ["ab/w", "c/d/w"]),
        (["a/x/w", "b/w"], ["--select", "a"], ["x/w"]),
        (["a.w", "b.w"], ["--select", "b.w"], ["b.w"]),
    ],
)
def test_flat_names_are_selected_and_renamed_as_they_are_spelled(keys, arguments, expected, path):
    safetensors.torch.save_file({key: torch.ones(1) for key in keys}, path)
    keepstep_command("convert", path, f"{path}.safetensors", *arguments)
    assert sorted(safetensors.torch.load_file(f"{path}.safetensors")) == expected


def test_slots_still_follow_their_parameters_after_a_rename(run, tmp_path):
    old, new = trained(), trained()
    keepstep.CheckpointManager(old, run).save(5, metrics={"loss": 0.5}, metadata={"by": "me"})
    keepstep_command("convert", run, tmp_path / "out", "--rename", "model=net")
    keepstep.Checkpoint(net=new.model, adam=new.adam, step=0, name="").restore(
        tmp_path / "out"
    ).assert_consumed()
    assert_same(new.adam.state_dict(), old.adam.state_dict())
    with keepstep.load_checkpoint(tmp_path / "out") as reader:
        assert (reader.step, reader.metrics, reader.metadata) == (5, {"loss": 0.5}, {"by": "me"})


def test_what_is_lost_on_the_way_is_said(path, tmp_path):
    keepstep.save(path, {"w": np.array([1e6, np.inf]), "count": np.array(70001.0), "name": "x"})
    done = keepstep_command(
        "convert", path, f"{tmp_path}/hub/", "--to", "safetensors", "--cast", "float16"
    )
    overflow, left_out = done.stderr.splitlines()
    assert codes.matches(overflow, "cast-overflow", "warning:", "w", "float16")
    assert not codes.matches(overflow, "cast-overflow", "count")
    assert codes.matches(left_out, "left-out", "warning:", "safetensors", "name")
    assert keepstep.load(tmp_path / "hub")["count"] == 70001


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_overwritten_without_force_and_no_other_file_with_it(format, tmp_path):
    a, b = (keepstep.save(tmp_path / name, {"w": np.full(2, ord(name) * 1.0)}) for name in "ab")
    (tmp_path / "notes").write_text("mine")
    keepstep_command("convert", a, out := tmp_path / "out", "--to", format)
    before = files.snapshot(tmp_path)
    for call in (["convert", b, out], ["average", a, b, "-o", out]):
        assert "--force" in keepstep_command(*call, "--to", format, status=2).stderr
    keepstep_command("convert", b, tmp_path / "notes", "--to", format, "--force", status=2)
    assert files.snapshot(tmp_path) == before
    keepstep_command("average", out, b, "-o", out, "--to", format, "--force")
    assert keepstep.load(out)["w"].tolist() == [97.5, 97.5]


@pytest.mark.parametrize("format", FORMATS)
def test_damage_in_the_source_leaves_no_output(format, path, tmp_path):
    files.flip(files.data_files(keepstep.save(path, {"w": np.ones(9)}))[0], -1)
    keepstep_command("convert", path, tmp_path / "out", "--to", format, status=1)
    assert os.listdir(tmp_path) == ["ckpt"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--rename", "model"], 2, "OLD=NEW"),
        (["--rename", "modl=net"], 2, "nothing to rename at modl"),
        (["--rename", "model/head=model/body/0"], 2, "would replace"),
        (["--rename", "step=name"], 2, "would replace"),
        (["--rename", "adam/state=x"], 2, "moved whole"),
        (["--cast", "int8"], 2, "floating-point type"),
        (["--select", "modl"], 2, "not found"),
        (["--to", "onnx"], 2, "'safetensors'"),
    ],
)
def test_a_wrong_request_writes_nothing(arguments, status, message, path, tmp_path):
    done = keepstep_command(
        "convert", trained().write(path), tmp_path / "out", *arguments, status=status
    )
    assert message in done.stderr
    assert os.listdir(tmp_path) == ["ckpt"]


def test_average_is_the_exact_mean_rounded_once_and_the_rest_comes_from_the_last(tmp_path):
    trees = [
        {
            "w": np.random.rand(50).astype(ml_dtypes.bfloat16),
            "n": np.array([i]),
            "scale": np.array(i * 1.0),
            "step": np.array(i * 1.0),
            "i": i,
        }
        for i in range(3)
    ]
    paths = [
        keepstep.save(tmp_path / format, tree, options=keepstep.CheckpointOptions(format))
        for format, tree in zip(("safetensors", "tensorflow", "keepstep"), trees, strict=True)
    ]
    keepstep_command("average", *paths, "-o", tmp_path / "mean")
    mean = np.mean([tree["w"].astype(float) for tree in trees], 0).astype(ml_dtypes.bfloat16)
    assert_same(keepstep.load(tmp_path / "mean"), trees[2] | {"w": mean, "scale": np.array(1.0)})
    other = keepstep.save(tmp_path / "other", trees[0] | {"w": np.ones(3), "more": np.ones(1)})
    message = keepstep_command("average", other, paths[2], "-o", tmp_path / "no", status=1).stderr
    assert f"more is only in {other}, w is float64[3] and bfloat16[50]" in message
    keepstep_command("average", other, "-o", tmp_path / "no", status=2)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_checkpoint(tmp_path):
    block = np.random.rand(4 << 20).astype("f4")
    keepstep.save(tmp_path / "a", [np.broadcast_to(block, (2, *block.shape)) for _ in range(12)])
    script = """
        import contextlib, os, sys
        from keepstep.cli.app import app
        os.chdir(sys.argv[1])
        os.fsync = lambda _: None
        for call in sys.argv[2:]:
            with contextlib.suppress(SystemExit):
                app(call.split())
        print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
    """
    calls = [
        "convert a b --to tensorflow",
        "average a b -o c.safetensors --cast float16",
        "diff b a",
    ]
    # Compiling takes memory too, so a first run on a small checkpoint caches all the bytecode.
    env = os.environ | {"PYTHONPYCACHEPREFIX": str(tmp_path / "pyc"), "PYTHONDONTWRITEBYTECODE": ""}
    keepstep.save(tmp_path / "small/a", [block[:2]])
    run_python(script, tmp_path / "small", *calls, env=env)
    *_, compared, peak = run_python(script, tmp_path, *calls, env=env).stdout.splitlines()
    assert compared == "0 changed, 0 added, 0 removed, 12 the same"
    assert os.path.getsize(tmp_path / "c.safetensors") > 192 << 20
    assert int(peak) < (32 + 256) << 10  # The whole process, where the checkpoint takes 384 MiB.
