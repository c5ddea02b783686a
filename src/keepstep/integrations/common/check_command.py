"""What a trainer needs while `keepstep check` runs its script, which must leave the run alone."""

import os
import tempfile

from keepstep.proof import trial
from keepstep.storage import redirect


def is_running() -> bool:
    """Return whether this process runs under `keepstep check`."""
    return redirect.scratch_folder() is not None


def resumes() -> bool:
    """Return whether `keepstep check` has started this process to resume from its checkpoint."""
    return (plan := trial.plan()) is not None and plan.resumes


def redirected(path: str | os.PathLike[str]) -> str:
    """Return the scratch location that from now on stands for a place that the script writes to."""
    return redirect.redirected(os.fspath(path), is_written=True)


def is_redirected(path: str | os.PathLike[str]) -> bool:
    """Return whether a path is in a folder that the script saves to, or in its replacement."""
    scratch, place = (
        redirect.scratch_folder(),
        redirect.redirected(os.fspath(path), is_written=False),
    )
    return scratch is not None and place.startswith(scratch)


def lasting_folder(name: str) -> str:
    """Return a scratch folder whose contents the resumed process gets too."""
    return os.path.join(redirect.scratch_folder() or "", redirect.RUNS, name)


def new_folder() -> str:
    """Create an empty scratch folder, for output that no later process reads."""
    return tempfile.mkdtemp(dir=redirect.scratch_folder())
