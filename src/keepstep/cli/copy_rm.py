"""`keepstep copy` and `keepstep rm`: copying and deleting checkpoints and runs."""

import keepstep
from keepstep.cli import terminal
from keepstep.cli.terminal import FAULT, FINE, CommandResult
from keepstep.expert import Copied, byte_count, copy_checkpoints, delete_run, locate


def copy(source: str, target: str, force: bool, progress: bool | None) -> CommandResult:
    """Copy a checkpoint or a run, and report the result for each checkpoint."""
    done = copy_checkpoints(source, target, force=force, progress=progress)
    lines = [terminal.paint(_describe(one)) for one in done]
    data = {"checkpoints": [one._asdict() for one in done]}
    return CommandResult(lines, data, FAULT if any(one.fault for one in done) else 0)


def _describe(copied: Copied) -> str:
    source, target = terminal.short_path(copied.source), terminal.short_path(copied.target)
    if copied.fault:
        return f"Did not copy {source}. {copied.fault}"
    if copied.bytes_written is None:
        return f"{target} is there already"
    return f"Copied {source} to {target}: {byte_count(copied.bytes_written)}"


def remove(path: str, run_id: str | None) -> CommandResult:
    """Delete a checkpoint, or one run in a folder, and list the deleted checkpoints."""
    if run_id is None:
        keepstep.delete(path)
        deleted = [locate(path)[1]]
    else:
        deleted = delete_run(path, run_id)
    lines = [terminal.paint(f"Deleted {terminal.short_path(one)}") for one in deleted]
    return CommandResult(lines, {"deleted": deleted}, FINE)
