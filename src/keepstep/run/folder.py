"""The checkpoints that one manager owns: listing, sweeping, flagging and pruning them."""

import errno
import re
from collections.abc import Sequence

from keepstep.checkpoint import catalog
from keepstep.errors import listed, warn
from keepstep.formats import guests
from keepstep.formats.guests import Guest
from keepstep.formats.native import commit
from keepstep.formats.native.reader import Folder, State
from keepstep.policies import Best, Keep, Saved
from keepstep.storage.store import Store


class RunFolder:
    """The folders called `<name>-<number>` in a directory. Nothing else there is touched."""

    def __init__(self, store: Store, path: str, name: str) -> None:
        if not isinstance(name, str) or not name or re.search(r"[/\\\0]", name):
            raise ValueError(f"checkpoint_name must be a plain file name, not {name!r}.")
        self.store, self.path, self._name = store, path, name
        self._pattern = re.compile(re.escape(name) + "-(-?[0-9]+)")
        self._damaged: dict[tuple[str, str], str] = {}
        self._told_of: set[str] = set()

    def path_of(self, step: int) -> str:
        """Where a step is saved."""
        return self.store.join(self.path, f"{self._name}-{step}")

    def folders(self) -> list[Folder]:
        """Every entry with one of our names."""
        return catalog.folders(self.store, self.path, self._pattern.fullmatch)

    def ordered(self) -> list[Folder]:
        """The checkpoints, damaged ones included, oldest first."""
        return catalog.in_order(self.store, self.folders())

    def sound(self, ordered: list[Folder]) -> list[Folder]:
        """Those that are not known to be damaged."""
        return [f for f in ordered if f.state is State.COMMITTED and not self.fault_of(f)]

    def fault_of(self, folder: Folder) -> str:
        """What is known to be wrong with a checkpoint, if anything."""
        return self._damaged.get((folder.path, folder.save_id), folder.fault)

    def note_damage(self, folder: Folder, fault: str | None) -> None:
        """Remember damage that only reading the data shows, or with `None` that there is none."""
        if fault is None:
            self._damaged.pop((folder.path, folder.save_id), None)
        else:
            self._damaged[folder.path, folder.save_id] = fault

    def next_number(self) -> int:
        """One more than the highest number that is taken."""
        free = (State.UNFINISHED, State.ABSENT)
        return max((self._number(f) for f in self.folders() if f.state not in free), default=0) + 1

    def warn_of_strangers(self) -> None:
        """Before a fresh start, point out what may be another tool's checkpoints of this run."""
        if catalog.is_checkpoint(self.store, self.path):
            raise ValueError(
                f"{self.path} is a checkpoint, not a run folder. Give the manager the folder "
                "above it, or restore it with Checkpoint.restore."
            )
        alike = catalog.folders(self.store, self.path, self._pattern.match)
        others = [f for f in alike if f.state is State.FOREIGN or isinstance(f, Guest)]
        if strangers := [self.store.split(f.path)[1] for f in others]:
            warn(f"Starting afresh, though {self.path} has {listed(strangers)}: not keepstep's.")

    def saved(self, folders: list[Folder]) -> list[Saved]:
        """Checkpoints as policies see them."""
        return [
            Saved(self._number(f), f.head.time, {k: float(v) for k, v in f.head.metrics.items()})
            for f in folders
            if f.head is not None
        ]

    def check_free(self, path: str, format: str) -> None:
        """Refuse to save where that would reach into another run, or replace another tool's."""
        if self.store.is_alias(path):
            cause = "Not saving through a link, which may lead into another run. Remove it"
            raise FileExistsError(errno.EEXIST, cause, path)
        if format != "keepstep" and any(f.path == path for f in self._strangers()):
            cause = "Not saving over a checkpoint that TensorFlow wrote. Save a later step"
            raise FileExistsError(errno.EEXIST, cause, path)

    def _strangers(self) -> list[Folder]:
        return [f for f in self.folders() if guests.is_strangers(f) and f.head is not None]

    def sweep(self) -> list[Folder]:
        """Remove what dead writers left, and flag damage. Returns the sound native ones."""
        found = self.folders()
        for folder in found:
            if isinstance(folder, Guest) or self.store.is_alias(folder.path):
                continue
            with commit.litter_warning(folder.path):
                if folder.littered or folder.state is State.UNFINISHED:
                    commit.tidy(self.store, folder.path)
                if (fault := self.fault_of(folder)) and not folder.flagged:
                    commit.flag(self.store, folder, fault)
                    if (folder.path, folder.save_id) not in self._damaged:
                        warn(f"Flagged {folder.path}. {fault}")
        return [f for f in self.sound(catalog.in_order(self.store, found)) if type(f) is Folder]

    def prune(self, max_to_keep: int | None, keep: Sequence[Keep], just_saved: str) -> None:
        """Delete the oldest checkpoints that no policy spares, and never another tool's."""
        if max_to_keep is None:
            return
        with commit.litter_warning(self.path):
            sound = [f for f in self.sound(self.ordered()) if not guests.is_strangers(f)]
            saved = self.saved(sound)
            spared = {index for policy in keep for index in policy.spare(saved)}
            for index, folder in enumerate(sound[:-max_to_keep]):
                if index in spared or folder.path == just_saved or self.store.is_alias(folder.path):
                    continue
                self._check_metric_names(keep, saved)
                with commit.litter_warning(folder.path):
                    if isinstance(folder, Guest):
                        guests.delete(self.store, folder)
                    else:
                        commit.delete(self.store, folder)

    def _check_metric_names(self, keep: Sequence[Keep], saved: list[Saved]) -> None:
        known = sorted({name for one in saved for name in one.metrics})
        for policy in keep:
            if isinstance(policy, Best) and policy.metric not in (*known, *self._told_of):
                self._told_of.add(policy.metric)
                warn(
                    f"Pruning {self.path} with none kept as best: no save has the metric "
                    f"{policy.metric!r}. The saved metrics are: {listed(known) or 'none'}."
                )

    def _number(self, folder: Folder) -> int:
        name = self.store.split(folder.path)[1]
        found = self._pattern.fullmatch(name)
        return int(found[1]) if found else guests.number_of(name) or 0
