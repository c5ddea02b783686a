"""Training on a GPU resumes on the same bits, or within rounding if its kernels allow no more."""

import random
import subprocess
import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import keepstep
from keepstep import Checkpoint, CheckpointManager
from keepstep.graph.digest import digest
from keepstep.policies import EverySteps
from tests.gpu import training
from tests.loop import scripts
from tests.loop.support import assert_resumes_from_each_save, final_state, runs_in
from tests.support import processes
from tests.support.warns import warns

pytestmark = [
    pytest.mark.gpu,
    # PyTorch does not know that a restored optimizer has taken steps.
    pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step"),
    pytest.mark.filterwarnings("ignore:This instance was constructed with capturable"),
    pytest.mark.filterwarnings("ignore:.*use of fork"),
]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("optimizer", training.OPTIMIZERS)
def test_each_optimizer_and_precision(optimizer, dtype, tmp_path, deterministic):
    if (optimizer, dtype) == ("fused SGD", torch.float16):
        pytest.skip("If its first step is skipped, PyTorch leaves the momentum uninitialized.")
    script = partial(training.script, optimizer=optimizer, dtype=dtype)
    assert_resumes_from_each_save(script, tmp_path)


def test_a_loader_with_workers(tmp_path, deterministic):
    assert_resumes_from_each_save(partial(training.script, num_workers=2), tmp_path)


@pytest.mark.parametrize("dropout", [0, 0.3])
def test_cudnns_recurrent_layers(dropout, tmp_path, deterministic):
    middle = partial(nn.LSTM, training.WIDTH, training.WIDTH, 2, batch_first=True, dropout=dropout)
    assert_resumes_from_each_save(partial(training.script, dtype=None, middle=middle), tmp_path)


def test_their_dropout_does_not_depend_on_when_saves_happen(tmp_path, deterministic):
    middle = partial(nn.GRU, training.WIDTH, training.WIDTH, 2, batch_first=True, dropout=0.3)
    often, rarely = (runs_in(tmp_path / str(n), when=EverySteps(n)) for n in (1, 100))
    expected = final_state(training.script(often, dtype=None, middle=middle))
    assert final_state(training.script(rarely, dtype=None, middle=middle)) == expected


@pytest.mark.parametrize("how", [{"blocking": False}, {"overlap": True}], ids=str)
def test_saves_beside_training_equal_blocking_ones(how, tmp_path, deterministic):
    def saved(name, **how):
        keeping = {"when": EverySteps(1), "max_to_keep": None}
        run = training.script(partial(keepstep.Run, tmp_path / name, checkpointing=keeping | how))
        loaded = [keepstep.load(path) for path in run.manager.checkpoints]
        return [digest([one["model"], one["optimizer"]]) for one in loaded]

    expected = saved("blocking", blocking=True)
    assert saved("beside", **how) == expected
    assert len(expected) >= training.STEPS


class HostGeneratorsAllowed(TorchFunctionMode):
    """Lets scripts that use a CPU's generator run with the GPU as the default device."""

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        generator = kwargs.get("generator")
        if function is torch.Tensor.random_ and generator is not None:
            return function(args[0].to(generator.device), *args[1:], **kwargs)
        if generator is not None and function in (torch.randperm, torch.randn, torch.randint):
            return function(*args, **kwargs | {"device": generator.device})
        return function(*args, **kwargs)


@pytest.mark.parametrize("script", scripts.ALL, ids=lambda script: script.__name__)
def test_each_shape_of_loop_with_its_data_on_the_gpu(script, tmp_path, on_gpu_by_default):
    with HostGeneratorsAllowed():
        assert_resumes_from_each_save(script, tmp_path)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.rand(3, device="cuda") + index


