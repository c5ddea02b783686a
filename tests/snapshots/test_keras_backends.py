"""Keras 3 on PyTorch and on JAX. `test_tensorflow.py` has its third backend."""

import numpy as np
import pytest

import keepstep
from tests.support import measuring
from tests.support.processes import run_python

SCRIPT = """
    import os, sys
    backend, folder = sys.argv[1:]
    os.environ["KERAS_BACKEND"] = backend
    import keras, keepstep, numpy as np
    from tests.support import measuring

    layers = keras.layers
    model = keras.Sequential(
        [layers.Conv1D(3, 2), layers.BatchNormalization(), layers.Dropout(0.5), layers.Dense(2)]
    )
    keepstep.create_variables(model, [np.zeros((5, 4), "float32")])
    keepstep.save_snapshot(f"{folder}/net", model)
    x, values = np.load(f"{folder}/x.npy"), [v.value for v in model.trainable_variables]
    if backend == "torch":
        results = measuring.in_torch(model, x, None, values)
    else:
        state = [v.value for v in model.non_trainable_variables]
        build = lambda values: lambda x: model.stateless_call(values, state, x)[0]
        results = measuring.in_jax(build, x, None, values)
    np.savez(f"{folder}/results.npz", *results)
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_keras_model_loads_as_one_of_its_backend(tmp_path, backend):
    np.save(tmp_path / "x.npy", x := np.random.normal(size=(7, 5, 4)).astype("float32"))
    run_python(SCRIPT, backend, tmp_path)
    found = getattr(measuring, f"in_{backend}")(keepstep.load_snapshot(tmp_path / "net"), x)
    with np.load(tmp_path / "results.npz") as expected:
        measuring.assert_close(found, list(expected.values()))
