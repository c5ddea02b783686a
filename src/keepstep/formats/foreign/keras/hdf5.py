"""The datasets of an HDF5 file. h5py finds them, and most are then read where they lie."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from keepstep.errors import KeepstepError, UnsupportedError, require
from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import streams, trees
from keepstep.formats.foreign.origins import Extent, ForeignIndex, Origin
from keepstep.formats.foreign.streams import Stretch
from keepstep.manifest import dtypes, validate
from keepstep.manifest.schema import MAX_DEPTH, UNREADABLE, ArrayInfo, Atom, Entry

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Deflate cannot pack more than this many bytes into one.
_BEST_RATIO = 1032

_Keys = tuple[str, ...]


def leaves(
    found: ForeignIndex, source: int, offset: int, size: int
) -> tuple[str, list[tuple[trees.Keys, Entry]]]:
    """Add the datasets in a stretch of one of the sources. Returns their layout, and their paths.

    In the older layout, they are in the order that Keras goes by.
    """
    whole = found.sources[source].file
    assert whole is not None
    file = Stretch(whole, offset, size)
    with _opened(file) as top:
        is_older = (
            "layer_names" in top.attrs or "layer_names0" in top.attrs or "model_weights" in top
        )
        walk = _Walk(found, source, file)
        listed = list(walk.datasets(top, ()))
        return "keras.h5" if is_older else "keras", [
            (keys, walk.add(one, keys)) for keys, one in listed
        ]


@contextlib.contextmanager
def _opened(file: Stretch) -> Iterator[Any]:
    h5py = require("h5py", "formats")
    try:
        with h5py.File(streams.as_stream(file), "r") as top:
            yield top
    except KeepstepError:
        raise
    except (OSError, LookupError, RuntimeError, TypeError, ValueError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if "truncated file" in str(error):
            raise EOFError from None
        raise MalformedError(f"it is no sound HDF5 file ({str(error)[:200]})") from None


class _Walk:
    def __init__(self, found: ForeignIndex, source: int, file: Stretch) -> None:
        self._found, self._source, self._file = found, source, file
        self._h5py = require("h5py", "formats")
        self._seen: set[object] = set()

    def datasets(self, group: Any, keys: _Keys) -> Iterator[tuple[_Keys, Any]]:
        if group.id in self._seen or len(keys) > MAX_DEPTH // 2:
            raise UnsupportedError("its groups are linked to each other, or nested too deeply")
        self._seen.add(group.id)
        if (weights := _listed(group, "weight_names")) is not None:
            # Such a name has slashes, and only this list has the order.
            yield from (((*keys, name), self._child(group, name)) for name in weights)
            return
        layers = _listed(group, "layer_names") or []
        names = set(group)
        if not all(isinstance(name, str) for name in names):  # h5py then gives bytes.
            raise MalformedError(f"a name under {trees.spelled(keys)!r} is not UTF-8")
        # Numbers are listed as texts are, with 10 before 2.
        others = sorted(names - set(layers), key=lambda name: (len(name) * name.isdecimal(), name))
        for name in (*layers, *others):
            child = self._child(group, name)
            if isinstance(child, self._h5py.Group):
                yield from self.datasets(child, (*keys, name))
            elif isinstance(child, self._h5py.Dataset):
                yield (*keys, name), child

    def add(self, dataset: Any, keys: _Keys) -> Entry:
        path, handle = trees.spelled(keys), dataset.id
        if not isinstance(dataset, self._h5py.Dataset):
            raise MalformedError(f"{path!r} is listed as a weight, and is no dataset")
        dtype, shape, layout = handle.dtype, handle.shape, handle.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == self._h5py.h5d.VIRTUAL:
            raise UnsupportedError(f"{path!r} has its values in another file")
        is_bfloat = dtype == "V2" and _text(dataset.attrs.get("dtype", "")) == "bfloat16"
        name = "bfloat16" if is_bfloat else dtypes.name_of(dtype)
        if name is None or shape is None:
            return Atom(UNREADABLE, f"{self._file.path} holds at {path!r} a dataset of {dtype}")
        info = ArrayInfo(path, name, shape, "numpy")
        size, offset = validate.checked_size(info), handle.get_offset()
        origin: Origin = partial(_decode, self._file, dataset.name, name)
        if offset is not None and dtype == dtype.newbyteorder("<"):
            if offset + size > self._file.size or handle.get_storage_size() != size:
                raise MalformedError(f"{path!r} does not have the size of its shape")
            origin = [Extent(self._source, self._file.offset + offset)]
        elif size > _BEST_RATIO * self._file.size:
            raise MalformedError(f"{path!r} is larger than the file can hold")
        return self._found.add(info, origin)

    def _child(self, group: Any, name: str) -> Any:
        for part in name.split("/"):
            if not isinstance(group, self._h5py.Group):
                raise MalformedError(f"{name!r} lies under something that is no group")
            if group.id.links.get_info(part.encode()).type != self._h5py.h5l.TYPE_HARD:
                raise UnsupportedError(f"{name!r} is a link, which may lead to another file")
            group = group[part]
        return group


def _listed(group: Any, attribute: str) -> list[str] | None:
    """A list of names. A long one is split over attributes with numbers."""
    held = group.attrs
    if not len(held):
        return None
    if attribute in held:
        return list(map(_text, held[attribute]))
    names: list[str] = []
    for number in range(len(held)):
        if f"{attribute}{number}" in held:
            names += map(_text, held[f"{attribute}{number}"])
    return names or None


def _text(value: object) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _decode(file: Stretch, name: str, dtype: str) -> dtypes.Array:
    with diagnose.reading(file.path), _opened(file) as top:
        array = np.asarray(top[name][...])
    return array.view(dtypes.to_numpy(dtype)) if array.dtype.kind == "V" else array
