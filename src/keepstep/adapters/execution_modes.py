"""Saves and restores inside `tf.function`, `jax.jit` and `torch.compile`.

The first two run a function's Python once, to record it, and from then on run only the record. A
save there would happen once and never again, so it is refused. `torch.compile` can step out of
its record at each call, and is told to.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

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
    """Make a function run each time that the code around it does, or else raise."""

    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if (found := _tracer()) is not None:
            tracer, remedy = found
            raise UnsupportedError(
                f"{function.__qualname__} was called inside {tracer}, so it would run only once, "
                f"while the function is traced. Call it outside that function. {remedy}".strip()
            )
        return function(*args, **kwargs)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        # Asking for the compiler would import it, which takes seconds.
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
    """What is tracing this thread's code now, and the other remedies that it has."""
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


def use_session(session: Any) -> contextlib.AbstractContextManager[Any]:
    """A block in which a session, if one is given, is the default one."""
    if session is None:
        return contextlib.nullcontext()
    # A `SingularMonitoredSession` wraps the real one, which alone runs no hooks.
    raw = session.raw_session() if hasattr(session, "raw_session") else session
    if not hasattr(raw, "as_default"):
        raise TypeError(f"session= takes a tf.compat.v1.Session, not a {type(session).__name__}.")
    block: contextlib.AbstractContextManager[Any] = raw.as_default()
    return block
