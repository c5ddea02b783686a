"""The program that runs h5py in a child process, since libhdf5 can crash or spin on a damaged file.

It is run as a script, and imports nothing from keepstep. It never opens the file, which may be in
a bucket or an archive, but asks its parent for the bytes. See `hdf5_process.py` for that side.
"""

import contextlib
import faulthandler
import importlib
import io
import json
import os
import signal
import struct
import sys
from collections.abc import Callable, Iterator
from typing import IO, Any

# A message is its kind, the size of its payload, and the payload.
HEADER, RANGE = struct.Struct("<cQ"), struct.Struct("<QQ")
REQUEST, READY, READ, DATA, RESULT = b"?", b"!", b"r", b"d", b"="
MALFORMED, UNSUPPORTED, TRUNCATED, FAILED = b"m", b"u", b"t", b"f"
# The messages follow this line. Before it may be whatever Python printed as it started.
GREETING = b"\nkeepstep-hdf5\n"

# The CPU time that libhdf5 may use without finding an object or reading a new part of the file.
# It needs well under a millisecond. A busy machine or a slow store does not use this up.
_SECONDS = 3
# Decompression is much faster than this many bytes in a second.
_SLOWEST_DECODING = 10 << 20
# A damaged size can make libhdf5 fill gigabytes. It gets this much, and a multiple of the data.
_MEMORY, _COPIES = 1 << 30, 4

_Keys = tuple[str, ...]


class RefusalError(Exception):
    """The file cannot be read. The arguments are the kind of message, and the cause."""


def send(pipe: IO[bytes], kind: bytes, payload: bytes | memoryview = b"") -> None:
    """Write one message."""
    pipe.write(HEADER.pack(kind, len(payload)))
    pipe.write(payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[bytes, bytes]:
    """Read one message. Raises `BrokenPipeError` if the other process has ended."""
    if len(header := pipe.read(HEADER.size)) == HEADER.size:
        kind, size = HEADER.unpack(header)
        if len(payload := pipe.read(size)) == size:
            return kind, payload
    raise BrokenPipeError


def answer(
    file: IO[bytes], request: dict[str, Any], progress: Callable[[], None]
) -> tuple[bytes, bytes]:
    """The message that answers a request for a file's listing, or for the values of a dataset."""
    h5py = importlib.import_module("h5py")
    try:
        with h5py.File(file, "r") as top:
            if "dataset" in request:
                return RESULT, top[request["dataset"]][...].tobytes()
            listing = _Walk(h5py, request["depth"], progress).listing(top)
            return RESULT, json.dumps(listing).encode()
    except RefusalError as error:
        return error.args[0], error.args[1].encode(errors="replace")
    except Exception as error:  # h5py maps the errors of libhdf5 to many types.
        if isinstance(error, OSError) and error.errno is not None:
            raise
        if isinstance(error, MemoryError) and "dataset" in request:
            return FAILED, b"there is not enough memory"
        if isinstance(error, EOFError) or "truncated file" in str(error):
            return TRUNCATED, b""
        cause = f"it is not a valid HDF5 file ({str(error)[:200] or type(error).__name__})"
        return MALFORMED, cause.encode(errors="replace")


class _Walk:
    def __init__(self, h5py: Any, depth: int, progress: Callable[[], None]) -> None:
        self._h5py, self._depth, self._progress = h5py, depth, progress
        self._seen: set[object] = set()

    def listing(self, top: Any) -> dict[str, Any]:
        """In the older layout, the datasets are in the order that Keras goes by."""
        is_older = (
            "layer_names" in top.attrs or "layer_names0" in top.attrs or "model_weights" in top
        )
        datasets = [self._describe(keys, dataset) for keys, dataset in self._datasets(top, ())]
        return {"is_older": is_older, "datasets": datasets}

    def _datasets(self, group: Any, keys: _Keys) -> Iterator[tuple[_Keys, Any]]:
        if group.id in self._seen or len(keys) > self._depth:
            cause = "its groups are linked to each other, or nested too deeply"
            raise RefusalError(UNSUPPORTED, cause)
        self._seen.add(group.id)
        if (weights := _listed(group, "weight_names")) is not None:
            # Such a name has slashes, and only this list has the order.
            yield from (((*keys, name), self._child(group, name)) for name in weights)
            return
        layers = _listed(group, "layer_names") or []
        names = set()
        for name in group:
            self._progress()
            if not isinstance(name, str):  # h5py then gives bytes.
                raise RefusalError(MALFORMED, f"a name under {'/'.join(keys)!r} is not UTF-8")
            names.add(name)
        # Numbers are listed as texts are, with 10 before 2.
        others = sorted(names - set(layers), key=lambda name: (len(name) * name.isdecimal(), name))
        for name in (*layers, *others):
            child = self._child(group, name)
            if isinstance(child, self._h5py.Group):
                yield from self._datasets(child, (*keys, name))
            elif isinstance(child, self._h5py.Dataset):
                yield (*keys, name), child

    def _describe(self, keys: _Keys, dataset: Any) -> dict[str, Any]:
        path, handle = "/".join(keys), dataset.id
        if not isinstance(dataset, self._h5py.Dataset):
            raise RefusalError(MALFORMED, f"{path!r} is listed as a weight, and is no dataset")
        dtype, layout = handle.dtype, handle.get_create_plist()
        if layout.get_external_count() or layout.get_layout() == self._h5py.h5d.VIRTUAL:
            raise RefusalError(UNSUPPORTED, f"{path!r} has its values in another file")
        offset = handle.get_offset()
        return {
            "keys": keys,
            "dtype": dtype.str,
            "is_bfloat": dtype == "V2" and _text(dataset.attrs.get("dtype", "")) == "bfloat16",
            "shape": handle.shape,
            "offset": offset,
            "stored_size": 0 if offset is None else handle.get_storage_size(),
        }

    def _child(self, group: Any, name: str) -> Any:
        self._progress()
        for part in name.split("/"):
            if not isinstance(group, self._h5py.Group):
                raise RefusalError(MALFORMED, f"{name!r} lies under something that is no group")
            if group.id.links.get_info(part.encode()).type != self._h5py.h5l.TYPE_HARD:
                cause = f"{name!r} is a link, which may lead to another file"
                raise RefusalError(UNSUPPORTED, cause)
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


class _ParentsFile(io.RawIOBase):
    """The file of one request. It also keeps the time limit, which new bytes renew."""

    def __init__(self, pipes: tuple[IO[bytes], IO[bytes]], size: int, seconds: float) -> None:
        (self._input, self._output), self._size, self._seconds = pipes, size, seconds
        self._at = 0
        self._offsets: set[int] = set()

    def progress(self) -> None:
        _end_after(self._seconds)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        at = offset + (0, self._at, self._size)[whence]
        if not 0 <= at < 1 << 63:
            raise EOFError
        self._at = at
        return at

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(self._size - self._at, 0)]
        if len(view):
            send(self._output, READ, RANGE.pack(self._at, len(view)))
            view[:] = receive(self._input)[1]
            if self._at not in self._offsets:
                self._offsets.add(self._at)
                self.progress()
        self._at += len(view)
        return len(view)


