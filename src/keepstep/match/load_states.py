"""Calls `set_state` on objects, and rolls all of them back if one call fails."""

from keepstep.graph import registry
from keepstep.graph.adapter import IncompatibleKeys, RandomGenerator, RunsUserCodeLater
from keepstep.graph.copies import Backup
from keepstep.graph.digest import digest
from keepstep.manifest import paths
from keepstep.match import suggest
from keepstep.match.plan import MALFORMED, Load, make
from keepstep.runtime.errors import CorruptError, MismatchError, PartialRestoreError, listed


class StateLoader:
    """Makes the `set_state` calls of one restore.

    The constructor copies every object's old state for a rollback, because a state often shares
    memory with its object, and loading overwrites that memory.
    """

    def __init__(self, loads: list[Load]) -> None:
        self._loads = sorted(loads, key=lambda load: isinstance(load.adapter, RandomGenerator))
        self._backups = list(map(_back_up, self._loads))
        self._begun = 0

    def run(self, partial_ok: bool) -> IncompatibleKeys:
        """Load all states, or roll back and raise if one fails.

        Return the keys that the objects reported as missing or unused. Such keys are an error
        unless `partial_ok` is true.
        """
        incompatible = IncompatibleKeys([], [])
        for load in self._loads:
            try:
                self._begun += 1
                left = load.adapter.set_state(load.obj, make(load.state))
                if isinstance(left, IncompatibleKeys) and any(left):
                    _check_keys(load, left, incompatible, partial_ok)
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
        rngs = [load.obj for load in self._loads if isinstance(load.adapter, RandomGenerator)]
        for load in self._loads:
            if isinstance(load.adapter, RunsUserCodeLater):
                load.adapter.protect_rngs(load.obj, rngs)
        return incompatible

    def roll_back(self, cause: BaseException) -> None:
        """Load the old states again. Raise `PartialRestoreError` if that fails for any object."""
        begun = list(zip(self._loads, self._backups, strict=True))[: self._begun]
        stuck = [load.path for load, backup in reversed(begun) if not _roll_back(load, backup)]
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


def _roll_back(load: Load, backup: Backup) -> bool:
    """Load one object's old state, and return whether the object now has it."""
    try:
        load.adapter.set_state(load.obj, backup.state())
    except Exception:
        # An object that refuses every state may still have its old one.
        return backup.complete and _has_state(load, backup)
    return backup.complete


def _has_state(load: Load, backup: Backup) -> bool:
    try:
        return digest(load.adapter.get_state(load.obj)) == digest(backup.state())
    except Exception:
        return False


def _check_keys(
    load: Load, left: IncompatibleKeys, total: IncompatibleKeys, partial_ok: bool
) -> None:
    """Raise if a module's missing or unused keys are an error, else add them to `total`."""
    path = load.path
    missing, unused = ([paths.join(path, name) for name in names] for names in left[:2])
    if load.is_model and left.took_nothing and unused:
        advice = suggest.remedies(dict.fromkeys(missing, ""), dict.fromkeys(unused, "")).lines
        raise MismatchError(
            f"Nothing in {path or 'the root'} was saved, and it has no use for {listed(unused)}, "
            f"so a name is probably wrong. {' '.join(advice)} If it is meant to start from "
            "scratch, pass it as keep_live=."
        )
    if not partial_ok:
        raise MismatchError(
            f"{path or 'The root'} loads its own state dict, and the saved one does not fit. "
            f"Not saved: {listed(missing) or 'nothing'}. Not used: {listed(unused) or 'nothing'}. "
            "Pass rename= for what has moved, or partial=True to restore the rest."
        )
    total.missing.extend(missing)
    total.unused.extend(unused)
