"""Reads the folders of `torch.distributed.checkpoint`, saved at any world size.

`.metadata` is a pickle that gives the location of each shard and each non-tensor value. Each of
those is a complete `torch.save` archive, embedded in one rank's file.
"""

import io
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import origins, source_files, tree_nodes
from keepstep.formats.foreign.file_streams import FileSlice
from keepstep.formats.foreign.foreign_checkpoint import ForeignCheckpoint
from keepstep.formats.foreign.origins import ForeignIndex, LazyOrigin, Origin
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Instance, Parser
from keepstep.formats.foreign.pickles.to_graph import MALFORMED
from keepstep.formats.foreign.torch_save import reader as torch_reader
from keepstep.formats.foreign.torch_save.archive_file import Archive, open_archive
from keepstep.formats.foreign.torch_save.tensor_records import numbers
from keepstep.formats.format import Detected, Format
from keepstep.formats.open_checkpoint import OpenFile
from keepstep.manifest import boxes, dotted, dtypes, validate
from keepstep.manifest.schema import CODE, ArrayInfo, ArrayRef, Box, Entry, Shape, is_unreadable
from keepstep.runtime.errors import KeepstepError, NotFoundError, UnsupportedError
from keepstep.storage.remote import LazyFile
from keepstep.storage.store import Store, read_range

NAME, INDEX, DATA = "dcp", ".metadata", ".distcp"
# Megatron keeps what is not sharded, such as the iteration and the scheduler, in this file.
_COMMON, _COMMON_KEY = "common.pt", "common_pt"
# If a checkpoint has more files than this, each is opened only when it is first read.
_MOST_OPEN = 128
# A broadcast shard, which repeats its elements, may be this many bytes larger than its archive.
_MOST_REPEATED = 256 << 20


class DcpFormat(Format):
    """A folder with `.metadata`, and files that end in `.distcp`."""

    name, title = NAME, "torch.distributed.checkpoint"

    def detect_member(self, store: Store, path: str) -> Detected | None:
        folder, name = store.split(path)
        if name == INDEX or name.endswith(DATA):
            return self.detect_folder(store, folder, store.names(folder))
        return None

    def detect_folder(self, store: Store, folder: str, names: list[str]) -> Detected | None:
        if INDEX not in names:
            return None
        files = [store.join(folder, name) for name in (INDEX, _COMMON) if name in names]
        found = source_files.detected(NAME, store, folder, files, partial(_read, store))
        return found._replace(is_step=True)

    def explain_folder(self, store: Store, folder: str, names: list[str]) -> None:
        if any(name.endswith(INDEX) for name in names):
            raise diagnose.unreadable(folder, "each rank has saved by itself, with its own index")
        if any(name.endswith(DATA) for name in names):
            raise NotFoundError(
                f"{folder} lacks {INDEX}, which torch.distributed.checkpoint writes last. Its save "
                "did not finish, or a copy has left hidden files out."
            )


FORMAT = DcpFormat()


class _Range(NamedTuple):
    """The byte range of a rank's file that holds one shard or one non-tensor value."""

    file: str
    offset: int
    size: int


@dataclass
class _Item:
    """One value of the saved state dict, and where its data is.

    For a tensor, `shards` has the box and the byte range of each shard. For any other value, `info`
    is `None` and `shards` has a single byte range.
    """

    keys: tree_nodes.Keys
    info: ArrayInfo | None
    shards: list[tuple[Box, _Range]]


def _read(store: Store, folder: str, found: ForeignIndex) -> ForeignCheckpoint:
    index, has_common = found.sources[0], len(found.sources) > 1
    assert index.file is not None
    common, is_checked = _add_common(found) if has_common else (None, True)
    with diagnose.reading(index.path):
        if cause := diagnose.describe_wrong_content(diagnose.start_of(index.file)):
            raise MalformedError(cause)
        pickled = read_range(index.file, 0, index.file.size)
        try:
            items = _items(Parser(io.BytesIO(pickled), len(pickled)).parse())
        except KeepstepError:
            raise
        except (*MALFORMED, plain.UnknownError) as error:
            raise MalformedError(f"it is not an index of shards ({error!r})") from None
        files = _Files(store, found, [place for item in items for _, place in item.shards])
        leaves = [(item.keys, files.entry(item)) for item in items]
        if has_common:
            leaves.append(((_COMMON_KEY,), common))
        first = len(found.body.nodes)
        found.body.root = tree_nodes.unflatten(found.body.nodes, leaves)
    for node in range(first, len(found.body.nodes)):
        dotted.nest(found.body.nodes, node)
    return ForeignCheckpoint(folder, NAME, found, checksummed=is_checked and files.has_checksums())


