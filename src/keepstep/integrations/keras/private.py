"""Every use of a private part of `fit`. `tests/keras/test_callback.py` depends on each one."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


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
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        owner = frame.f_locals.get("self")
        if isinstance(owner, cls) and any(other is callback for other in owner.callbacks):
            return owner
        frame = frame.f_back
    return None


def start_at(model: Any, epoch: int) -> Callable[[], None]:
    """Make the `fit` that is beginning start at an epoch. Returns the undo."""
    name, value = "_initial_epoch", epoch
    if package_of(model).__name__ == "tf_keras":
        name, value = "_maybe_load_initial_counters_from_ckpt", lambda *_: (epoch, 0)  # type: ignore[assignment]
    held = vars(model)
    earlier = {name: held[name]} if name in held else {}
    held[name] = value

    def undo() -> None:
        held.pop(name, None)
        held.update(earlier)

    return undo


def steps_per_call(model: Any) -> int:
    """How many batches one call of the model's `train_function` takes."""
    steps = model.steps_per_execution
    return int(steps.numpy() if hasattr(steps, "numpy") else steps or 1)


def skipper(model: Any, logs: dict[str, float], with_test: Callable[[], bool]) -> Any:
    """A `train_function` that only takes its batches. It tests on them if `with_test` says so."""
    backend = backend_of(model)

    def skip(*arguments: Any) -> Any:
        if backend == "jax":
            state, iterator = arguments
            next(iterator)
            return dict(logs), state
        if backend == "tensorflow" and with_test():
            model.make_test_function()
            model.test_function(*arguments)
        elif backend == "tensorflow":
            for _ in range(steps_per_call(model)):
                next(arguments[0], None)
        return dict(logs)

    return skip


def set_train_function(model: Any, function: Any) -> None:
    """Replace the function that `fit` calls for each batch, without Keras tracking it."""
    vars(model)["train_function"] = function
