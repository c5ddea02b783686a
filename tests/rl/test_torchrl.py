"""TorchRL's replay buffers restore and go on, and a state dict keeps its metadata."""

import signal
import warnings
from collections import OrderedDict

import pytest
import torch

import keepstep
from tests.support.compare import assert_same
from tests.support.processes import run_python
from tests.support.warns import warns

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its C++ parts load only with one version of PyTorch.
    import torchrl.data as data
    from tensordict import TensorDict
    from tensordict.nn import TensorDictParams
    from torchrl.data.replay_buffers import samplers
    from torchrl.envs import GymEnv

# The `newest` target has a PyTorch with which they load.
needs_trees = pytest.mark.skipif(
    not getattr(samplers, "SumSegmentTreeFp32", None), reason="TorchRL's C++ parts did not load"
)


def buffer(cls=data.TensorDictReplayBuffer, storage=data.LazyTensorStorage, **options):
    return lambda: cls(storage=storage(20), batch_size=4, **{k: v() for k, v in options.items()})


BUFFERS = [
    pytest.param(buffer(data.ReplayBuffer), id="plain"),
    pytest.param(buffer(), id="tensordict"),
    pytest.param(buffer(storage=data.LazyMemmapStorage), id="memmap"),
    pytest.param(buffer(storage=data.ListStorage), id="list"),
    pytest.param(buffer(sampler=data.SamplerWithoutReplacement), id="without_replacement"),
    pytest.param(buffer(sampler=lambda: data.SliceSampler(slice_len=2)), id="slices"),
    pytest.param(buffer(generator=lambda: torch.Generator().manual_seed(3)), id="generator"),
    pytest.param(
        buffer(sampler=lambda: data.PrioritizedSampler(20, 0.7, 0.5)),
        id="prioritized",
        marks=needs_trees,
    ),
]


def play(replay, first, count):
    seen = []
    for step in range(first, first + count):
        after = TensorDict(obs=torch.randn(3, 2), done=torch.zeros(3, 1, dtype=bool), batch_size=3)
        episode = torch.full([3], step)
        replay.extend(TensorDict(obs=torch.randn(3, 2), episode=episode, next=after, batch_size=3))
        batch = replay.sample()
        if isinstance(replay.sampler, data.PrioritizedSampler):
            replay.update_priority(batch["index"], batch["obs"][:, 0].abs())
        seen.append((batch.to_dict(), list(batch["next"].batch_size)))
    return [(sorted(batch.items(), key=lambda pair: pair[0]), size) for batch, size in seen]


@pytest.mark.filterwarnings("ignore:Loading the storage on an uninitialized")
@pytest.mark.parametrize("used", [0, 2], ids=["empty", "used"])
@pytest.mark.parametrize("saved_at", [0, 3, 9], ids=["new", "filling", "full"])
@pytest.mark.parametrize("build", BUFFERS)
def test_a_replay_buffer_goes_on_as_the_saved_one_does(build, saved_at, used, tmp_path):
    old, new = build(), build()
    play(new, 100, used if saved_at else 0)
    play(old, 0, saved_at)
    path = keepstep.Checkpoint(buffer=old, rng=keepstep.RandomState()).write(tmp_path / "c")
    expected = play(old, saved_at, 6)
    keepstep.Checkpoint(buffer=new, rng=keepstep.RandomState()).restore(path).assert_consumed()
    assert_same(play(new, saved_at, 6), expected)


@needs_trees
def test_priorities_do_not_go_into_a_sampler_of_another_size(tmp_path):
    path = keepstep.save(tmp_path / "c", {"sampler": data.PrioritizedSampler(20, 0.7, 0.5)})
    with pytest.raises(keepstep.MismatchError, match="room for 30 priorities"):
        keepstep.Checkpoint(sampler=data.PrioritizedSampler(30, 0.7, 0.5)).restore(path)


def test_a_module_with_tensordict_parameters_is_restored(tmp_path):
    def build():
        weights = TensorDict(w=torch.randn(2, 3), inner=TensorDict(b=torch.randn(2), batch_size=2))
        return torch.nn.ModuleDict({"params": TensorDictParams(weights)})

    old, new = build(), build()
    keepstep.Checkpoint(m=new).restore(keepstep.save(tmp_path / "c", {"m": old})).assert_consumed()
    assert_same(new.state_dict(), old.state_dict())


