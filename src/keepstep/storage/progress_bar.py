"""Progress reporting for reads and writes, and a progress bar."""

import sys
import threading
import time
from typing import TYPE_CHECKING, Self

from keepstep.runtime.errors import printable

if TYPE_CHECKING:
    from rich.progress import Progress as Display

_PATIENCE_SECONDS = 1.0


class ProgressListener:
    """Receives progress updates from any thread. This base class ignores them."""

    def advance(self, count: int) -> None:
        """Report that `count` more bytes have been read or written."""


class ProgressBar(ProgressListener):
    """Draws a progress bar on standard error.

    With `show=None`, the bar appears only on a terminal, and only after one second.
    """

    def __init__(self, label: str, total: int, show: bool | None) -> None:
        self._label, self._total, self._done = label, total, 0
        self._from = time.monotonic() + (_PATIENCE_SECONDS if show is None else 0)
        self._show = _on_terminal() if show is None else show
        self._display: Display | None = None
        self._lock = threading.Lock()

    def advance(self, count: int) -> None:
        if not self._show:
            return
        with self._lock:
            self._done += count
            if self._display is None and time.monotonic() >= self._from:
                self._display = self._open()
            if self._display is not None:
                self._display.update(self._display.task_ids[0], completed=self._done)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._display is not None:
            self._display.stop()

    def _open(self) -> "Display":
        from rich import console, progress

        display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True, emoji=False),
            transient=_on_terminal(),
            redirect_stdout=False,
            redirect_stderr=False,
        )
        display.add_task(printable(self._label), total=self._total)
        display.start()
        return display


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # There is no standard error, or it is closed.
        return False
