"""How saves and restores behave under tracing, under `torch.compile` and in a TensorFlow session.

`tf.function` and `jax.jit` run a function's Python code once to trace it, and afterwards run only
the traced graph. A call inside such a function would happen once and never again, so keepstep
raises an error, except that a save inside `tf.function` becomes an op. `torch.compile` can leave
its graph at each call, so keepstep asks it for a graph break.

Every save and restore goes through this module, so it imports no framework.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from keepstep.graph import registry
from keepstep.runtime.errors import UnsupportedError
from keepstep.runtime.patching import keep_from_autograph

P = ParamSpec("P")
T = TypeVar("T")

_TENSORFLOW = (
    "tf.function",
    "Or wrap it in tf.py_function to run it at each call, or in tf.init_scope() to run it once.",
)
_JAX = (
    "jax.jit, or another transformation that traces it",
    "Or wrap it in jax.debug.callback to run it at each call, or in "
    "jax.ensure_compile_time_eval() to run it once.",
)
_TORCH = ("torch.jit.trace or torch.export", "")
_NOT_COMPILED = "keepstep saves and restores outside the graph. Move the call out of the function."


def never_traced(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function so that it runs eagerly under `torch.compile`, and raises if traced."""
    return _guarded(function, None)


def traced_as_op(saved: Callable[..., object]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Like `never_traced`, for a save. Inside `tf.function`, it saves each time that that runs.

    `saved` takes the decorated function's arguments, and returns the objects that it saves.
    """
    return functools.partial(_guarded, saved=saved)


def _guarded(function: Callable[P, T], saved: Callable[..., object] | None) -> Callable[P, T]:
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if (found := _tracer()) is _TENSORFLOW and saved is not None:
            registry.load_imported_frameworks()
            add_to_graph = registry.capabilities["tensorflow"].add_to_graph
            assert add_to_graph is not None
            result: T = add_to_graph(function, saved(*args, **kwargs), args, kwargs)
            return result
        if found is not None:
            tracer, remedy = found
            raise UnsupportedError(
                f"{function.__qualname__} was called inside {tracer}, so it would run only once, "
                f"while the function is traced. Call it outside that function. {remedy}".strip()
            )
        return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Using `torch.compiler` would import Dynamo, which takes seconds.
        if "torch._dynamo" not in sys.modules:
            return checked(*args, **kwargs)
        compiler = sys.modules["torch"].compiler
        if compiler.is_dynamo_compiling():
            from keepstep.adapters.torch import private

            private.break_graph(_NOT_COMPILED)
        eager: Callable[P, T] = compiler.disable(checked)
        return eager(*args, **kwargs)

    keep_from_autograph(wrapper)
    return wrapper


def _tracer() -> tuple[str, str] | None:
    """Return what is tracing this thread, such as `tf.function`, or `None` if nothing is.

    The result is the tracer's name and some advice, both for an error message.
    """
    tensorflow, torch = sys.modules.get("tensorflow"), sys.modules.get("torch")
    if (
        tensorflow is not None
        and tensorflow.inside_function()
        and not tensorflow.executing_eagerly()
    ):
        return _TENSORFLOW
    if torch is not None and _is_recording_torch():
        return _TORCH
    if sys.modules.get("jax") is not None:
        from keepstep.adapters.jax import private

        if private.is_staging():
            return _JAX
    return None


def _is_recording_torch() -> bool:
    from keepstep.adapters.torch import private

    return private.is_recording()


def use_session(session: object) -> contextlib.AbstractContextManager[object]:
    """Return a context in which `session`, if there is one, is TensorFlow's default session.

    This implements the `session=` argument. TensorFlow's adapters use only the default session.
    """
    if session is None:
        return contextlib.nullcontext()
    # A `SingularMonitoredSession` runs hooks at each call. The session that it wraps does not.
    raw = session.raw_session() if hasattr(session, "raw_session") else session
    if not hasattr(raw, "as_default"):
        raise TypeError(f"session= takes a tf.compat.v1.Session, not a {type(session).__name__}.")
    block: contextlib.AbstractContextManager[object] = raw.as_default()
    return block
