"""Waiting for a run's history, which keepstep writes on threads of its own."""

from keepstep.proof import files
from keepstep.runtime import background


def allow_for_slow_writes():
    """Make this process wait seconds, and not milliseconds, for each local write to the history.

    A test that kills a job, or drops its manager, then finds the same probes on a busy machine.
    """
    files._WAIT_SECONDS = 5.0


def wait_for_history():
    """Wait for the probes, verdicts and timelines that this process has begun to write."""
    for task in list(background._last_tasks):
        if isinstance(getattr(task, "__self__", None), files.HistoryFolder):
            task()
