"""Waiting for a run's history, which keepstep writes on threads of its own."""

from keepstep.proof.files import HistoryFolder
from keepstep.runtime import background


def wait_for_history():
    """Wait for the probes, verdicts and timelines that this process has begun to write."""
    for task in list(background._last_tasks):
        if isinstance(getattr(task, "__self__", None), HistoryFolder):
            task()
