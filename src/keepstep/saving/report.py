"""`SaveReport` and `MirrorStatus`: the size and duration of a save, and the mirror's lag."""

from dataclasses import dataclass

from keepstep.runtime import log
from keepstep.runtime.errors import printable

PHASES = ("capture", "plan", "copy", "write", "commit", "tidy")


@dataclass(frozen=True)
class MirrorStatus:
    """How far a manager's mirror is behind the manager's last save.

    Attributes:
        path: The newest checkpoint that is known to be durable in the mirror, if there is one.
        step: The step of that checkpoint.
        saves_behind: How many saves the manager has made since that checkpoint.
        seconds_behind: How much older that checkpoint is than the last save. This much training
            would be lost if the local disk failed.
        error: Why the last copy failed. It is cleared when a copy succeeds.

    Examples:
        >>> ckpt, mirror = keepstep.Checkpoint(seed=1), keepstep.Mirror("safe/a")
        >>> with keepstep.CheckpointManager(ckpt, "scratch/a", mirror=mirror) as manager:
        ...     path = manager.save(7)
        ...     manager.wait_for_mirror()
        ...     print(manager.mirror_status.step, manager.mirror_status.saves_behind)
        7 0
    """

    path: str | None = None
    step: int | None = None
    saves_behind: int = 0
    seconds_behind: float = 0.0
    error: str | None = None

    def __str__(self) -> str:
        saves = f"{self.saves_behind} save{'s' * (self.saves_behind != 1)}"
        lag = f"{saves} and {self.seconds_behind:.0f} s behind"
        failing = "failing, " if self.error else ""
        return f"mirror {failing}{lag if self.saves_behind else 'up to date'}"


@dataclass(frozen=True, repr=False)
class SaveReport:
    """The size and duration of a finished save. See `last_save` of a `Checkpoint` or a manager.

    Attributes:
        path: The path of the checkpoint.
        step: The step, if a manager saved the checkpoint.
        bytes: The size of all its arrays, summed over all ranks.
        bytes_written: How many of those bytes were written. An incremental save links the rest.
        held_seconds: How long the save stalled training. With `overlap=True`, that includes the
            time that the next optimizer step waited for the copy.
        seconds: The time from the start of the save until it was durable and the folder was pruned.
        phases: The seconds spent in `capture`, `plan`, `copy`, `write`, `commit` and `tidy`.
        waited_seconds: How long the call waited for an earlier background save before this save
            could start. No other figure includes this time.
        finite: Whether the checkpoint shows no sign of divergence. It is `None` if the format
            cannot record that.
        deleted: The checkpoints that were pruned after the save. Only rank 0 lists them.
        mirror: If the manager has a mirror, how far it was behind when this save became durable.

    Examples:
        >>> ckpt = keepstep.Checkpoint(bias=np.ones(2))
        >>> path = ckpt.write("runs/final")
        >>> ckpt.last_save.bytes, ckpt.last_save.finite, list(ckpt.last_save.phases)
        (16, True, ['capture', 'plan', 'copy', 'write', 'commit', 'tidy'])
    """

    path: str
    step: int | None
    bytes: int
    bytes_written: int
    held_seconds: float
    seconds: float
    phases: dict[str, float]
    waited_seconds: float = 0.0
    finite: bool | None = None
    deleted: tuple[str, ...] = ()
    mirror: MirrorStatus | None = None

    def __repr__(self) -> str:
        return f"<SaveReport of {summary(self)}>"


def summary(report: SaveReport) -> str:
    """A one-line description of a report, for the log and for `repr`."""
    text = f"{printable(report.path)}: {log.byte_count(report.bytes)}"
    if report.bytes_written != report.bytes:
        text += f" ({log.byte_count(report.bytes_written)} written)"
    text += f" in {report.seconds:.2f} s, training held for {report.held_seconds:.2f} s"
    if report.waited_seconds >= 0.01:
        text += f" after waiting {report.waited_seconds:.2f} s for the save before"
    if report.finite is False:
        text += ", not finite"
    return text if report.mirror is None else f"{text}; {report.mirror}"
