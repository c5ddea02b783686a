"""Incremental saves of the replay buffers of Stable-Baselines3 and TorchRL."""

import warnings

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer

from keepstep import Attributes, Checkpoint, CheckpointManager
from tests.support.buffers import Meter
from tests.support.compare import assert_same

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # Its C++ parts load only with one version of PyTorch.
    import torchrl.data as data
    from tensordict import TensorDict

IMAGE, VECTOR = spaces.Box(0, 255, (4, 42, 42), np.uint8), spaces.Box(-1, 1, (376,))


class Sb3:
    def __init__(self, space, rows, envs=1, **options):
        cls = DictReplayBuffer if isinstance(space, spaces.Dict) else ReplayBuffer
        self.rows, self.space = rows, space
        self.buffer = cls(rows * envs, space, spaces.Discrete(4), "cpu", envs, **options)
        self.tracked = Attributes(
            self.buffer, exclude=["action_space", "device", "observation_space"]
        )

    def observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(part) for key, part in space.items()}
        return np.random.randint(256, size=(self.buffer.n_envs, *space.shape), dtype=np.uint8)

    def add(self, count):
        envs = self.buffer.n_envs
        for _ in range(count):
            action, reward, done = np.random.random((3, envs)) * [[4], [1], [1]]
            seen = self.observe(self.space), self.observe(self.space)
            self.buffer.add(*seen, action, reward, done < 0.1, [{}] * envs)

    def contents(self):
        return {k: v for k, v in vars(self.buffer).items() if "space" not in k}


class TorchRl:
    rows = 2000

    def __init__(self, storage):
        self.tracked = data.TensorDictReplayBuffer(storage=storage(self.rows))

    def add(self, count):
        def pixels():
            return torch.randint(256, (count, *IMAGE.shape), dtype=torch.uint8)

        after = TensorDict(pixels=pixels(), reward=torch.randn(count, 1), batch_size=count)
        action = torch.randn(count, 6)
        self.tracked.extend(
            TensorDict(pixels=pixels(), action=action, next=after, batch_size=count)
        )

    def contents(self):
        return dict(sorted(self.tracked[:].flatten_keys().items()))


BUFFERS = {
    "images": lambda: Sb3(IMAGE, 2000),
    "vectors": lambda: Sb3(VECTOR, 2000, envs=4),
    "dict": lambda: Sb3(spaces.Dict(image=IMAGE, joints=VECTOR), 2000),
    "one_array_of_images": lambda: Sb3(
        IMAGE, 4000, optimize_memory_usage=True, handle_timeout_termination=False
    ),
    "tensor_storage": lambda: TorchRl(data.LazyTensorStorage),
    "memmap_storage": lambda: TorchRl(data.LazyMemmapStorage),
}


@pytest.mark.filterwarnings("ignore:Loading the storage on an uninitialized")
@pytest.mark.parametrize("name", BUFFERS)
def test_1_percent_of_new_transitions_writes_under_5(name, run):
    meter, sizes, last = Meter(), [], None
    for saves in (5, 2):  # The buffer wraps around before the third save.
        replay = BUFFERS[name]()
        manager = CheckpointManager(Checkpoint(replay=replay.tracked), run, 1, incremental=True)
        if manager.restore_or_initialize():
            assert_same(replay.contents(), last.contents())
        else:
            replay.add(replay.rows * 975 // 1000)
        for _ in range(saves):
            replay.add(replay.rows // 100)
            sizes.append(meter.added(manager.save()))
        last = replay
    assert max(sizes[1:]) < 0.05 * sizes[0]
