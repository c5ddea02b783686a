"""Moving tensors between a GPU and files: the values, the order of the work, and the memory."""

import os
import threading

import pytest
import torch
from torch import nn

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.adapters.torch import device_hashes
from keepstep.graph import sample
from tests.devices.tensors import odd_tensors, on_host
from tests.support.compare import assert_same
from tests.support.files import data_files, flip
from tests.support.models import Net, trained, weights
from tests.support.processes import run_python
from tests.support.warns import ignoring, warns

pytestmark = pytest.mark.gpu
MIB = 1 << 20
BOTH_WAYS = pytest.mark.parametrize("blocking", [True, False])


def keep_busy():
    """Queue about 0.2 s of work on the current stream."""
    torch.cuda._sleep(400_000_000)


@BOTH_WAYS
@pytest.mark.parametrize("format", ["keepstep", "safetensors"])
@ignoring("view-filled|view-replaced")  # safetensors records no positions.
def test_every_layout_and_dtype_comes_back(blocking, format, path):
    ckpt, other = Checkpoint(state := odd_tensors("cuda")), odd_tensors("cuda")
    ckpt.write(path, keepstep.CheckpointOptions(format), blocking=blocking)
    ckpt.wait()
    Checkpoint(other).restore(path)
    assert_same(on_host(other), on_host(state))


@BOTH_WAYS
def test_a_save_and_a_restore_come_after_the_work_that_is_queued(blocking, path):
    ckpt = Checkpoint(x=(x := torch.zeros(3000, 3000, device="cuda")), t=x.T[::2])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        keep_busy()
        x += 1
        ckpt.write(path, blocking=blocking)
        ckpt.wait()
        keep_busy()
        x += 1
        ckpt.restore(path)
    torch.cuda.synchronize()
    assert (x == 1).all()
    assert keepstep.load(path, framework="torch", device="cuda")["t"].is_cuda


def test_a_restore_casts_and_damage_changes_nothing(path):
    keepstep.save(path, {"x": (x := torch.rand(10 * MIB, device="cuda"))})
    Checkpoint(x=(half := torch.zeros_like(x, dtype=torch.bfloat16))).restore(path, cast=True)
    assert torch.equal(half, x.bfloat16())
    flip(data_files(path)[0], -1)
    with pytest.raises(keepstep.CorruptError):
        Checkpoint(x=x.zero_()).restore(path)
    assert not x.any()


def test_a_tensor_whose_memory_has_shrunk_is_refused(path):
    (x := torch.ones(1000, device="cuda")).untyped_storage().resize_(8)
    with pytest.raises(keepstep.UnsupportedError, match="x.*freed"):
        keepstep.save(path, {"x": x})


def test_samples_and_fingerprints_equal_the_hosts():
    found = []
    for device in ("cpu", "cuda"):
        torch.manual_seed(1)
        state = odd_tensors(device) | {"large": torch.rand(3 * MIB).to(device)}
        keep_busy()
        state["large"] += 1
        hashes = device_hashes.of([state["large"].view(torch.uint8)], torch.device(device))
        found.append((sample.take(Checkpoint(**state)).leaves(), hashes))
    assert found[1] == found[0]


@BOTH_WAYS
def test_a_save_and_a_restore_take_little_of_the_gpus_memory(blocking, path):
    state = {f"small{index}": torch.rand(1024, device="cuda") for index in range(2000)}
    state["large"] = torch.rand(64 * MIB, device="cuda")
    state["transposed"] = torch.rand(8192, 8192, device="cuda").T
    ckpt = Checkpoint(state)
    torch.cuda.reset_peak_memory_stats()
    ckpt.write(path, blocking=blocking)
    ckpt.restore(path)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 160 * MIB


def test_closing_a_manager_frees_its_pinned_memory(run):
    def pinned():
        return torch.cuda.host_memory_stats()["allocated_bytes.current"]

    ckpt = Checkpoint(x=torch.rand(60 * MIB, device="cuda"))
    with CheckpointManager(ckpt, run, blocking=False) as manager:
        manager.save(1)
        manager.wait()
        with_one_copy = pinned()
        ckpt.x = torch.rand(120 * MIB, device="cuda")
        manager.save(2)
        assert pinned() <= with_one_copy + 256 * MIB
    assert pinned() <= with_one_copy - 240 * MIB


