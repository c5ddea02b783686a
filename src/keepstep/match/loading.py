"""Handing opaque objects their saved state, and giving them the old one back if that fails."""

from keepstep.graph import registry
from keepstep.graph.adapter import IncompatibleKeys, RandomGenerator
from keepstep.graph.copies import Backup
from keepstep.graph.digest import digest
from keepstep.manifest import paths
from keepstep.match import suggest
from keepstep.match.plan import MALFORMED, Load, make
from keepstep.runtime.errors import CorruptError, MismatchError, PartialRestoreError, listed


class Loading:
    """The `set_state` calls of one restore. Making this backs up every object's state.

    A state often shares memory with its object, which loading overwrites. Hence the backups.
    """

    def __init__(self, loads: list[Load]) -> None:
        self._loads = sorted(loads, key=lambda load: isinstance(load.adapter, RandomGenerator))
        self._backups = list(map(_back_up, self._loads))
        self._begun = 0

    def run(self, partial_ok: bool) -> IncompatibleKeys:
        """Load all or none, and return what the objects lacked or had no use for."""
        leftovers = IncompatibleKeys([], [])
        for load in self._loads:
            try:
                self._begun += 1
                left = load.adapter.set_state(load.obj, make(load.state))
                if isinstance(left, IncompatibleKeys) and any(left):
                    _note_leftovers(load, left, leftovers, partial_ok)
            except BaseException as error:
                self.roll_back(error)
                malformed = isinstance(error, MALFORMED) and not registry.is_out_of_memory(error)
                # A `CorruptError` from the object must not pass for damage to this checkpoint.
                is_refusal = (load.adapter.name and malformed) or isinstance(error, CorruptError)
                if is_refusal and not isinstance(error, MismatchError):
                    raise MismatchError(
                        f"The object at {load.path!r} refused its saved state ({error!r}). Nothing "
                        "has changed. Build it as the run did, or pass its path as keep_live=."
                    ) from error
                where = load.path or "the root"
                error.add_note(f"keepstep was restoring {where!r}. Nothing changed.")
                raise
        return leftovers

    def roll_back(self, cause: BaseException) -> None:
        """Give the objects their old states, or raise `PartialRestoreError` to name the rest."""
        begun = list(zip(self._loads, self._backups, strict=True))[: self._begun]
        stuck = [load.path for load, backup in reversed(begun) if not _put_back(load, backup)]
        if stuck:
            raise PartialRestoreError(
                f"Restoring {begun[-1][0].path!r} failed ({cause!r}), and the old state could not "
                f"be put back into {listed(stuck)}. Nothing else has changed. Build those objects "
                "again."
            ) from cause


def _back_up(load: Load) -> Backup:
    try:
        return Backup(load.old)
    except Exception as error:
        where = load.path or "the root"
        error.add_note(f"keepstep was copying {where!r}, to be able to roll back. Nothing changed.")
        raise


def _put_back(load: Load, backup: Backup) -> bool:
    """Whether an object has its old state again."""
    try:
        load.adapter.set_state(load.obj, backup.state())
    except Exception:
        # One that refuses every state may at least have kept the one that it had.
        return backup.complete and _has_state(load, backup)
    return backup.complete


def _has_state(load: Load, backup: Backup) -> bool:
    try:
        return digest(load.adapter.get_state(load.obj)) == digest(backup.state())
    except Exception:
        return False


def _note_leftovers(
    load: Load, left: IncompatibleKeys, total: IncompatibleKeys, partial_ok: bool
) -> None:
    path = load.path
    missing, unused = ([paths.join(path, name) for name in names] for names in left[:2])
    if load.is_model and left.took_nothing and unused:
        advice = suggest.remedies(dict.fromkeys(missing, ""), dict.fromkeys(unused, "")).lines
        raise MismatchError(
            f"Nothing in {path or 'the root'} was saved, and it has no use for {listed(unused)}, "
            f"so a name is probably wrong. {' '.join(advice)} If it is meant to start afresh, "
            "pass it as keep_live=."
        )
    if not partial_ok:
        raise MismatchError(
            f"{path or 'The root'} loads its own state dict, and the saved one does not fit. "
            f"Not saved: {listed(missing) or 'nothing'}. Not used: {listed(unused) or 'nothing'}. "
            "Pass rename= for what has moved, or partial=True to restore the rest."
        )
    total.missing.extend(missing)
    total.unused.extend(unused)
