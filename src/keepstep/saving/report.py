"""What a finished save cost."""

from dataclasses import dataclass

from keepstep import log
from keepstep.errors import printable

PHASES = ("capture", "plan", "copy", "write", "commit", "tidy")


@dataclass(frozen=True, repr=False)
class SaveReport:
    """What a finished save cost. It is the `last_save` of a `Checkpoint` or a manager.

    ```python
    manager.save(step)
    print(manager.last_save.held_seconds, manager.last_save.phases["write"])
    ```

    Attributes:
        path: The checkpoint.
        step: The step, if a manager saved it.
        bytes: The size of all its arrays, over all ranks.
        bytes_written: How much of that was written. An incremental save links the rest.
        held_seconds: For how long the save kept its caller from training.
        seconds: How long it took from its start until it was durable and tidied up after.
        phases: The seconds of `capture`, `plan`, `copy`, `write`, `commit` and `tidy`.
        waited_seconds: For how long the call waited for an earlier background save before this
            one could start. That is part of none of the other figures.
        finite: Whether it shows no sign of divergence. `None` in a format that cannot record that.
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

    def __repr__(self) -> str:
        return f"<SaveReport of {summary(self)}>"


def summary(report: SaveReport) -> str:
    """A report in one line."""
    text = f"{printable(report.path)}: {log.size(report.bytes)}"
    if report.bytes_written != report.bytes:
        text += f" ({log.size(report.bytes_written)} written)"
    text += f" in {report.seconds:.2f} s, training held for {report.held_seconds:.2f} s"
    if report.waited_seconds >= 0.01:
        text += f" after waiting {report.waited_seconds:.2f} s for the save before"
    return f"{text}, not finite" if report.finite is False else text
