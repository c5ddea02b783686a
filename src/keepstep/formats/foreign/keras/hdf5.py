"""Indexes the datasets of an HDF5 file. h5py locates them, and most are then read directly."""

import json
from functools import partial

import msgspec
import numpy as np

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import tree_nodes
from keepstep.formats.foreign.file_streams import FileSlice
from keepstep.formats.foreign.keras.hdf5_process import Hdf5Process
from keepstep.formats.foreign.origins import Extent, ForeignIndex, Origin
from keepstep.manifest import dtypes, validate
from keepstep.manifest.schema import MAX_DEPTH, UNREADABLE, ArrayInfo, Atom, Entry

SIGNATURE = b"\x89HDF\r\n\x1a\n"
# The highest compression ratio that Deflate can reach.
_BEST_RATIO = 1032


class _Dataset(msgspec.Struct):
    """A dataset as h5py reports it. `offset` is set if it is contiguous and uncompressed."""

    keys: tuple[str, ...]
    dtype: str
    is_bfloat: bool
    shape: tuple[int, ...] | None
    offset: int | None
    stored_size: int


class _Listing(msgspec.Struct):
    is_older: bool
    datasets: list[_Dataset]


def leaves(
    process: Hdf5Process, found: ForeignIndex, source: int, offset: int, size: int
) -> tuple[str, list[tuple[tree_nodes.Keys, Entry]]]:
    """Add the datasets of one HDF5 file to `found`.

    The HDF5 file is the `size` bytes at `offset` in `found.sources[source]`, so it may be a member
    of a zip archive.

    Returns the name of the file's layout, and each dataset's keys and entry. In the legacy layout,
    the datasets are in the order in which Keras assigns them to weights.
    """
    whole = found.sources[source].file
    assert whole is not None
    file = FileSlice(whole, offset, size)
    listing = msgspec.convert(json.loads(process.ask(file, depth=MAX_DEPTH // 2)), _Listing)
    return "keras.h5" if listing.is_older else "keras", [
        (dataset.keys, _add(process, found, source, file, dataset)) for dataset in listing.datasets
    ]


def _add(
    process: Hdf5Process, found: ForeignIndex, source: int, file: FileSlice, dataset: _Dataset
) -> Entry:
    path, dtype = tree_nodes.spelled(dataset.keys), np.dtype(dataset.dtype)
    name = "bfloat16" if dataset.is_bfloat else dtypes.name_of(dtype)
    if name is None or dataset.shape is None:
        return Atom(UNREADABLE, f"{file.path} holds at {path!r} a dataset of {dtype}")
    info = ArrayInfo(path, name, dataset.shape, "numpy")
    size = validate.checked_size(info)
    origin: Origin = partial(_decode, process, file, dataset, info)
    if dataset.offset is not None and dtype == dtype.newbyteorder("<"):
        if dataset.offset + size > file.size or dataset.stored_size != size:
            raise MalformedError(f"{path!r} does not have the size of its shape")
        origin = [Extent(source, file.offset + dataset.offset)]
    elif size > _BEST_RATIO * file.size:
        raise MalformedError(f"{path!r} is larger than the file can hold")
    return found.add(info, origin)


def _decode(
    process: Hdf5Process, file: FileSlice, dataset: _Dataset, info: ArrayInfo
) -> dtypes.Array:
    size = validate.checked_size(info)
    with diagnose.reading(file.path):
        data = process.ask(file, dataset="/".join(dataset.keys), size=size)
        if len(data) != size:
            raise MalformedError(f"{info.key!r} does not have the size of its shape")
    dtype = dtypes.to_numpy(info.dtype) if dataset.is_bfloat else np.dtype(dataset.dtype)
    return np.frombuffer(data, dtype).reshape(info.shape)
