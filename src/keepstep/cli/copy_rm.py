"""`keepstep copy` and `keepstep rm`: copying and deleting checkpoints and runs."""

import keepstep
from keepstep.catalog.public import delete_run
from keepstep.cli import terminal
from keepstep.cli.terminal import FAILURE, FINE, CommandResult
from keepstep.convert.run_copy import Copied
from keepstep.convert.run_copy import copy as copy_checkpoints
from keepstep.runtime.log import byte_count
from keepstep.storage.locate import locate


def copy(source: str, target: str, force: bool, progress: bool | None) -> CommandResult:
    """Copy a checkpoint or a run, and report the result for each checkpoint."""
    done = copy_checkpoints(source, target, force=force, progress=progress)
    lines = [terminal.paint(_describe(one)) for one in done]
    data = {"checkpoints": [one._asdict() for one in done]}
    return CommandResult(lines, data, FAILURE if any(one.fault for one in done) else 0)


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