def _add_common(found: ForeignIndex) -> tuple[Entry, bool]:
    """Add Megatron's `common.pt` to the graph. Return its entry, and whether it has checksums."""
    source = found.sources[1]
    assert source.file is not None
    with diagnose.reading(source.path):
        archive = open_archive(source.file)
        entry = torch_reader.add(found, archive, 1, _COMMON_KEY)
    # Its arguments always hold enums and functions, which must not keep the weights from loading.
    for node in found.body.nodes:
        node.values = [CODE if is_unreadable(value) else value for value in node.values]
    return entry, archive.checksummed


def _items(metadata: Instance) -> list[_Item]:
    """List the saved values that the parsed `.metadata` pickle describes."""
    fields = plain.attributes(metadata)
    ranges: dict[tuple[str, Shape | None], _Range] = {}
    for key, place in plain.pairs(fields["storage_data"]):
        key, place = plain.attributes(key), plain.attributes(place)
        if place.get("transform_descriptors"):
            raise UnsupportedError("its shards are compressed, or transformed in another way")
        start = None if key.get("offset") is None else numbers(key["offset"])
        ranges[_text(key["fqn"]), start] = _Range(
            _text(place["relative_path"]), *numbers((place["offset"], place["length"]))
        )
    nested = fields.get("planner_data")
    keys_of = dict(map(plain.value, plain.pairs(nested))) if type(nested) is Instance else {}
    items = []
    for name, described in plain.pairs(fields["state_dict_metadata"]):
        keys = keys_of.get(_text(name), (name,))
        if not all(type(key) in (str, int) for key in keys):
            raise TypeError(f"the path of {name!r} is not of names and positions")
        if described.name.endswith(".BytesStorageMetadata"):
            items.append(_Item(keys, None, [(Box((), ()), ranges[name, None])]))
        else:
            info, places = _tensor(tree_nodes.spelled(keys), plain.attributes(described))
            items.append(_Item(keys, info, [(box, ranges[name, box.start]) for box in places]))
    return items


def _tensor(path: str, fields: dict[str, Any]) -> tuple[ArrayInfo, list[Box]]:
    """Return a tensor's info and the boxes of its shards, which must cover it exactly."""
    properties = fields["properties"]
    is_packed = type(properties.state) is tuple
    dtype = properties.state[0] if is_packed else plain.attributes(properties)["dtype"]
    info = ArrayInfo(path, dtype.name.removeprefix("torch."), numbers(fields["size"]), "torch")
    if dtypes.find(info.dtype) is None:
        raise UnsupportedError(f"{path!r} has the dtype {info.dtype}, which keepstep lacks")
    size, chunks = validate.checked_size(info), map(plain.attributes, fields["chunks"])
    places = [Box(numbers(chunk["offsets"]), numbers(chunk["sizes"])) for chunk in chunks]
    places = [box for box in places if size and 0 not in box.shape]
    if size and not (
        all(boxes.inside(b, info.shape) for b in places) and boxes.tile(places, info.shape)
    ):
        raise MalformedError(f"the shards of {path!r} do not make up its shape")
    return info, places


def _text(value: object) -> str:
    if type(value) is not str:
        raise TypeError("a name is not a string")
    value.encode()
    return value