@pytest.mark.parametrize("through_data", [True, False])
def test_a_write_that_overtakes_the_copy_drops_the_save(through_data, run, held_copy):
    weight = (model := nn.Linear(1000, 1000, device="cuda")).weight
    with CheckpointManager(Checkpoint(model=model), run, overlap=True) as manager:
        manager.save(1)
        (weight.data if through_data else weight.detach()).mul_(2)
        torch.cuda.synchronize()
        with warns("overlapped-save-dropped", "model/weight"):
            held_copy.set(), manager.wait()
        assert manager.checkpoints == []


def test_a_graph_can_be_captured_during_an_overlapped_save(run, held_copy):
    model, x = nn.Linear(8000, 8000, device="cuda"), torch.ones(4, device="cuda")
    ckpt, graph = Checkpoint(model=model), torch.cuda.CUDAGraph()
    with CheckpointManager(ckpt, run, overlap=True) as manager:
        manager.save(1)
        threading.Timer(1, held_copy.set).start()
        with torch.cuda.graph(graph):
            x += 1
            manager.wait()
    graph.replay()
    assert x.tolist() == [2] * 4
    assert torch.equal(keepstep.load(run, framework="torch")["model"]["weight"], model.weight.cpu())


def test_steps_between_saves_do_not_wait_for_the_gpu(run):
    model = nn.Linear(4, 4, device="cuda")
    loop = keepstep.Run(run, model=model, checkpointing={"when": keepstep.policies.EverySteps(999)})
    for step in loop.steps(64):
        if step == 40:  # No probe is due in the next ten steps.
            keep_busy(), keep_busy()
        loop.log(loss=model.weight.detach().sum())
        if step == 50:
            assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("visible", ["", "0"], ids=["no GPU", "an unused GPU"])
def test_a_process_on_the_cpu_restores_it_without_starting_cuda(visible, path, run):
    model, optimizer = trained(model=Net().cuda())
    Checkpoint(model=model, optimizer=optimizer).write(path)
    script = """
        import sys, torch, keepstep
        from tests.support.models import Net, train
        optimizer = torch.optim.Adam((model := Net()).parameters(), foreach=True)
        keepstep.Checkpoint(model=model, optimizer=optimizer).restore(sys.argv[1])
        print(model.a.bias.tolist())
        assert all(slots["exp_avg"].is_cpu for slots in optimizer.state.values())
        run = keepstep.Run(sys.argv[2], model=model)
        for batch in run.batches(torch.utils.data.DataLoader([torch.ones(4)] * 3)):
            run.log(loss=model(batch).sum())
        assert not torch.cuda.is_initialized()
    """
    done = run_python(script, path, run, env=os.environ | {"CUDA_VISIBLE_DEVICES": visible})
    assert done.stdout.strip() == str(weights(model)["a.bias"].tolist())


@pytest.mark.parametrize("saved_on", ["cpu", "cuda"])
@pytest.mark.parametrize("loaded_on", ["cpu", "cuda"])
@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.TransformerEncoderLayer])
def test_a_snapshot_moves_between_devices(layer, saved_on, loaded_on, path):
    def first(outputs):
        return outputs[0] if isinstance(outputs, tuple) else outputs

    options = {} if layer is nn.Linear else {"batch_first": True}
    network, x = layer(8, 2, **options).to(saved_on).eval(), torch.rand(3, 5, 8)
    keepstep.save_snapshot(path, network, (x[:2].to(saved_on),))
    found = first(keepstep.load_snapshot(path).to(loaded_on)(x.to(loaded_on)))
    assert found.device.type == loaded_on
    torch.testing.assert_close(found.cpu(), first(network(x.to(saved_on))).cpu(), atol=2e-3, rtol=0)
