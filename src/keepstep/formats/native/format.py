"""The `Format` implementation for keepstep's native format."""

from collections.abc import Mapping
from functools import partial

from keepstep.formats import chunking
from keepstep.formats.entries import NATIVE, EntryState, RunEntry
from keepstep.formats.format import Detected, Format
from keepstep.formats.native import commit, data_files, folders, names, rank_plan, reader
from keepstep.formats.native.writer import NativePlan
from keepstep.manifest import validate
from keepstep.manifest.payload import Payload
from keepstep.manifest.schema import Body, Head
from keepstep.ranks.rendezvous import Rendezvous
from keepstep.runtime.errors import CorruptError, printable
from keepstep.storage.store import Store


class NativeFormat(Format):
    """A folder with a manifest and safetensors files."""

    name = title = NATIVE
    folder_markers = (names.MANIFEST,)
    writable = keeps_runs = native = True

    def detect_path(self, store: Store, path: str) -> Detected | None:
        entry = folders.inspect(store, path)
        if entry.head is not None:
            return Detected(self.name, path, partial(reader.open_checkpoint, store, path))
        if entry.state is EntryState.DAMAGED:
            raise CorruptError(entry.error)
        return None

    def detect_member(self, store: Store, path: str) -> Detected | None:
        folder, name = store.split(path)
        if name == names.MANIFEST or names.by_save([name]):
            return self.detect_path(store, folder)
        return None

    def inspect(self, store: Store, path: str) -> RunEntry:
        return folders.inspect(store, path)

    def names_with_header(self, entries: Mapping[str, bool]) -> list[str]:
        return [name for name, may_be_folder in entries.items() if may_be_folder]

    def has_head(self, store: Store, path: str) -> bool:
        return store.exists(store.join(path, names.MANIFEST))

    def read_head(self, store: Store, path: str) -> Head | None:
        try:
            return reader.read_head(store, path)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def remove_leftovers(self, store: Store, entry: RunEntry) -> None:
        if entry.has_leftovers or entry.state is EntryState.UNFINISHED:
            commit.remove_leftovers(store, entry.path)

    def flag(self, store: Store, entry: RunEntry, error: str) -> bool:
        commit.flag(store, entry, error)
        return True

    def has_rival(self, store: Store, path: str, save_id: str) -> bool:
        return commit.has_rival(store, path, save_id)

    def delete(self, store: Store, entry: RunEntry) -> bool:
        return commit.delete(store, entry)

    def check_target(self, store: Store, path: str) -> None:
        commit.check_target(store, path)

    def plan(
        self, body: Body, payloads: list[Payload], rendezvous: Rendezvous, name: str
    ) -> NativePlan:
        validate.refuse_unreadable(body.arrays)
        if rendezvous.size > 1:
            return rank_plan.plan(body, payloads, rendezvous, f"saving {printable(name)}")
        chunking.refuse_partly_held(body.arrays, payloads)
        sizes = chunking.sizes_of(body.arrays, payloads)
        # Always write a data file, so that a lost manifest can be detected.
        files = data_files.split(range(len(sizes)), body.arrays, sizes) or [[]]
        return NativePlan(body=body, arrays=body.arrays, sizes=sizes, files=files)


FORMAT = NativeFormat()
