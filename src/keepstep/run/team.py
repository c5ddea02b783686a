"""What the managers of all ranks have to agree on: when to save, and what the folder holds."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from keepstep import job
from keepstep.formats.native.reader import Folder
from keepstep.options import CheckpointOptions
from keepstep.ranks.rendezvous import Answer, Rendezvous
from keepstep.run.folder import RunFolder

T = TypeVar("T")


class Team:
    """Rank 0 looks at the folder and at the clock for all. One process just does so itself."""

    def __init__(self, run: RunFolder, options: CheckpointOptions | None) -> None:
        self._run, self._options = run, options
        self._told: list[Folder] = []
        if options and options.io_device:
            self.ordered_for_all()

    @property
    def alone(self) -> bool:
        """Whether there are no other ranks."""
        return job.world_of(self._options).size == 1

    def decide(self, label: str, work: Callable[[], T]) -> T:
        """Have rank 0 do something, and give all ranks its result or its error."""
        with self._meet() as rendezvous:
            return rendezvous.decide(label, work)

    def poll(self, due: bool, signal: int | None) -> tuple[bool, int | None]:
        """Whether a save is due by rank 0's reckoning, and a signal that any rank has had."""

        def decide(signals: list[Any]) -> Answer:
            return Answer((due, next(filter(None, signals), None)))

        with self._meet() as rendezvous:
            due, signal = rendezvous.round("deciding whether to save", signal, decide)[0]
        return due, signal

    def ordered(self) -> list[Folder]:
        """The checkpoints. A rank that must not touch storage has them as it was last told."""
        relays = job.relays(job.world_of(self._options).rank, self._options)
        return self._told if relays else self._run.ordered()

    def ordered_for_all(self, rendezvous: Rendezvous | None = None) -> list[Folder]:
        """The checkpoints as rank 0 sees them now. All ranks have to ask."""
        if rendezvous is None:
            with self._meet() as own:
                return self.ordered_for_all(own)
        found = rendezvous.decide("listing a run", self._run.ordered)
        if rendezvous.rank:
            store = self._run.store
            found = self._told = [
                replace(folder, path=store.join(self._run.path, store.split(folder.path)[1]))
                for folder in msgspec.convert(found, list[Folder])
            ]
        return found

    def _meet(self) -> Rendezvous:
        return job.meet(job.world_of(self._options), self._options)
