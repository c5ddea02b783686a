"""Reads and writes the variables of TensorFlow 1's graph mode, whose values live in a session.

Only ops that were created with a variable are run, so the graph may be finalized. Restored values
are kept until the next save, since a script may still run initializers or open its session.
"""

import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.graph.adapter import RefusedError
from keepstep.manifest import dtypes
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn


@dataclass
class _Restored:
    """A variable's restored value. `delivered` is whether it has been written to a session."""

    variable: "weakref.ref[tf.Variable]"
    value: dtypes.Array
    delivered: bool = False


_restored: dict[int, _Restored] = {}


def read(variables: list[tf.Variable]) -> list[dtypes.Array]:
    """Return the values of variables from the default session, for a save.

    Any restored value that has not reached a session yet is written first, with a warning.
    """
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
            "These variables get their restored values only now, and lose any training since: "
            f"{listed([entry.variable().name for entry in late])}. Call "  # type: ignore[union-attr]
            "run_restore_ops(session) on the restore's status first.",
        )
    try:
        return list(session.run(variables))
    except tf.errors.FailedPreconditionError as error:
        raise RefusedError(
            "not every variable is initialized. Call initialize_or_restore(session) on a "
            f"restore's status first ({error.message.strip().splitlines()[0]})"
        ) from None


def write(variable: tf.Variable, value: dtypes.Array) -> None:
    """Set a variable in the default session, and keep the value for any session given later."""
    key = id(variable)
    _restored[key] = _Restored(weakref.ref(variable, lambda _: _restored.pop(key, None)), value)
    if (session := _session_of(variable)) is not None:
        _deliver(session, [_restored[key]])


def run_ops(to_initialize: Callable[[], Iterable[tf.Variable]]) -> None:
    """Write the restored values into the default session, and initialize the other variables.

    `to_initialize` returns the objects to consider for that. Restored variables among them are
    skipped.
    """
    session = tf.compat.v1.get_default_session()
    if session is None and tf.compat.v1.executing_eagerly_outside_functions():
        return
    graph = tf.compat.v1.get_default_graph() if session is None else session.graph

    def ours(obj: tf.Variable) -> bool:
        return isinstance(obj, tf.Variable) and private.in_graph_mode(obj) and obj.graph is graph

    restored = [entry for entry in list(_restored.values()) if ours(entry.variable())]
    fresh = [obj for obj in to_initialize() if ours(obj) and id(obj) not in _restored]
    if session is None and (restored or fresh):
        raise ValueError("In graph mode, values go into a session. Pass session=.")
    if restored:
        _deliver(session, restored)
    if fresh:  # This runs second, since a slot may be initialized from its weight's value.
        session.run([variable.initializer for variable in fresh])


def _session_of(variable: tf.Variable) -> tf.compat.v1.Session | None:
    """Return the default session if it runs the variable's graph, or else `None`."""
    session = tf.compat.v1.get_default_session()
    return session if session is not None and session.graph is variable.graph else None


def _deliver(session: tf.compat.v1.Session, entries: list[_Restored]) -> None:
    """Write restored values into a session, without adding ops to its graph."""
    # An initializer op assigns its second input, so the restored value is fed as that input.
    rounds: list[dict[str, tuple[tf.Operation, dtypes.Array]]] = []
    for entry in entries:
        variable: tf.Variable = entry.variable()
        source = variable.initializer.inputs[1]
        # Variables that are initialized from the same tensor cannot be fed in one run.
        free = next((r for r in rounds if source.name not in r), None)
        if free is None:
            rounds.append(free := {})
        free[source.name] = variable.initializer, entry.value
        entry.delivered = True
    for one in rounds:
        session.run([op for op, _ in one.values()], {name: v for name, (_, v) in one.items()})
