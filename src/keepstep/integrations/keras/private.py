"""Every use of `fit`'s private API. The tests in `tests/keras` cover each use."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from keepstep.integrations.common.overriding import shadowed


def package_of(model: object) -> ModuleType:
    """Return the package, `keras` or `tf_keras`, that a model belongs to."""
    for name in ("keras", "tf_keras"):
        package = sys.modules.get(name)
        if package is not None and isinstance(model, package.Model):
            return package
    raise TypeError(f"This needs a model of keras or tf_keras, not a {type(model).__name__}.")


def backend_of(model: object) -> str:
    """Return the name of the model's backend: `tensorflow`, `jax` or `torch`."""
    return str(package_of(model).backend.backend())


def callback_list(model: object, callback: object) -> Any:
    """Return the `CallbackList` that is calling `callback`, or `None`.

    It is found in the call stack, because Keras gives a callback no access to the other callbacks.
    """
    cls = package_of(model).callbacks.CallbackList
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, cls) and any(other is callback for other in owner.callbacks):
            return owner
    return None


def fit_arguments(model: object) -> dict[str, Any]:
    """Return the local variables of the running `model.fit`, which include its data."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
    return {}


def reshuffles(dataset: Any) -> bool:
    """Return whether any stage of a `tf.data.Dataset` reshuffles for each new iterator."""
    is_shuffle = getattr(dataset, "_reshuffle_each_iteration", False)
    return bool(is_shuffle) or any(map(reshuffles, dataset._inputs()))


def start_at(model: object, epoch: int) -> Callable[[], None]:
    """Make the `fit` that is beginning start at `epoch`. Return a function that undoes this."""
    name, value = "_initial_epoch", epoch
    if package_of(model).__name__ == "tf_keras":
        name, value = "_maybe_load_initial_counters_from_ckpt", lambda *_: (epoch, 0)  # type: ignore[assignment]
    stack = ExitStack()
    stack.enter_context(shadowed(model, **{name: value}))
    return stack.close


def shuffles_same_each_epoch(model: object) -> bool:
    """Return whether `shuffle=True` uses one order for all epochs, as in Keras 3 on TensorFlow."""
    if package_of(model).__name__ != "keras" or backend_of(model) != "tensorflow":
        return False
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
    from tensorflow.python.eager import context

    # Keras 3.10 does so only under a global seed.
    return hasattr(ArrayDataAdapter, "_tf_shuffle") or context.global_seed() is not None


def sets_sampler_epochs() -> bool:
    """Return whether Keras calls `set_epoch` on a `DataLoader`'s sampler. Keras 3.10 does not."""
    from keras.src.trainers.data_adapters.torch_data_loader_adapter import TorchDataLoaderAdapter

    return "on_epoch_begin" in vars(TorchDataLoaderAdapter)


def layers_with_hidden_rngs(model: Any) -> list[str]:
    """Return the names of the tf_keras layers whose RNG state cannot be saved.

    Such layers use TensorFlow's legacy stateful random ops.
    """
    if package_of(model).__name__ != "tf_keras":
        return []
    return [
        layer.name
        for layer in model._flatten_layers()
        if getattr(getattr(layer, "_random_generator", None), "_rng_type", "") == "legacy_stateful"
        and any(
            getattr(layer, name, 0) for name in ("rate", "stddev", "dropout", "recurrent_dropout")
        )
    ]


def batches_done(model: object, batch: int) -> int:
    """Return how many batches of the epoch are done when `on_train_batch_end` gets `batch`."""
    # If one call has several batches, Keras 3.10 passes the first index, and later versions the
    # last.
    per_call = steps_per_call(model) if package_of(model).__name__ == "keras" else 1
    return (batch // per_call + 1) * per_call


def steps_per_call(model: object) -> int:
    """Return how many batches one call of the model's `train_function` consumes."""
    steps = getattr(model, "steps_per_execution", 1)  # Keras 3.10 sets it only in `compile`.
    return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)


def skipping_train_function(
    model: Any, logs: dict[str, float], with_test: Callable[[], bool]
) -> Any:
    """Return a `train_function` that consumes its batches without training, and returns `logs`.

    On TensorFlow, it runs the test step on the batches while `with_test()` is true, which builds
    the model's metrics.
    """
    backend = backend_of(model)

    def skip(*arguments: Any) -> Any:
        if backend == "jax":
            state, iterator = arguments
            next(iterator)  # A `StopIteration` here ends the epoch.
            for _ in range(0 if _joins_batches_on_jax() else steps_per_call(model) - 1):
                next(iterator, None)
            return dict(logs), state
        if backend == "tensorflow" and with_test():
            model.make_test_function()
            model.test_function(*arguments)
        elif backend == "tensorflow":
            for _ in range(steps_per_call(model)):
                next(arguments[0], None)
        return dict(logs)

    return skip


def _joins_batches_on_jax() -> bool:
    """Return whether the batches of one call arrive as one item. In Keras 3.10 they do not."""
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    return "super_batch" in inspect.signature(ArrayDataAdapter.get_jax_iterator).parameters


def skip_orbax_saves(callback: Any, last_step: int) -> None:
    """Make an `OrbaxCheckpoint` save only the steps after `last_step`."""
    save = callback._save_checkpoint
    callback._save_checkpoint = lambda step, logs=None: step > last_step and save(step, logs)


def set_train_function(model: object, function: object) -> None:
    """Replace the function that `fit` calls for each batch, without Keras tracking it."""
    vars(model)["train_function"] = function
