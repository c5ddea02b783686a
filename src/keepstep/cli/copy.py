"""`keepstep copy`: a verified copy of a checkpoint, or of a run that may still be saving."""

from keepstep.cli import terminal
from keepstep.cli.terminal import FAULT, CommandResult
from keepstep.expert import Copied, byte_count, copy_checkpoints


def run(source: str, target: str, force: bool, progress: bool | None) -> CommandResult:
    """Copy, and say what became of each checkpoint."""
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
