"""keepstep's warnings: their codes, `harmless=`, and warning only once.

A user silences warnings by passing their codes, or path patterns, as a manager's `harmless=`
argument. All of keepstep warns through `warn`, and the current `WarningScope` drops what
`harmless=` covers. A manager makes its own scope current while it works, so the code that it calls
obeys its `harmless=` without being passed anything.
"""

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Literal, Protocol

from keepstep.runtime.errors import printable_lines

# Users filter by these, so a released code never changes. docs/troubleshooting.md explains each.
Code = Literal[
    "resume-differs",
    "untracked-object",
    "weights-unchanged",
    "untracked-state",
    "untracked-gradients",
    "unreachable-gradients",
    "untracked-rng",
    "shared-rng",
    "untracked-data",
    "data-position",
    "data-changed",
    "loop-restarts",
    "duplicate-batches",
    "loader-rebuilt",
    "unsupported-setting",
    "overwritten-edit",
    "trainable-differs",
    "world-size-changed",
    "device-count-changed",
    "stale-trace",
    "state-not-saved",
    "untracked-parameter",
    "unclaimed-values",
    "pending-values-lost",
    "reinitialized",
    "restored-late",
    "meta-tensors",
    "view-filled",
    "view-replaced",
    "mapped-file-unchanged",
    "keys-removed",
    "restored-as-data",
    "class-changed",
    "pattern-unmatched",
    "damaged-checkpoint",
    "unreadable-checkpoint",
    "damaged-shared-file",
    "unrecognized-checkpoints",
    "another-writer",
    "not-resumed",
    "forked-run",
    "history-not-written",
    "not-finite",
    "metric-missing",
    "cleanup-failed",
    "damaged-state-file",
    "overlapped-save-dropped",
    "background-save-failed",
    "on-save-failed",
    "memory-not-pinned",
    "workers-exposed",
    "waiting-for-rank",
    "mirror-failed",
    "snapshot-fixed-size",
    "snapshot-fixed-state",
    "callback-order",
    "bypassed-hook",
    "saved-mid-step",
    "first-save-unfinished",
    "last-checkpoint-missing",
    "best-checkpoint-missing",
    "checkpoint-moved",
    "not-verified",
    "needs-keepstep",
    "left-out",
    "cast-overflow",
    "values-unreadable",
]
# The text of a warning, or a function that writes it for the paths that remain to be reported.
Message = str | Callable[[list[str]], str]

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_KEYWORDS = ("harmless=", "keep_live=", "partial=")
# `torch.compiler.disable` puts a frame of this file between two of keepstep's.
_COMPILER = os.path.join("torch", "_dynamo", "eval_frame.py")


class KeepstepWarning(UserWarning):
    """A resume may not be exact, or something was skipped, dropped or worked around.

    An exact run emits no warning. Each message names the path and the remedy, and ends with
    the warning's code in brackets.

    Attributes:
        code: A stable name for the kind of warning, such as `"untracked-state"`. The
            troubleshooting page lists all codes, and a manager's `harmless=` takes them.
        paths: The paths of the tracked values that the warning is about, if any. Unlike the
            message, it has all of them.

    Examples:
        >>> import warnings
        >>> path = keepstep.save("runs/final", {"step": 1})
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     status = keepstep.Checkpoint(step=0).restore(path, keep_live="stpe")
        >>> print(caught[0].message)
        Nothing matches keep_live's stpe, ... [pattern-unmatched]
        >>> caught[0].message.code, caught[0].message.paths
        ('pattern-unmatched', ('stpe',))
    """

    def __init__(self, message: str, *, code: str = "", paths: Iterable[str] = ()) -> None:
        super().__init__(printable_lines(f"{message} [{code}]" if code else message))
        self.code, self.paths = code, tuple(paths)


class Harmless(Protocol):
    """A user's `harmless=` argument, as `manifest.patterns.Patterns` holds it."""

    @property
    def texts(self) -> list[str]:
        """The codes and path patterns, as the user gave them."""

    def covering(self, path: str) -> list[str]:
        """The patterns that match `path` or one of its parents."""


