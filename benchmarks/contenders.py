"""Each library, set up to do its best, behind one small interface."""

import mmap
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

import keepstep
from benchmarks.workloads import size_of


class Contender:
    """`save` is the plain call. `start`, where there is one, begins a background save."""

    name = ""
    durable = False
    start = None

    def __init__(self, state):
        self.state = state

    def ways(self, *, is_first_round):
        """Itself, once for each way that it can be set up. The best time of a round counts."""
        yield self

    def wait(self):
        pass

    def around_step(self):
        """The context that the optimizer's step needs during a background save."""
        return nullcontext()

    def spoil(self):
        """Change a value that a restore must bring back."""
        self.state[next(reversed(self.state))].data.add_(1)

    def probe(self):
        return self.state[next(reversed(self.state))].detach().cpu().numpy().tobytes()


class Keepstep(Contender):
    name, durable = "keepstep", True

    def __init__(self, state):
        super().__init__(state)
        self.ckpt = keepstep.Checkpoint(state)
        self.options = keepstep.CheckpointOptions(progress=False)

    def save(self, path):
        self.ckpt.write(path, options=self.options)

    def start(self, path):
        self.ckpt.write(path, blocking=False)

    def wait(self):
        self.ckpt.wait()

    def restore(self, path):
        self.ckpt.restore(path, options=self.options)


