"""A run that tf_keras saved goes on in PyTorch and in JAX, in a process that has no TensorFlow.

It is one that the test trains, and any with a `next.json` under `KEEPSTEP_TF_CORPUS`.
"""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from tests.support.processes import run_python

ROOT = os.environ.get("KEEPSTEP_TF_CORPUS")
RECORDED = sorted(file.parent for file in Path(ROOT).rglob("next.json")) if ROOT else []

SCRIPT = """
import json, re, sys
sys.modules["tensorflow"] = sys.modules["keras"] = None
import jax, jax.numpy as jnp, numpy as np, optax, torch
import keepstep

def in_torch(folder, x, y):
    nn, x, y = torch.nn, torch.tensor(x), torch.tensor(y)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    adam = keepstep.optim.Adam(model.parameters())
    keepstep.migrate.to_torch(folder, model, adam)
    losses = [adam.minimize(lambda: (model(x) - y).square().mean()).item() for _ in range(5)]

    def value(layer, name, slot):
        weight = getattr(model[2 * layer], "weight" if name == "kernel" else name)
        return (adam.get_slot(weight, slot) if slot else weight).detach().numpy().T

    return losses, value, adam.iterations

def in_jax(folder, x, y):
    adam, x, y = keepstep.optim.jax.adam(0.01), jnp.array(x), jnp.array(y)
    params = [{"kernel": jnp.zeros((i, o)), "bias": jnp.zeros(o)} for i, o in ((4, 8), (8, 2))]
    ckpt = keepstep.Checkpoint(params=params, state=adam.init(params))
    rename = {"state/count": "optimizer/iter"}
    for n in (0, 1):
        rename[f"params/{n}"] = layer = f"model/layer_with_weights-{n}"
        for name in ("kernel", "bias"):
            rename |= {f"state/{s}/{n}/{name}": f"optimizer/state/{layer}/{name}/{s}" for s in "mv"}
    narrow = lambda path, array, slot: array.astype("int32") if path == "state/count" else array
    ckpt.restore(folder, rename=rename, transform=narrow).expect_partial()

    def loss(p):
        hidden = jnp.tanh(x @ p[0]["kernel"] + p[0]["bias"])
        return jnp.mean((hidden @ p[1]["kernel"] + p[1]["bias"] - y) ** 2)

    params, state, losses, gradient = ckpt.params, ckpt.state, [], jax.jit(jax.value_and_grad(loss))
    for _ in range(5):
        value, grads = gradient(params)
        updates, state = jax.jit(adam.update)(grads, state)
        params, losses = optax.apply_updates(params, updates), [*losses, value]
    trees = {None: params, "m": state.m, "v": state.v}
    return losses, lambda n, name, slot: trees[slot][n][name], state.count

for folder in sys.argv[1:]:
    facts = json.load(open(f"{folder}/next.json"))
    for run in (in_torch, in_jax):
        losses, value, count = run(folder, facts["x"], facts["y"])
        gaps = [np.abs(np.subtract(losses, facts["loss_before_each_step"])).max()]
        for key, expected in facts["after"].items():
            if found := re.match(r"model/.*?-(.)/([a-z]+)/(?:.OPTIMIZER_SLOT/optimizer/(.))?", key):
                gap = value(int(found[1]), found[2], found[3]) - np.array(expected)
                gaps.append(np.abs(gap).max())
        print(json.dumps([int(count), len(gaps), float(max(gaps))]))
"""


def record(folder):
    tf_keras.utils.set_random_seed(0)
    x, y = np.random.rand(16, 4).astype("float32"), np.random.rand(16, 2).astype("float32")
    model = tf_keras.Sequential([tf_keras.layers.Dense(8, "tanh"), tf_keras.layers.Dense(2)])
    adam, losses = tf_keras.optimizers.legacy.Adam(0.01), []
    checkpoint = tf.train.Checkpoint(model=model, optimizer=adam)
    for step in range(10):
        if step == 5:
            checkpoint.write(str(folder / "ckpt"))
        with tf.GradientTape() as tape:
            losses.append(tf.reduce_mean((model(x) - y) ** 2))
        adam.minimize(losses[-1], model.weights, tape=tape)
    end = tf.train.load_checkpoint(checkpoint.write(str(folder / "end/ckpt")))
    keys = [key for key in end.get_variable_to_shape_map() if key.startswith("model")]
    facts = {
        "x": x.tolist(),
        "y": y.tolist(),
        "loss_before_each_step": list(map(float, losses[5:])),
        "after": {key: end.get_tensor(key).tolist() for key in keys},
    }
    (folder / "next.json").write_text(json.dumps(facts))
    return folder


@pytest.mark.slow
def test_five_more_steps_match_tensorflows_own(tmp_path):
    folders = [record(tmp_path), *RECORDED]
    results = list(map(json.loads, run_python(SCRIPT, *folders).stdout.splitlines()))
    assert len(results) == 2 * len(folders)
    for count, compared, gap in results:
        assert (count, compared) == (10, 13)
        assert gap < 1e-6