class WarningScope:
    """Filters the warnings of one manager, restore or other object.

    It drops a warning if the user's `harmless=` argument lists its code or covers all its paths,
    and it remembers what was to be reported only once. A scope that has no `harmless=` of its own
    uses that of the current scope, so any object can create one just to avoid repeating a warning.

    Attributes:
        listener: Called with each warning that is issued. Like `harmless=`, it is inherited.
        keyword_hint: A sentence to add to each message that advises a keyword. It is inherited too.
    """

    def __init__(self, harmless: Harmless | None = None) -> None:
        self._harmless = harmless
        self.listener: Callable[[KeepstepWarning], None] | None = None
        self.keyword_hint = ""
        self._issued: set[tuple[Code, Hashable, str | None]] = set()

    def fresh(self) -> "WarningScope":
        """A scope with the same `harmless=` that has not issued any warning yet."""
        scope = WarningScope(self._harmless)
        scope.listener, scope.keyword_hint = self.listener, self.keyword_hint
        return scope

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Make this the current scope in a block, and in the background saves that it starts."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def is_harmless(self, code: Code, path: str | None = None) -> bool:
        """Whether the user's `harmless=` lists this code, or has a pattern for this path."""
        harmless = current_scope()._harmless if self._harmless is None else self._harmless
        if harmless is None:
            return False
        return code in harmless.texts or (path is not None and bool(harmless.covering(path)))

    def has_warned(self, code: Code, once: Hashable = True) -> bool:
        """Whether `warn` has issued a warning with this code and this value of `once`."""
        return any(issued[:2] == (code, once) for issued in list(self._issued))

    def warn(
        self,
        code: Code,
        message: Message,
        *,
        paths: Iterable[str] | None = None,
        once: Hashable = False,
    ) -> None:
        """Issue a `KeepstepWarning`, unless the user's `harmless=` covers it or `once` drops it.

        Args:
            code: The kind of warning.
            message: The warning's text, or a function that builds it from the paths that are left.
            paths: The paths of the tracked values that the warning is about. Paths that `harmless=`
                covers are left out, and nothing is issued if none remain.
            once: With `True`, each path is reported only once under this code, and a warning
                without paths is issued only once. Any other true value, such as a file name,
                does the same separately for each value.
        """
        subjects: Sequence[str | None] = [None] if paths is None else list(dict.fromkeys(paths))
        subjects = [path for path in subjects if not self.is_harmless(code, path)]
        if once:
            subjects = [path for path in subjects if (code, once, path) not in self._issued]
            self._issued.update((code, once, path) for path in subjects)
        if subjects:
            remaining = [path for path in subjects if path is not None]
            text = message if isinstance(message, str) else message(remaining)
            hint = self.keyword_hint or current_scope().keyword_hint
            text += f" {hint}" if hint and any(word in text for word in _KEYWORDS) else ""
            warning = KeepstepWarning(text, code=code, paths=remaining)
            if (listener := self.listener or current_scope().listener) is not None:
                listener(warning)
            _issue(warning)


_PROCESS_SCOPE = WarningScope()
_current: ContextVar[WarningScope] = ContextVar("keepstep warning scope", default=_PROCESS_SCOPE)


def current_scope() -> WarningScope:
    """Return the innermost active scope, such as a manager's, or else the process-wide scope."""
    return _current.get()


def warn(
    code: Code, message: Message, *, paths: Iterable[str] | None = None, once: Hashable = False
) -> None:
    """Issue a `KeepstepWarning`, unless the user has silenced it with `harmless=`.

    The warning is dropped if the current scope's `harmless=` lists `code` or covers all of `paths`.
    With `once`, a repeat is dropped too. `WarningScope.warn` describes the arguments.
    """
    current_scope().warn(code, message, paths=paths, once=once)


class DeferredWarning:
    """A warning that is prepared now and issued later. It takes the same arguments as `warn`.

    For example, a restore collects its warnings while it plans, and issues them only once the plan
    has been applied, so a restore that fails earlier issues none.
    """

    def __init__(
        self,
        code: Code,
        message: Message,
        *,
        paths: Iterable[str] | None = None,
        once: Hashable = False,
    ) -> None:
        self.code: Code = code
        self.message, self.once = message, once
        self.paths = None if paths is None else list(paths)

    def issue(self) -> None:
        """Issue the warning now, unless the user's `harmless=` or `once` drops it, as in `warn`."""
        warn(self.code, self.message, paths=self.paths, once=self.once)


def _issue(warning: KeepstepWarning) -> None:
    """Issue a warning that points at the nearest caller outside the package."""
    level = 1
    frame: FrameType | None = sys._getframe()
    while frame is not None and _is_inside(frame.f_code.co_filename):
        frame, level = frame.f_back, level + 1
    try:
        warnings.warn(warning, stacklevel=level)
    except KeepstepWarning as error:
        raise_warning(error)


def _is_inside(file: str) -> bool:
    return file.startswith(_PACKAGE) or file.endswith(_COMPILER) or file == contextlib.__file__


# By process and thread, the warnings that a filter has made errors and that are yet to be raised.
_postponed: dict[tuple[int, int], list[KeepstepWarning]] = {}


def raise_warning(error: KeepstepWarning) -> None:
    """Raise a warning that a filter such as `-W error` has turned into an exception.

    Inside a `warnings_raised_last` block, it is postponed until the block ends.
    """
    postponed = _postponed.get((os.getpid(), threading.get_ident()))
    if postponed is None:
        raise error
    postponed.append(error)


@contextlib.contextmanager
def warnings_raised_last() -> Iterator[None]:
    """Let a block finish even if a filter such as `-W error` turns its warnings into exceptions.

    Otherwise such an exception could come after a save is committed or a restore is applied, but
    before that is recorded. The first of the warnings is raised after the outermost block, and any
    others are printed. This applies only to keepstep's warnings.
    """
    thread = os.getpid(), threading.get_ident()
    if thread in _postponed:
        yield
        return
    postponed: list[KeepstepWarning] = []
    try:
        _postponed[thread] = postponed
        yield
        if postponed:
            raise postponed.pop(0)
    finally:
        _postponed.pop(thread, None)
        for error in postponed:
            warnings.showwarning(error, KeepstepWarning, __file__, 0)
