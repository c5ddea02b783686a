"""`Check`, the base class of all checks, and the summary of a restore that a check receives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from keepstep.graph.readonly import ReadOnlyCapture


class OverwrittenEdit(NamedTuple):
    """A setting that the user edited in the script, and that a restore has set back.

    Attributes:
        path: The setting's path, such as `optimizer/param_groups/0/lr`.
        edited: The value that the script now starts with, as text.
        restored: The value after the restore, as text.
        restored_is_initial: Whether the run also started with the restored value.
    """

    path: str
    edited: str
    restored: str
    restored_is_initial: bool


@dataclass
class RestoreSummary:
    """What a restore did to the settings and trainable flags that the script started with.

    Attributes:
        source: The path of the checkpoint.
        overwritten_edits: The edits that this restore has overwritten, and the previous restore
            had not.
        trainable_not_restored: The weights that the restore should have frozen or unfrozen, but
            could not.
        trainable_at_start: For each weight, whether it was trainable when the script started.
        trainable_as_saved: For each weight's live path, whether it is trainable in the checkpoint.
            It is filled only when a manager resumes from a checkpoint that did not record the
            script's initial settings.
    """

    source: str
    overwritten_edits: Sequence[OverwrittenEdit] = ()
    trainable_not_restored: Sequence[str] = ()
    trainable_at_start: Mapping[str, bool] = field(default_factory=dict)
    trainable_as_saved: Mapping[str, bool] = field(default_factory=dict)


class Check:
    """The base class of checks. A subclass overrides `inspect` and `report`, or `after_restore`.

    A save calls `inspect` while it captures the objects and `report` later, so that a warning which
    a filter turns into an error cannot abort the save.

    Attributes:
        per_manager: Set it for a check that compares successive saves of one run. Each manager then
            has an instance, which sees only that manager's saves. Otherwise each `Checkpoint` has
            an instance, which sees all of its saves and restores, and `keepstep.save` creates an
            instance for each call.
    """

    per_manager: ClassVar[bool] = False

    def inspect(self, capture: ReadOnlyCapture) -> None:
        """Collect findings about the objects of a save, and keep no strong reference to them."""

    def report(self) -> None:
        """Warn about the findings that `inspect` has collected."""

    def after_restore(self, summary: RestoreSummary) -> None:
        """Warn about a finished restore. It is called only if the `Checkpoint` has a manager."""
