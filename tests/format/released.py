"""The small runs whose checkpoints and snapshots are stored for each release.

`python -m tests.format.released` writes them with the keepstep that it imports, into a new folder
named after its version. Beside each goes `<name>.npz`, with values that were read by the
framework's own means and never passed through keepstep.
"""

import os
from pathlib import Path

import numpy as np
import torch
from torch import nn

import keepstep
from tests.specimens import Run, batch
from tests.support.ranks import on_ranks

STORED = Path(__file__).parent / "stored"
X = np.linspace(-1, 1, 15, dtype="float32").reshape(5, 3)


def jax_run(seed):
    import jax
    import optax

    key, optimizer = jax.random.key(seed), optax.adam(0.1)
    params = {"w": jax.random.normal(key, (3, 2)), "b": jax.numpy.full(2, seed, "bfloat16")}
    ckpt = keepstep.Checkpoint(params=params, slots=optimizer.init(params), key=key)

    def step(x, y):
        grads = jax.grad(lambda p: ((x @ p["w"] + p["b"] - y) ** 2).mean())(ckpt.params)
        updates, ckpt.slots = optimizer.update(grads, ckpt.slots)
        ckpt.params = optax.apply_updates(ckpt.params, updates)
        ckpt.key = jax.random.fold_in(ckpt.key, 1)

    def read():
        leaves = jax.tree.leaves((ckpt.params, ckpt.slots))
        return [*(leaf.astype("float32") for leaf in leaves), jax.random.key_data(ckpt.key)]

    return Run(ckpt, step, read)


def keras_run(seed):
    import keras

    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(4), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((3,)), *layers, keras.layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.1 + seed), "mse")

    def read():
        variables = [v for layer in model.layers for v in layer.variables]
        return [v.numpy() for v in (*variables, *model.optimizer.variables)]

    return Run(keepstep.Checkpoint(model=model), model.train_on_batch, read)


def tensorflow_run(seed):
    import tensorflow as tf
    import tf_keras

    net = tf.Module()
    net.rng = tf.random.Generator.from_seed(seed)
    net.w, net.biases = tf.Variable(net.rng.normal((3, 2))), [tf.Variable(net.rng.normal((2,)))]
    optimizer = tf_keras.optimizers.legacy.Adam(0.1 + seed)

    def step(x, y):
        def loss():
            return tf.reduce_mean((x @ net.w + net.biases[0] - y) ** 2)

        optimizer.minimize(loss, [net.w, net.biases[0]])

    def read():
        variables = (net.w, net.biases[0], net.rng.state, optimizer.lr, *optimizer.variables())
        return [v.numpy() for v in variables]

    return Run(keepstep.Checkpoint(net=net, optimizer=optimizer), step, read)


def frozen_base_run(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Linear(4, 2))
    optimizer = torch.optim.Adam(model[1].parameters(), 0.1 + seed)
    return torch_run(keepstep.Checkpoint(model=model, optimizer=optimizer))


