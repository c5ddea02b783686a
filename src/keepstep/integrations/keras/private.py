"""Every use of a private part of `fit`. `test_callback.py` or `test_inputs.py` needs each one."""

import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from keepstep.integrations.common.hooks import shadowed


def package_of(model: Any) -> Any:
    """The Keras that a model belongs to."""
    for name in ("keras", "tf_keras"):
        package = sys.modules.get(name)
        if package is not None and isinstance(model, package.Model):
            return package
    raise TypeError(f"This needs a model of keras or tf_keras, not a {type(model).__name__}.")


def backend_of(model: Any) -> str:
    """`tensorflow`, `jax` or `torch`."""
    return str(package_of(model).backend.backend())


def callback_list(model: Any, callback: Any) -> Any:
    """The `CallbackList` that is calling a callback. Keras gives no other way to its siblings."""
    cls = package_of(model).callbacks.CallbackList
    for frame, _ in traceback.walk_stack(sys._getframe()):
        owner = frame.f_locals.get("self")
        if isinstance(owner, cls) and any(other is callback for other in owner.callbacks):
            return owner
    return None


def fit_arguments(model: Any) -> dict[str, Any]:
    """The local variables of the model's `fit` that is running. No callback is told of its data."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "fit" and frame.f_locals.get("self") is model:
            return dict(frame.f_locals)
    return {}


def reshuffles(dataset: Any) -> bool:
    """Whether any stage of a `tf.data.Dataset` has another order each time that it is begun."""
    is_shuffle = getattr(dataset, "_reshuffle_each_iteration", False)
    return bool(is_shuffle) or any(map(reshuffles, dataset._inputs()))


def start_at(model: Any, epoch: int) -> Callable[[], None]:
    """Make the `fit` that is beginning start at an epoch. Returns the undo."""
    name, value = "_initial_epoch", epoch
    if package_of(model).__name__ == "tf_keras":
        name, value = "_maybe_load_initial_counters_from_ckpt", lambda *_: (epoch, 0)  # type: ignore[assignment]
    stack = ExitStack()
    stack.enter_context(shadowed(model, **{name: value}))
    return stack.close


def shuffles_same_each_epoch(model: Any) -> bool:
    """Whether `shuffle=True` gives each epoch the same order, as Keras 3 does on TensorFlow."""
    if package_of(model).__name__ != "keras" or backend_of(model) != "tensorflow":
        return False
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
    from tensorflow.python.eager import context

    # Keras 3.10 does so only under a global seed.
    return hasattr(ArrayDataAdapter, "_tf_shuffle") or context.global_seed() is not None


def sets_sampler_epochs() -> bool:
    """Whether Keras calls `set_epoch` on a `DataLoader`'s sampler. Keras 3.10 does not."""
    from keras.src.trainers.data_adapters.torch_data_loader_adapter import TorchDataLoaderAdapter

    return "on_epoch_begin" in vars(TorchDataLoaderAdapter)


def layers_with_hidden_rngs(model: Any) -> list[str]:
    """The names of the layers of tf_keras that draw from TensorFlow's own, unreachable streams."""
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


def batches_done(model: Any, batch: int) -> int:
    """How many batches of the epoch are done, when a callback hears of the end of this one."""
    # Of the batches in one call, Keras 3.10 names the first, and later versions the last.
    per_call = steps_per_call(model) if package_of(model).__name__ == "keras" else 1
    return (batch // per_call + 1) * per_call


def steps_per_call(model: Any) -> int:
    """How many batches one call of the model's `train_function` takes."""
    steps = getattr(model, "steps_per_execution", 1)  # Keras 3.10 sets it only in `compile`.
    return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)


def skipping_train_function(
    model: Any, logs: dict[str, float], with_test: Callable[[], bool]
) -> Any:
    """A `train_function` that only takes its batches. It tests on them if `with_test` says so."""
    backend = backend_of(model)

    def skip(*arguments: Any) -> Any:
        if backend == "jax":
            state, iterator = arguments
            next(iterator)  # Its end is the end of the epoch.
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
    """Whether the batches of one call come as one item. In Keras 3.10 they do not."""
    from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

    return "super_batch" in inspect.signature(ArrayDataAdapter.get_jax_iterator).parameters


def set_train_function(model: Any, function: Any) -> None:
    """Replace the function that `fit` calls for each batch, without Keras tracking it."""
    vars(model)["train_function"] = function
