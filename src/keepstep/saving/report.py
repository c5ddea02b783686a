"""What a finished save cost."""

from dataclasses import dataclass

from keepstep.runtime import log
from keepstep.runtime.errors import printable

PHASES = ("capture", "plan", "copy", "write", "commit", "tidy")


@dataclass(frozen=True)
class MirrorStatus:
    """How far a manager's mirror is behind its last save.

    Attributes:
        path: The newest checkpoint that is known to be durable in the mirror, if any is.
        step: Its step.
        saves_behind: How many saves have been made since that one.
        seconds_behind: How much older it is than the last save: the training that would be lost
            with the local disk.
        error: Why the last copy failed, until one has succeeded.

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
    """What a finished save cost. It is the `last_save` of a `Checkpoint` or a manager.

    Attributes:
        path: The checkpoint.
        step: The step, if a manager saved it.
        bytes: The size of all its arrays, over all ranks.
        bytes_written: How much of that was written. An incremental save links the rest.
        held_seconds: For how long the save kept its caller from training. With `overlap=True`,
            that includes the wait for the copy in the next step.
        seconds: How long it took from its start until it was durable and tidied up after.
        phases: The seconds of `capture`, `plan`, `copy`, `write`, `commit` and `tidy`.
        waited_seconds: For how long the call waited for an earlier background save before this
            one could start. That is part of none of the other figures.
        finite: Whether it shows no sign of divergence. `None` in a format that cannot record that.
        deleted: The checkpoints that were pruned after it. Only the first rank lists them.
        mirror: If its manager has a mirror, how far that was behind once this save was durable.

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
    """A report in one line."""
    text = f"{printable(report.path)}: {log.byte_count(report.bytes)}"
    if report.bytes_written != report.bytes:
        text += f" ({log.byte_count(report.bytes_written)} written)"
    text += f" in {report.seconds:.2f} s, training held for {report.held_seconds:.2f} s"
    if report.waited_seconds >= 0.01:
        text += f" after waiting {report.waited_seconds:.2f} s for the save before"
    if report.finite is False:
        text += ", not finite"
    return text if report.mirror is None else f"{text}; {report.mirror}"