def _end_after(seconds: float) -> None:
    """Have this process ended after some time, or with 0 not at all, even while it is in C."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # Windows has only the time on the clock, which includes waiting.
        faulthandler.dump_traceback_later(10 * seconds, exit=True)
    else:
        faulthandler.cancel_dump_traceback_later()


def _limit(resource_name: str, most: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError, OverflowError):
        import resource

        which = getattr(resource, resource_name)
        resource.setrlimit(which, (most, resource.getrlimit(which)[1]))


def _serve(source: IO[bytes], sink: IO[bytes]) -> None:
    sys.path[:] = json.loads(receive(source)[1])
    try:
        importlib.import_module("h5py")
    except ImportError as error:
        send(sink, FAILED, str(error).encode(errors="replace"))
        return
    _limit("RLIMIT_CORE", 0)
    if sys.platform != "win32":  # The parent's way of handling this signal is inherited.
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    send(sink, READY)
    while True:
        request = json.loads(receive(source)[1])
        size, decoded = request["file_size"], request.get("size", 0)
        _limit("RLIMIT_DATA", _MEMORY + size + _COPIES * decoded)
        file = _ParentsFile((source, sink), size, _SECONDS + decoded / _SLOWEST_DECODING)
        file.progress()
        message = answer(io.BufferedReader(file), request, file.progress)
        _end_after(0)
        send(sink, *message)


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError), open(os.dup(1), "wb") as pipe:
        os.dup2(2, 1)  # What a library prints must not get among the messages.
        pipe.write(GREETING)
        _serve(sys.stdin.buffer, pipe)
