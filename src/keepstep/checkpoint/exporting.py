"""Saving in another format: what it can hold of a graph, and writing that."""

import errno
from collections.abc import Callable, Container
from itertools import accumulate
from typing import NamedTuple

from keepstep.errors import CorruptError, UnsupportedError, listed
from keepstep.formats import parts, recognise
from keepstep.formats.foreign import safetensors
from keepstep.formats.foreign.state_dicts import StateDicts
from keepstep.formats.foreign.streams import TempFiles
from keepstep.manifest import dtypes
from keepstep.manifest.payload import Payload
from keepstep.manifest.saved import size_of
from keepstep.manifest.schema import Body, Head
from keepstep.storage import contents
from keepstep.storage.buffers import Scratch
from keepstep.storage.progress import ProgressListener
from keepstep.storage.store import Store


def check_target(store: Store, path: str, format: str) -> None:
    """Refuse a place that holds anything but a checkpoint of the same format."""
    if not store.exists(path):
        return
    try:
        found = None if format == "tensorflow" else recognise.file(store, path)
    except CorruptError:  # Such as an empty file, or what is left of a download.
        return
    except (IsADirectoryError, UnsupportedError):
        found = None
    if found is None or found.format != format:
        cause = f"Not saving here, since it holds something other than a {format} checkpoint"
        raise FileExistsError(errno.EEXIST, f"{cause}. Choose a new path", path)


class _Target(NamedTuple):
    """One format's plan for a graph: the dtypes that it has, what it leaves out, and its writer."""

    dtypes: Container[str]
    left_out: list[str]
    write: Callable[[TempFiles, str, Head, bool, ProgressListener], None]


def _as_safetensors(body: Body, payloads: list[Payload]) -> _Target:
    flat = StateDicts(body)
    flat.flatten()

    def write(
        temp_files: TempFiles, path: str, _: Head, __: bool, progress: ProgressListener
    ) -> None:
        tensors = {name: (body.arrays[i], payloads[i]) for name, i in flat.named.items()}
        safetensors.write(temp_files, path, tensors | flat.numbers, flat.notes, progress)

    return _Target(safetensors.CODES, flat.left_out, write)


def _as_torch(body: Body, payloads: list[Payload]) -> _Target:
    from keepstep.formats.foreign.torch_save import writer

    nested = StateDicts(body)
    tree = nested.tree()

    def write(
        temp_files: TempFiles, path: str, _: Head, __: bool, progress: ProgressListener
    ) -> None:
        writer.write(temp_files, path, tree, body.arrays, payloads, progress)

    return _Target(writer.DTYPES, nested.left_out, write)


def _as_tensorflow(body: Body, payloads: list[Payload]) -> _Target:
    from keepstep.formats.foreign.tensorflow import tensors, writer

    def write(
        temp_files: TempFiles, path: str, head: Head, counted: bool, progress: ProgressListener
    ) -> None:
        writer.write(temp_files, path, head, body, payloads, counted, progress)

    return _Target(tensors.CODES, [], write)


_TARGETS = {"safetensors": _as_safetensors, "torch": _as_torch, "tensorflow": _as_tensorflow}


class Export:
    """A graph that is to be written in another format.

    Attributes:
        left_out: The paths of the values that the format cannot hold.
    """

    def __init__(self, format: str, body: Body, payloads: list[Payload]) -> None:
        self.format, self.body, self._payloads = format, body, list(payloads)
        self.sizes = list(map(size_of, body.arrays))
        known, self.left_out, self._write = _TARGETS[format](body, self._payloads)
        for info in body.arrays:
            if info.dtype not in known:
                raise UnsupportedError(
                    f"{info.key!r} has the dtype {info.dtype}, which the {format} format "
                    "lacks. Convert it, or leave it out."
                )

    def refuse_loss(self) -> None:
        """Raise unless the format holds everything."""
        if self.left_out:
            raise UnsupportedError(
                f"The {self.format} format cannot hold {listed(self.left_out)}. Leave that out, "
                "or save in keepstep's format."
            )

    def stage(self, staging: Scratch) -> None:
        """Copy all bytes, after which this no longer depends on where they came from."""
        arrays = self.body.arrays
        order = sorted(range(len(arrays)), key=lambda i: -dtypes.get(arrays[i].dtype).size)
        staged = contents.Contents(parts.cut(order, arrays, self._payloads).parts)
        contents.stage([staged], staging)
        assert staged.image is not None
        for index, end in zip(order, accumulate(self.sizes[i] for i in order), strict=True):
            self._payloads[index] = staged.image[end - self.sizes[index] : end]

    def write(
        self, store: Store, path: str, head: Head, progress: ProgressListener, counted: bool
    ) -> None:
        """Write durably, in place of what is there. `counted` is for one save of a series."""
        temp_files = TempFiles(store, store.split(path)[0])
        head.save_id, head.data_size = temp_files.save_id, sum(self.sizes)
        with temp_files.held():
            self._write(temp_files, path, head, counted, progress)
