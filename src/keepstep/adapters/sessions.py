"""The `session=` of TensorFlow's graph mode. Its adapters look only for the default one."""

import contextlib
from typing import Any


def within(session: Any) -> contextlib.AbstractContextManager[Any]:
    """A block in which a session, if one is given, is the default one."""
    if session is None:
        return contextlib.nullcontext()
    # A `SingularMonitoredSession` wraps the real one, which alone runs no hooks.
    raw = session.raw_session() if hasattr(session, "raw_session") else session
    if not hasattr(raw, "as_default"):
        raise TypeError(f"session= takes a tf.compat.v1.Session, not a {type(session).__name__}.")
    block: contextlib.AbstractContextManager[Any] = raw.as_default()
    return block
