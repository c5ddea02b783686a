"""Incremental saves, which link the previous checkpoint's files that have not changed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

from keepstep.formats.native import names, reader
from keepstep.formats.native.data_files import FileChunks, Region
from keepstep.formats.native.extents import OwnArrays
from keepstep.formats.native.index_lookup import IndexLookup
from keepstep.formats.native.layout import Layout
from keepstep.formats.native.linking import Link, link_intact
from keepstep.formats.open_checkpoint import OpenCheckpoint
from keepstep.formats.write_plan import LinkCheck, VerifiedLinks
from keepstep.manifest import ranks
from keepstep.manifest.codec import checksum
from keepstep.manifest.schema import Body
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import KeepstepError
from keepstep.storage.store import Store
from keepstep.storage.write_pipeline import FileJob

# A linked file is verified again after this many saves, in case it has been damaged.
_VERIFY_AFTER_SAVES = 100


class Baseline:
    """The previous checkpoint that an incremental save compares itself with, if there is one."""

    def __init__(
        self, store: Store, path: str | None, verified: VerifiedLinks, rendezvous: Rendezvous
    ) -> None:
        self._rank, self._world_size = rendezvous.rank, rendezvous.size
        self.store, self.path, self._verified = store, path, verified
        self._checks: dict[str, LinkCheck] = {}
        self._layout = verified.layout if isinstance(verified.layout, Layout) else Layout()
        self._previous: OpenCheckpoint | None = None

    def regroup(self, own: OwnArrays, body: Body) -> list[FileChunks]:
        """Assign the arrays to files, so that unchanged files can be linked now and later."""
        previous = self._previous = self._open(own.places)
        repeated = None if previous is None else self._repeated(own, previous)
        self._layout = repeated or self._layout.following(own, body, previous, self._world_size)
        return self._layout.filled(own)

    def link(
        self, store: Store, outputs: list[FileJob], scan: Callable[[int], dict[int, int]]
    ) -> dict[int, dict[int, int]]:
        """Link the regrouped files that the previous checkpoint has, and set their checksums.

        Returns, for the position of each linked file, which of its tensors are not finite. Unless
        an earlier save has recorded that, `scan` is called with the position to find out.
        """
        if (previous := self._previous) is None:
            return {}
        earlier = self._verified.by_save.get(previous.head.save_id, {})
        links, checks = {}, {}
        for position, file in enumerate(self._layout.kept):
            source, output = previous.sources[file.number], outputs[position]
            # The file must also name and order its tensors as the new one would.
            if checksum(output.header) == source.header_checksum:
                check = earlier.get(store.split(source.path)[1])
                if check is not None and check.saves_since < _VERIFY_AFTER_SAVES:
                    checks[position] = check
                verified = checks[position].verified if position in checks else None
                links[position] = Link(file.number, store, output.path, verified)
        remedy = "This save writes the file's arrays again instead of linking it."
        made, not_finite = link_intact(previous, links.values(), remedy), {}
        for position, link in links.items():
            if (verified := made.get(link.path)) is not None:
                is_known = verified is link.verified
                check = checks[position] if is_known else LinkCheck(verified, 0, scan(position))
                name = store.split(link.path)[1]
                self._checks[name] = replace(check, saves_since=check.saves_since + 1)
                outputs[position].checksums = self._layout.kept[position].checksums
                not_finite[position] = check.not_finite
        return not_finite

    def close(self) -> None:
        """Close the previous checkpoint."""
        if self._previous is not None:
            self._previous.close()
            self._previous = None

    def trust(self, save_id: str) -> None:
        """Record that the save has committed, so that the next one can build on what it found."""
        self._verified.by_save, self._verified.layout = {save_id: self._checks}, self._layout

    def _repeated(self, own: OwnArrays, previous: OpenCheckpoint) -> Layout | None:
        """Return the last layout, if `previous` was written with it and it still applies."""
        if (save_id := previous.head.save_id) not in self._verified.by_save:
            return None
        there = {self.store.split(file.path)[1]: at for at, file in enumerate(previous.sources)}
        ours = [names.data(save_id, at, self._rank) for at in range(len(self._layout.files))]
        if not all(map(there.__contains__, ours)):
            return None
        return self._layout.repeated(own, previous, [there[name] for name in ours])

    def _open(self, places: Sequence[Region]) -> OpenCheckpoint | None:
        """Open the files on this disk that may hold earlier versions of `places`.

        If the hosts share no file system, the folder has only the files that its own ranks wrote.
        """
        if not self.path:
            return None
        try:
            _, head, body = reader.read_manifest(self.store, self.path)
            chosen = set(self.store.names(self.path))
            if body.index is not None:
                chosen &= {names.table(head.save_id, self._rank), *_tables_with(body, places)}
            return reader.open_part(self.store, self.path, head, body, chosen, to_link=True)
        except (KeepstepError, FileNotFoundError):
            return None  # Everything is then written, which is always correct.


def _tables_with(body: Body, places: Sequence[Region]) -> set[str]:
    """Return the names of the chunk tables that hold any part of `places` in an earlier save.

    An array that differed between ranks is left out, since only this rank's version is of use.
    """
    lookup, by_key = IndexLookup(body), defaultdict(list)
    for array, info in enumerate(body.arrays):
        by_key[ranks.base_key(info.key), info.shape].append(array)
    tables: set[int] = set()
    for place in places:
        if len(found := by_key[place.info.key, place.info.shape]) == 1:
            tables.update(lookup.tables_with(found[0], place.box))
    return {body.more_tables[table].name for table in tables}
