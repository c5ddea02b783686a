"""A save or a restore inside traced code happens at each call, or is refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import keepstep
from keepstep import Checkpoint, CheckpointManager, Saver, UnsupportedError
from keepstep.policies import EverySteps
from tests.support.versions import needs

CALLS = {
    "write": lambda ckpt, run: ckpt.write(f"{run}/c"),
    "save": lambda ckpt, run: ckpt.save(f"{run}/c"),
    "restore": lambda ckpt, run: ckpt.restore(run),
    "read": lambda ckpt, run: ckpt.read(run),
    "a save that is not due": lambda c, run: CheckpointManager(c, run, when=EverySteps(9)).save(1),
    "resume": lambda ckpt, run: CheckpointManager(ckpt, run).restore_or_initialize(),
    "rollback": lambda ckpt, run: CheckpointManager(ckpt, run).rollback(),
    "Saver.save": lambda ckpt, run: Saver({"w": ckpt.w}).save(f"{run}/c"),
    "Saver.restore": lambda ckpt, run: Saver({"w": ckpt.w}).restore(run),
    "keepstep.save": lambda ckpt, run: keepstep.save(f"{run}/c", ckpt.w),
    "keepstep.load": lambda ckpt, run: keepstep.load(run),
}
TRACERS = {
    "tf.function": lambda step: tf.function(step, autograph=False)(tf.ones(())),
    "jax.jit": lambda step: jax.jit(step)(1.0),
    "jax.jit, or another": lambda step: jax.lax.fori_loop(0, 2, lambda _, x: step(x), 1.0),
}


def around(action):
    def step(x):
        action()
        return x * 2

    return step


@pytest.mark.parametrize(
    ("tracer", "call"),
    # `tests/tensorflow/test_traced_saves.py` has the saves inside `tf.function`.
    [
        (t, c)
        for t in TRACERS
        for c in CALLS
        if t != "tf.function" or not re.search("save|write", c)
    ],
)
def test_what_would_run_only_once_is_refused(tracer, call, run):
    ckpt = Checkpoint(w=np.ones(2))
    CheckpointManager(ckpt, run).save()
    with pytest.raises(UnsupportedError, match=f"inside {tracer}.*Call it outside"):
        TRACERS[tracer](around(lambda: CALLS[call](ckpt, run)))
    assert len(keepstep.list_checkpoints(run)) == 1


def test_the_refusal_passes_through_autograph(path):
    ckpt = Checkpoint(w=tf.Variable(1.0))
    with pytest.raises(UnsupportedError, match="Checkpoint.restore was called inside tf.function"):
        tf.function(lambda: ckpt.restore(path))()


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*")
def test_pytorchs_tracers_are_refused(path):
    step = around(lambda: keepstep.save(path, {"n": 1}))
    module = type("Net", (torch.nn.Module,), {"forward": staticmethod(step)})()
    with pytest.raises(UnsupportedError, match="torch.jit.trace"):
        torch.jit.trace(step, torch.ones(1))
    with pytest.raises(UnsupportedError, match="torch.export"):
        torch.export.export(module, (torch.ones(1),), strict=False)


AT_EACH_CALL = {
    "tf.py_function": lambda save: tf.function(
        around(lambda: tf.py_function(save, [], [])), autograph=False
    ),
    "jax.debug.callback": lambda save: jax.jit(around(lambda: jax.debug.callback(save))),
    "jax.grad": lambda save: jax.grad(around(save)),
}


@pytest.mark.parametrize("way", AT_EACH_CALL)
def test_the_remedies_save_at_each_call(way, path):
    w = np.zeros(())

    def save():
        keepstep.save(path, w)

    step = AT_EACH_CALL[way](save)
    for value in (1, 2):
        w[()] = value
        step(jnp.ones(()) if "jax" in way else tf.ones(()))
        jax.effects_barrier()
        assert keepstep.load(path) == value


@pytest.mark.parametrize(
    ("tracer", "once"), [("tf.function", tf.init_scope), ("jax.jit", jax.ensure_compile_time_eval)]
)
def test_the_remedies_load_once(tracer, once, path):
    keepstep.save(path, np.float32(3))

    def step(x):
        with once():
            factor = keepstep.load(path)
        return x * factor

    assert TRACERS[tracer](step) == 3


@pytest.mark.slow
def test_compiled_code_saves_and_restores_at_each_call(run):
    graphs, ckpt = [], Checkpoint(w=torch.zeros(2))
    manager = CheckpointManager(ckpt, run, None)

    def backend(graph, _):
        graphs.append(graph)
        return graph

    @torch.compile(backend=backend)
    def step(number):
        ckpt.w.add_(1)
        manager.save(number)
        ckpt.w.mul_(100)
        ckpt.restore(run)
        return ckpt.w * 2

    assert [step(n)[0] for n in range(12)] == list(range(2, 26, 2))
    assert [keepstep.load(path)["w"][0] for path in manager.checkpoints] == list(range(1, 13))
    assert 1 <= len(graphs) <= 3  # None of keepstep's own code is compiled.


@pytest.mark.slow
@needs("torch", "2.7")
def test_one_whole_graph_is_refused_with_the_remedy(path):
    ckpt = Checkpoint(w=torch.zeros(2))
    step = torch.compile(around(lambda: ckpt.write(path)), backend="eager", fullgraph=True)
    with pytest.raises(Exception, match="Move the call out of the function"):
        step(torch.ones(1))
