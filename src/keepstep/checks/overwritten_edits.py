"""The check for an edited setting, such as a learning rate, that a restore has overwritten."""

import re
from collections.abc import Iterable

from keepstep.checks.base import Check, OverwrittenEdit, RestoreSummary
from keepstep.manifest.patterns import generalised
from keepstep.runtime.errors import listed
from keepstep.runtime.warnings import warn

_MAX_SHOWN = 4
# Warnings show only numbers, booleans, `None` and lists of them. Other text may be a secret.
_SAFE_TO_SHOW = re.compile(r"(?:True|False|None|[][, .e\d+-])+")
_SCHEDULE_HINT = (
    " keep_live keeps the schedule's first learning rate. In your own training loop, set the "
    "learning rate after the restore to the new schedule's value at this step."
)


class OverwrittenEditsCheck(Check):
    """Warns if the script starts with an edited setting, and a restore has set it back."""

    def after_restore(self, summary: RestoreSummary) -> None:
        edits = summary.overwritten_edits
        has_schedule = any(edit.path.endswith("/initial_lr") for edit in edits)
        warn_of_edits(edits, summary.source, "the manager", _SCHEDULE_HINT * has_schedule)


def warn_of_edits(
    overwritten: Iterable[OverwrittenEdit], source: str, keyword_of: str, hint: str = ""
) -> None:
    """Warn that restoring `source` has overwritten edits. `keyword_of` takes `harmless=`."""
    edits = {edit.path: edit for edit in overwritten}

    def message(paths: list[str]) -> str:
        return (
            "The script starts with different settings than the run did, and restoring "
            f"{source} has overwritten these edits: "
            f"{listed([_describe(edits[path]) for path in paths], _MAX_SHOWN)}. "
            f"To keep them, pass keep_live={generalised(paths)!r} for one restart. To continue "
            "with the run's values, undo the edits or pass their paths as harmless= to "
            f"{keyword_of}.{hint}"
        )

    warn("overwritten-edit", message, paths=edits)


def _describe(edit: OverwrittenEdit) -> str:
    """An edit's path, with its old and new values if they are safe to show."""
    if not (_SAFE_TO_SHOW.fullmatch(edit.restored) and _SAFE_TO_SHOW.fullmatch(edit.edited)):
        return edit.path
    when = "then" if edit.restored_is_initial else "saved"
    return f"{edit.path} ({_shorten(edit.restored)} {when}, {_shorten(edit.edited)} now)"


def _shorten(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:37]}..."
