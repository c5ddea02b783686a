"""`Checkpointing`: the `checkpointing=` argument of the loops that create their own manager."""

import inspect
import signal
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from keepstep.checkpoint.checkpoint import Checkpoint
from keepstep.policies import Moment, Overhead
from keepstep.run.manager import CheckpointManager, parts_of
from keepstep.runtime.errors import KeepstepError, listed
from keepstep.runtime.signals import is_main_thread
from keepstep.storage.locate import Location


def _keywords_of(function: Any) -> set[str]:
    return inspect.signature(function).parameters.keys() - {"self", "checkpoint", "directory"}


MANAGER_KEYWORDS = _keywords_of(CheckpointManager)
_RESTORE_KEYWORDS = _keywords_of(CheckpointManager.restore_or_initialize)


@dataclass(frozen=True)
class SparseOverhead(Overhead):
    """The default policy: like `Overhead`, but with at least `seconds` between two saves."""

    fraction: float = 0.01
    seconds: float = 60.0

    def due(self, moment: Moment) -> bool:
        return (moment.cost is None or moment.idle >= self.seconds) and super().due(moment)


class Checkpointing:
    """Divides the keywords between a manager, its restore, and the loop that catches signals.

    Args:
        keywords: What the user has passed, on top of the loop's own defaults.
        owner: How messages name the loop, such as `"a Run"`.
        own: The names of any further keywords, which the loop reads itself.

    Attributes:
        for_restore: The keywords of `restore_or_initialize`.

    Raises:
        TypeError: There is an unknown keyword.
    """

    def __init__(self, keywords: Mapping[str, Any], owner: str, own: Iterable[str] = ()) -> None:
        known = {*MANAGER_KEYWORDS, *_RESTORE_KEYWORDS, *own}
        if unknown := keywords.keys() - known:
            raise TypeError(
                f"checkpointing= has no keyword {listed(sorted(map(repr, unknown)))}. It takes "
                f"{', '.join(sorted(known))}."
            )
        given = {"when": SparseOverhead(), **keywords}
        self._signals: Iterable[int] | int | None = given.pop("signals", None)
        self._for_manager = {name: given[name] for name in MANAGER_KEYWORDS & given.keys()}
        self.for_restore = {name: given[name] for name in _RESTORE_KEYWORDS & given.keys()}
        self._hint = f"With {owner}, such keywords go in checkpointing={{...}}."

    def manager(
        self, checkpoint: Checkpoint, directory: Location, *, first_step: int | None
    ) -> CheckpointManager:
        """Create the manager. It catches no signal until `listen` is called.

        `first_step` is where the loop could first save. A kill there loses nothing worth a warning.
        """
        manager = CheckpointManager(checkpoint, directory, **self._for_manager)
        state = parts_of(manager)[0]
        state.warnings.keyword_hint, state.tiers.local.first_step = self._hint, first_step
        return manager

    def listen(self, manager: CheckpointManager) -> None:
        """Catch the user's signals from now on, or by default SIGTERM and Ctrl-C."""
        signals, flow = self._signals, parts_of(manager)[1]
        if signals is None:
            # A shell makes its background jobs ignore Ctrl-C.
            usual = (signal.SIGTERM, signal.SIGINT) if is_main_thread() else ()
            signals = [number for number in usual if signal.getsignal(number) != signal.SIG_IGN]
        flow.preemption.listen(signals, raises_interrupts=True)
        flow.timing.watch_ranks()

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Add to each error that advises a keyword where that keyword goes."""
        try:
            yield
        except KeepstepError as error:
            if "=" in str(error):
                error.add_note(self._hint)
            raise