def sharded_run(seed, rank=0):
    """Seven rows, which two ranks split unevenly. Without a job it is the same model, whole."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 7), nn.Linear(7, 1))
    if torch.distributed.is_initialized():
        fully_shard(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.1 + seed)
    own = keepstep.PerRank(torch.full((2,), 10 * seed + rank))
    return torch_run(keepstep.Checkpoint(model=model, optimizer=optimizer, own=own))


def torch_run(ckpt):
    def step(x, _):
        ckpt.optimizer.zero_grad()
        ckpt.model(torch.from_numpy(x)).square().mean().backward()
        ckpt.optimizer.step()

    def read():
        weights = list(ckpt.model.parameters())
        slots = [ckpt.optimizer.state.get(weight, {}) for weight in weights]
        tensors = weights + [some[name] for some in slots for name in sorted(some)]
        return [getattr(t, "full_tensor", t.clone)().detach().numpy() for t in tensors]

    return Run(ckpt, step, read)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return 1000 * index + torch.randint(1000, ())


def loaders(seed):
    """One that is resumed by its indices, and one that is replayed."""
    torch.manual_seed(seed)
    shuffled = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True)
    return keepstep.Checkpoint(
        indexed=keepstep.ResumableLoader(shuffled), replayed=keepstep.ResumableLoader(range(6))
    )


def two_more_epochs(ckpt):
    return [np.array(list(loader)) for loader in vars(ckpt).values() for _ in range(2)]


def libraries(seed):
    """Objects of which a release may have saved less than a later one does."""
    import torchmetrics
    from accelerate import Accelerator

    from tests.state.wrappers import Delegating, Sharing

    torch.manual_seed(seed)
    ckpt = keepstep.Checkpoint(model=nn.Linear(3, 2), mean=torchmetrics.MeanMetric())
    adams = [torch.optim.Adam(ckpt.model.parameters(), 0.1) for _ in range(3)]
    schedule = torch.optim.lr_scheduler.ExponentialLR(adams[0], 0.5)
    ckpt.prepared, ckpt.schedule = Accelerator(cpu=True).prepare(adams[0], schedule)
    ckpt.delegating, ckpt.sharing = Delegating(adams[1]), Sharing(adams[2])
    return ckpt


def step_with_libraries(ckpt):
    """The weight after one more step of those that every release has saved whole."""
    ckpt.model(torch.tensor(X)).square().sum().backward()
    ckpt.prepared.step(), ckpt.schedule.step(), ckpt.delegating.step()
    ckpt.model.zero_grad()
    return [ckpt.model.weight.detach().numpy().copy()]


def write_libraries(release):
    ckpt = libraries(0)
    step_with_libraries(ckpt)
    keepstep.CheckpointManager(ckpt, release / "libraries").save(1)
    np.savez(release / "libraries.npz", *step_with_libraries(ckpt))


def jax_network():
    import jax

    params = {"w": jax.numpy.asarray(batch(0)[0][:3]), "b": jax.numpy.arange(3.0)}
    return (lambda p, x: jax.nn.relu(x @ p["w"]) + p["b"], params), lambda f, x: f[0](f[1], x)


def tensorflow_network():
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "relu")])
    return model, lambda model, x: model(x)


RUNS = {"jax": jax_run, "keras": keras_run, "tensorflow": tensorflow_run}
NETWORKS = {"jax-snapshot": jax_network, "tensorflow-snapshot": tensorflow_network}


def expected(release, name):
    with np.load(release / f"{name}.npz") as file:
        return [file[f"arr_{index}"] for index in range(len(file))]


def write_on_rank(rank, folder):
    run = sharded_run(0, rank).train(0, 2)
    keepstep.CheckpointManager(run.ckpt, folder).save(2)
    return run.values()


def write(release):
    release.mkdir()  # Which refuses a release that has its files already.
    np.savez(release / "ranks.npz", *on_ranks(2, write_on_rank, release / "ranks")[0])
    for name, make in RUNS.items():
        run = make(0).train(0, 2)
        keepstep.CheckpointManager(run.ckpt, release / name).save(2)
        np.savez(release / f"{name}.npz", *run.values())
    options = keepstep.CheckpointOptions("tensorflow")
    keepstep.CheckpointManager(run.ckpt, release / "tensorflow-format", options=options).save(2)

    run = frozen_base_run(0)
    manager = keepstep.CheckpointManager(run.ckpt, release / "incremental", 2, incremental=True)
    for step in (1, 2, 3):
        manager.save(step, metrics={"loss": run.train(step, step + 1).values()[-1]})
        np.savez(release / f"incremental-{step}.npz", *run.values())
    (release / "incremental-1.npz").unlink()

    ckpt = loaders(0)
    for loader in vars(ckpt).values():
        list(loader)
        next(iter(loader))
        next(iter(loader))
    ckpt.write(release / "loaders")
    np.savez(release / "loaders.npz", *two_more_epochs(ckpt))

    write_libraries(release)
    for name, make in NETWORKS.items():
        network, call = make()
        keepstep.save_snapshot(release / name, network, (X[:1],))
        np.savez(release / f"{name}.npz", call(network, X))


if __name__ == "__main__":
    from tests.format import released  # The ranks have to find their function by its module.

    os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"  # Or its snapshot names local files.
    released.write(STORED / f"release-{keepstep.__version__}")
