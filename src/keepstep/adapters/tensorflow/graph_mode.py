"""Variables of TensorFlow 1's graph mode, whose values live in a session.

Only operations that a variable was made with are run, so the graph may be finalized. Restored
values are kept until the next save: a script may yet run initializers, or open its session.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import RefusedError
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn


@dataclass
class _Restored:
    variable: "weakref.ref[Any]"
    value: Any
    delivered: bool = False


_restored: dict[int, _Restored] = {}


def read(variables: list[Any]) -> list[Any]:
    """The values of some variables, for a save."""
    if not variables:
        return []
    session = _session_of(variables[0])
    if session is None:
        raise RefusedError("it has a value only in a session of its graph. Pass session=")
    waiting = [_restored.pop(id(v)) for v in variables if id(v) in _restored]
    if late := [entry for entry in waiting if not entry.delivered]:
        _deliver(session, late)
        warn(
            "restored-late",
            "These get their restored values only now, and lose any training since: "
            f"{listed([entry.variable().name for entry in late])}. Call "  # type: ignore[union-attr]
            "run_restore_ops(session) on the restore's status first.",
        )
    try:
        return list(session.run(variables))
    except tf.errors.FailedPreconditionError as error:
        raise RefusedError(
            "not every variable is initialised. Call initialize_or_restore(session) on a "
            f"restore's status first ({error.message.strip().splitlines()[0]})"
        ) from None


def write(variable: Any, value: Any) -> None:
    """Give a variable its value in the default session, and in one that is given later."""
    key = id(variable)
    _restored[key] = _Restored(weakref.ref(variable, lambda _: _restored.pop(key, None)), value)
    if (session := _session_of(variable)) is not None:
        _deliver(session, [_restored[key]])


def run_ops(to_initialise: Callable[[], Iterable[Any]]) -> None:
    """See `Capabilities`."""
    session = tf.compat.v1.get_default_session()
    if session is None and tf.compat.v1.executing_eagerly_outside_functions():
        return
    graph = tf.compat.v1.get_default_graph() if session is None else session.graph

    def ours(obj: Any) -> bool:
        return isinstance(obj, tf.Variable) and private.in_graph_mode(obj) and obj.graph is graph

    restored = [entry for entry in list(_restored.values()) if ours(entry.variable())]
    fresh = [obj for obj in to_initialise() if ours(obj) and id(obj) not in _restored]
    if session is None and (restored or fresh):
        raise ValueError("In graph mode, values go into a session. Pass session=.")
    if restored:
        _deliver(session, restored)
    if fresh:  # Second, since a slot may start from its weight's value.
        session.run([variable.initializer for variable in fresh])


def _session_of(variable: Any) -> Any:
    session = tf.compat.v1.get_default_session()
    return session if session is not None and session.graph is variable.graph else None


def _deliver(session: Any, entries: list[_Restored]) -> None:
    # Each initializer assigns its second input, which is fed the value in its stead.
    rounds: list[dict[Any, tuple[Any, Any]]] = []
    for entry in entries:
        variable: Any = entry.variable()
        source = variable.initializer.inputs[1]
        # Variables that start from one tensor cannot be fed in one run.
        free = next((r for r in rounds if source.name not in r), None)
        if free is None:
            rounds.append(free := {})
        free[source.name] = variable.initializer, entry.value
        entry.delivered = True
    for one in rounds:
        session.run([op for op, _ in one.values()], {name: v for name, (_, v) in one.items()})
