"""A step that the user has compiled follows a restore of what `adapt` has worked out."""

from functools import partial

import keras
import numpy as np
import pytest

from keepstep import Checkpoint

BACKEND = keras.backend.backend()
BINS = partial(keras.layers.Discretization, num_bins=3)
pytestmark = pytest.mark.skipif(BACKEND == "tensorflow", reason="test_adapted.py has tf.function")


def compiled(function):
    if BACKEND == "jax":
        import jax

        return jax.jit(function)
    import torch

    return torch.compile(function, backend="eager")


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("kind", ["moments", "bins"])
def test_what_is_restored_reaches_a_step_that_has_run(kind, path):
    make = keras.layers.Normalization if kind == "moments" else BINS
    old, new = make(), make()
    old.adapt(np.array([[0.0], [1.0], [7.0]]))
    new.adapt(np.array([[5.0], [6.0], [9.0]]))
    x, step = keras.ops.full((1, 1), 4.0), compiled(lambda x: new(x))
    assert not np.allclose(step(x), old(x))
    Checkpoint(new).restore(Checkpoint(old).write(path)).assert_consumed()
    np.testing.assert_allclose(step(x), old(x), rtol=1e-6)