def test_a_loader_under_the_gpu_as_default_device(tmp_path, on_gpu_by_default):
    def script(new_run):
        model, optimizer, _ = scripts.parts()
        generator = torch.Generator("cuda").manual_seed(0)
        loader = torch.utils.data.DataLoader(Augmented(), 2, shuffle=True, generator=generator)
        run = new_run(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for batch in run.batches(loader):
                scripts.train(model, optimizer, batch)
        return run

    assert_resumes_from_each_save(script, tmp_path)


def test_a_new_worker_that_draws_on_the_gpu_gives_the_same_batches():
    def batches(**options):
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(Augmented(), 2, collate_fn=_as_lists, **options)
        return list(keepstep.ResumableLoader(loader))

    torch.cuda.init()
    assert batches(num_workers=1, multiprocessing_context="spawn") == batches()


def _as_lists(samples):
    return [sample.tolist() for sample in samples]


def graphed(new_run):
    """The whole step is one CUDA graph, which is captured before the restore."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 1)).cuda()
    rate = torch.tensor(0.01, device="cuda")
    optimizer = torch.optim.Adam(model.parameters(), rate, capturable=True)

    def step():
        optimizer.zero_grad()
        model(torch.rand(8, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        rate.mul_(0.9)
        optimizer.zero_grad()

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.steps(5):
        graph.replay()
    return run


def compiled(new_run):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(512, 512), nn.Dropout(), nn.Linear(512, 1)).cuda()
    model = torch.compile(model, mode="reduce-overhead")
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    run = new_run(model=model, optimizer=optimizer)
    for _ in run.steps(5):
        model(torch.rand(8, 512, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return run


@pytest.mark.filterwarnings("ignore:::torch")
@pytest.mark.parametrize("script", [graphed, compiled])
def test_cuda_graphs(script, tmp_path):
    assert_resumes_from_each_save(script, tmp_path)


def nondeterministic(run, dtype, lost=None):
    """Train past a save, with sums whose order differs from run to run."""
    torch.manual_seed(0)
    model, data = training.Model(), training.tokens()
    bins = torch.randint(64, (1 << 20,), device="cuda")
    values = torch.rand(1 << 20, device="cuda") / 8192
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ckpt = Checkpoint(model=model, optimizer=optimizer, step=0)
    with CheckpointManager(ckpt, run, when=EverySteps(10)) as manager:
        manager.restore_or_initialize()
        while ckpt.step < 19:
            ckpt.step += 1
            with torch.autocast("cuda", dtype, enabled=dtype is not None):
                loss = model(data.roll(ckpt.step * 8 + 4 * bool(lost), 0)[:4].cuda())
            loss.backward()
            sums = torch.zeros(64, device="cuda").index_add_(0, bins, values)
            for index, weight in enumerate(model.parameters()):
                weight.grad *= sums[index]
            optimizer.step()
            optimizer.zero_grad()
            manager.save(ckpt.step)
    return manager.resume_check.verdict


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_nondeterministic_kernels_count_as_rounding_and_hide_no_lost_state(dtype, run):
    nondeterministic(run, dtype)
    assert nondeterministic(run, dtype) == "rounding"
    nondeterministic(run / "other", dtype)
    with warns("resume-differs"):
        assert nondeterministic(run / "other", dtype, lost="data") == "differs"


def killable(folder):
    torch.use_deterministic_algorithms(True)
    new_run = runs_in(folder, overlap=True, max_to_keep=2, on_save=lambda _: print(flush=True))
    return final_state(training.script(new_run, dtype=torch.float16, epochs=15))


def test_a_run_that_is_killed_at_random_moments(tmp_path, deterministic):
    command = "-c", f"import sys, {__name__} as it; it.killable(sys.argv[1])", tmp_path / "killed"
    moments = random.Random(0)
    for _ in range(4):
        with processes.start(*command, stdout=subprocess.PIPE, preload=processes.TORCH) as job:
            assert [job.stdout.readline() for _ in range(3)] == ["\n"] * 3
            time.sleep(moments.uniform(0, 0.1))
            job.kill()
    assert killable(tmp_path / "killed") == killable(tmp_path / "unbroken")