def test_the_gymnasium_inside_torchrls_environment_is_reported_and_the_advice_works(run):
    def train(folder, seed, steps, *names):
        env = GymEnv("Pendulum-v1", max_episode_steps=7)
        torch.manual_seed(env.set_seed(seed))
        env.reset()
        tracked = {name: keepstep.Attributes(env, name) for name in names}
        often = {"when": keepstep.policies.EverySteps(2)}
        loop = keepstep.Run(run / folder, checkpointing=often, env=env, **tracked)
        for _ in loop.steps(steps):
            last = env.step_and_maybe_reset(TensorDict(action=torch.rand(1)))[1]
        return last["observation"]

    with warns("untracked-state", 'keepstep.Attributes(env, "_env")'):
        train("lost", 0, 6)
    train("kept", 0, 4, "_env")
    assert_same(train("kept", 1, 20, "_env"), train("unbroken", 0, 20, "_env"))


NOTES = [
    {"batch_size": [3]},
    {"batch_size": (3, 2), "device": torch.device("cpu"), "dtype": torch.float16},
    {"by_number": {1: "a", (2, 3): [None, b"x"]}},
]


def state_dict(note):
    state = OrderedDict(x=torch.zeros(3))
    state._metadata = OrderedDict({"": note})
    return state


class Storage:
    def __init__(self, note=None):
        self.note = note

    def state_dict(self):
        return {"inner": {} if self.note is None else state_dict(self.note)}

    def load_state_dict(self, state):
        self.note = state["inner"]._metadata[""]


class Noting(torch.nn.Linear):
    note = None

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination._metadata[prefix[:-1]]["note"] = self.note

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self.note = metadata["note"]


@pytest.mark.parametrize("live", [None, {"batch_size": [7]}], ids=["empty", "other"])
@pytest.mark.parametrize("note", NOTES)
def test_load_state_dict_gets_the_saved_metadata(note, live, tmp_path):
    old, new = (Storage(note), Noting(1, 1)), (Storage(live), Noting(1, 1))
    old[1].note, new[1].note = note, live
    keepstep.Checkpoint(both=new).restore(keepstep.save(tmp_path / "c", {"both": old}))
    assert_same([new[0].note, new[1].note], [note, note])


@pytest.mark.parametrize("live", [None, {}, OrderedDict(), state_dict({"batch_size": [7]})])
@pytest.mark.parametrize("note", NOTES)
def test_a_tracked_state_dict_gets_the_saved_metadata(note, live, tmp_path):
    path = keepstep.save(tmp_path / "c", {"best": state_dict(note)})
    ckpt = keepstep.Checkpoint(best=live.copy() if live is not None else None)
    ckpt.restore(path)
    if type(live) is not dict:  # A plain dict is filled in place, and cannot have attributes.
        assert_same(ckpt.best._metadata[""], note)
    assert_same(keepstep.load(path)["best"]._metadata[""], note)


def test_the_metadata_is_in_a_file_for_pytorch(tmp_path):
    options = keepstep.CheckpointOptions(format="torch")
    keepstep.save(tmp_path / "c.pt", {"best": state_dict(NOTES[1])}, options=options)
    assert torch.load(tmp_path / "c.pt")["best"]._metadata == {"": NOTES[1]}


def test_metadata_that_cannot_be_saved_is_refused(tmp_path):
    with pytest.raises(keepstep.UnsupportedError, match=r"'best'.*_metadata holds a Storage"):
        keepstep.save(tmp_path / "c", {"best": state_dict({"owner": Storage()})})


SIGNALLED = """
    import os, signal, sys, torch, keepstep
    from torchrl.data import LazyMemmapStorage, ReplayBuffer

    replay = ReplayBuffer(storage=LazyMemmapStorage(20))
    run = keepstep.Run(sys.argv[1], replay=replay)
    for step in run.steps(9):
        replay.add(torch.tensor([step]))
        if step == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGTERM)
    print(replay[:].flatten().tolist())
"""


@pytest.mark.slow
def test_sigterm_saves_before_torchrl_deletes_its_memory_mapped_files(run):
    for step in (3, 6):
        run_python(SIGNALLED, run, step, status=-signal.SIGTERM)
        assert keepstep.load_checkpoint(run).step == step + 1
    assert str(list(range(9))) in run_python(SIGNALLED, run, 99).stdout