class Limit(Contender):
    """One flat buffer of the same size: no tensors, no checksums, no commit.

    No one way of moving it is the quickest on every disk, so each round tries several.
    """

    name, durable = "limit (one flat buffer)", True
    BLOCK = 16 << 20
    # The number of threads, and whether reads bypass the page cache.
    WAYS = ((4, False), (8, True), (os.cpu_count(), False))

    def __init__(self, state):
        self.flat = self._buffer(-(-size_of(state) // 4096) * 4096)
        super().__init__({"flat": torch.from_numpy(self.flat[-4096:])})
        torch.from_numpy(self.flat).view(torch.int32).random_()

    def ways(self, *, is_first_round):
        for way in self.WAYS:
            self.threads, self.reads_directly = way
            if is_first_round:  # Whose stall pays for new memory.
                self.copy = self._buffer(len(self.flat))
            yield self

    @staticmethod
    def _buffer(size):
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        memory.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(memory, np.uint8)

    def _in_blocks(self, act):
        blocks = [slice(at, at + self.BLOCK) for at in range(0, len(self.flat), self.BLOCK)]
        with ThreadPoolExecutor(self.threads) as pool:
            return list(pool.map(act, blocks))

    def save(self, path):
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
        os.posix_fallocate(fd, 0, len(self.flat))
        # Each block is written from the same memory, which is then in the processor's cache.
        sizes = self._in_blocks(lambda b: os.pwrite(fd, self.flat[-len(self.flat[b]) :], b.start))
        assert sum(sizes) == len(self.flat)
        os.fsync(fd)
        os.close(fd)

    def start(self, path):
        self._in_blocks(lambda block: np.copyto(self.copy[block], self.flat[block]))

    def restore(self, path):
        fd = os.open(path, os.O_RDONLY | (os.O_DIRECT if self.reads_directly else 0))
        sizes = self._in_blocks(lambda block: os.preadv(fd, [self.flat[block]], block.start))
        assert sum(sizes) == len(self.flat)
        os.close(fd)


class TorchSave(Contender):
    name = "torch.save, mmap load"

    def save(self, path):
        torch.serialization.set_crc32_options(False)
        torch.save(self.state, path)

    def load(self, path):
        return torch.load(path, mmap=True, weights_only=True)

    @torch.no_grad()
    def restore(self, path):
        loaded = self.load(path)
        torch._foreach_copy_(list(self.state.values()), [loaded[key] for key in self.state])


class Safetensors(TorchSave):
    name = "safetensors"

    def __init__(self, state):
        from safetensors import torch as library

        super().__init__(state)
        self.save = lambda path: library.save_file(state, path)
        self.load = library.load_file


class Distributed(Contender):
    name = "torch.distributed.checkpoint"

    def __init__(self, state):
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        super().__init__(state)
        self.dcp, self.stager = dcp, None

    def _writer(self, path):
        return self.dcp.FileSystemWriter(path, thread_count=2, sync_files=False)

    def save(self, path):
        self.dcp.save(self.state, storage_writer=self._writer(path), no_dist=True)

    def start(self, path):
        self.future = self.dcp.async_save(
            self.state, storage_writer=self._writer(path), async_stager=self.stager, no_dist=True
        )

    def wait(self):
        getattr(self.future, "upload_completion", self.future).result()

    def restore(self, path):
        self.dcp.load(self.state, checkpoint_id=path, no_dist=True)


class DistributedStaged(Distributed):
    """Differs from the above only in the background."""

    name, save = "torch.distributed.checkpoint, stager reused", None

    def __init__(self, state):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(state)
        self.stager = DefaultStager(StagingOptions(False, False, False, False))


class DistributedPinned(Distributed):
    """Copies from a GPU to pinned memory on a thread, which the optimizer's step waits for."""

    name, save = "torch.distributed.checkpoint, overlapped", None

    def __init__(self, state):
        from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

        super().__init__(state)
        self.stager, self.future = DefaultStager(StagingOptions()), None
        # PyTorch 2.11 closes this after each save, and then fails in the next.
        self.stager._state_dict_stager.close = lambda: None

    @contextmanager
    def around_step(self):
        self.future.staging_completion.result()
        yield


class TorchCheckpointing(Contender):
    """Its defaults need a GPU. It copies on a thread, and writes in another process."""

    name, save = "torch-checkpointing", None

    def __init__(self, state):
        from torch_checkpointing import CheckpointManager
        from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

        super().__init__(state)
        storage = LocalFileSystemStorageConfig(use_direct_io=False)  # That fails on ext4.
        self.manager = CheckpointManager.Config(storage_config=storage).build()
        self.around_step = self.manager.lock

    def start(self, path):
        self.future = self.manager.save(path, {"state": self.state})

    def wait(self):
        self.future.result()


class Orbax(Contender):
    name = "Orbax"

    def __init__(self, state):
        import jax
        import orbax.checkpoint as ocp

        super().__init__({key: jax.numpy.array(t.detach().numpy()) for key, t in state.items()})
        self.jax, self.ocp = jax, ocp
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_compression=False)
        self.checkpointer = ocp.AsyncCheckpointer(handler)
        self.placement = ocp.checkpoint_utils.construct_restore_args(self.state)

    def start(self, path):
        self.checkpointer.save(path, args=self.ocp.args.PyTreeSave(self.state))

    def wait(self):
        self.checkpointer.wait_until_finished()

    def save(self, path):
        self.start(path)
        self.wait()

    def restore(self, path):
        args = self.ocp.args.PyTreeRestore(self.state, restore_args=self.placement)
        self.state = self.jax.block_until_ready(self.checkpointer.restore(path, args=args))

    def spoil(self):
        self.state[max(self.state)] += 1

    def probe(self):
        return np.asarray(self.state[max(self.state)]).tobytes()


class TensorFlow(Contender):
    name = "tf.train.Checkpoint"

    def __init__(self, state):
        import tensorflow as tf

        super().__init__({key: tf.Variable(t.detach().numpy()) for key, t in state.items()})
        self.ckpt, self.last = tf.train.Checkpoint(**self.state), self.state[max(self.state)]

    def save(self, path):
        self.ckpt.write(path)

    def restore(self, path):
        self.ckpt.read(path)

    def spoil(self):
        self.last.assign(self.last + 1)

    def probe(self):
        return self.last.numpy().tobytes()


PEERS = {
    "torch": TorchSave,
    "safetensors": Safetensors,
    "dcp": Distributed,
    "dcp-staged": DistributedStaged,
    "orbax": Orbax,
    "tensorflow": TensorFlow,
}