class _Files:
    """The ranks' data files. Creating this object adds them to the index's `sources`."""

    def __init__(self, store: Store, found: ForeignIndex, ranges: list[_Range]) -> None:
        self._found, self._first = found, ranges[:1]
        ends: dict[str, int] = {}
        for name, offset, size in ranges:
            ends[name] = max(ends.get(name, 0), offset + size)
        self._sources = {name: len(found.sources) + at for at, name in enumerate(ends)}
        for name, end in ends.items():
            path = source_files.beside(store, found.sources[0].path, name)
            open_now = partial(source_files.open_needed, store, path)
            file = open_now() if len(ends) <= _MOST_OPEN else LazyFile(path, end, open_now)
            found.sources.append(OpenFile(path, file))
            if file.size < end:
                raise diagnose.damaged(path, diagnose.wrong_size(file, end))

    def has_checksums(self) -> bool:
        """Return whether the shards have checksums.

        Only the first shard is inspected, since PyTorch enables checksums for a whole process.
        """
        return all(self._archive(place).checksummed for place in self._first)

    def entry(self, item: _Item) -> Entry:
        """Add an item to the graph. A non-tensor value is read now, and a tensor only on demand."""
        if item.info is None:
            place, own = item.shards[0][1], ForeignIndex()
            with diagnose.reading(self._path(place)):
                entry = torch_reader.add(own, self._archive(place), 0, "")
            # These origins already refer to our sources, so cancel the shift that `absorb` applies.
            back = -len(self._found.sources)
            own.origins = [
                origins.shifted(self._in_file(o, place), files=back) for o in own.origins
            ]
            return self._found.absorb(own, entry, tree_nodes.spelled(item.keys))
        size = dtypes.get(item.info.dtype).size
        if any(prod(box.shape) * size > place.size + _MOST_REPEATED for box, place in item.shards):
            raise MalformedError(f"{item.info.key!r} is larger than its file can hold")
        find = partial(self._origin, item.info, item.shards, boxes.whole(item.info.shape))
        find_part = partial(self._part, item.info, item.shards)
        return self._found.add(item.info, LazyOrigin(find, find_part))

    def _path(self, place: _Range) -> str:
        return self._found.sources[self._sources[place.file]].path

    def _archive(self, place: _Range) -> Archive:
        file = self._found.sources[self._sources[place.file]].file
        assert file is not None
        with diagnose.reading(file.path):
            if diagnose.start_of(file)[8:10] == b'{"':
                raise UnsupportedError("its shards were written as safetensors")
            return open_archive(FileSlice(file, place.offset, place.size))

    def _in_file(self, origin: Origin | LazyOrigin, place: _Range) -> Origin:
        """Convert an origin within the archive at `place` to an origin within the rank's file."""
        assert not isinstance(origin, LazyOrigin)
        return origins.shifted(origin, files=self._sources[place.file], offset=place.offset)

    def _origin(self, info: ArrayInfo, shards: list[tuple[Box, _Range]], wanted: Box) -> Origin:
        """Return the origin of the box `wanted`: byte ranges, or a function that assembles it.

        Only the shards that overlap the box are opened.
        """
        parts = [
            (box, self._shard(info, box, place))
            for box, place in shards
            if boxes.overlap(box, wanted)
        ]
        extents = [
            origin[0]._replace(box=None if box == wanted else boxes.within(box, wanted))
            for box, origin in parts
            if isinstance(origin, list)
        ]
        if len(extents) == len(parts):
            return extents
        return partial(self._put_together, info, parts, wanted)

    def _part(self, info: ArrayInfo, shards: list[tuple[Box, _Range]], box: Box) -> Origin | None:
        """Return the origin of a box, or `None` if all shards have to be read for it."""
        needs_all = all(boxes.overlap(held, box) for held, _ in shards)
        return None if needs_all else self._origin(info, shards, box)

    def _shard(self, info: ArrayInfo, box: Box, place: _Range) -> Origin:
        """Parse one shard's archive, check its dtype and shape, and return the shard's origin."""
        own = ForeignIndex()
        with diagnose.reading(self._path(place)):
            entry = torch_reader.add(own, self._archive(place), 0, info.key)
            held = own.body.arrays[0] if type(entry) is ArrayRef else None
            if held is None or (held.dtype, held.shape) != (info.dtype, box.shape):
                raise MalformedError(f"a shard of {info.key!r} is not what {INDEX} says")
        return self._in_file(own.origins[0], place)

    def _put_together(
        self, info: ArrayInfo, parts: list[tuple[Box, Origin]], wanted: Box
    ) -> dtypes.Array:
        """Assemble a box in memory, for when a shard is not stored contiguously in C order."""
        whole = dtypes.empty(info.dtype, wanted.shape)
        for box, origin in parts:
            own = ForeignIndex()
            own.sources = self._found.sources
            own.add(ArrayInfo(info.key, info.dtype, box.shape, info.origin), origin)
            shard = ForeignCheckpoint("", NAME, own, checksummed=True)
            boxes.copy_overlap(
                dtypes.bytes_of(whole), wanted, box, dtypes.bytes_of(shard.read_array(0))
            )
        return whole
