"""`keepstep rm`: deleting a checkpoint, or one of the runs that share a folder."""

import keepstep
from keepstep.cli import terminal
from keepstep.cli.terminal import FINE, CommandResult
from keepstep.expert import delete_run, locate


def run(path: str, run_id: str | None) -> CommandResult:
    """Delete, and say what is gone."""
    if run_id is None:
        keepstep.delete(path)
        deleted = [locate(path)[1]]
    else:
        deleted = delete_run(path, run_id)
    lines = [terminal.paint(f"Deleted {terminal.short_path(one)}") for one in deleted]
    return CommandResult(lines, {"deleted": deleted}, FINE)
