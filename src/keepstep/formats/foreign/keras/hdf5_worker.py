"""The script that runs h5py in a child process, since libhdf5 can crash or hang on bad files.

It imports nothing from keepstep. It never opens the file, which may be in a bucket or an archive,
and asks its parent for the bytes instead. `hdf5_process.py` is the parent's side.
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
from types import ModuleType
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# A message consists of its kind, the size of its payload, and the payload.
HEADER, RANGE = struct.Struct("<cQ"), struct.Struct("<QQ")
REQUEST, READY, READ, DATA, RESULT = b"?", b"!", b"r", b"d", b"="
MALFORMED, UNSUPPORTED, TRUNCATED, FAILED = b"m", b"u", b"t", b"f"
# The messages start after this line. Anything before it was printed during Python's startup.
GREETING = b"\nkeepstep-hdf5\n"

# The CPU time that libhdf5 may use without finding an object or reading a new part of the file. It
# normally needs well under a millisecond. Since this is CPU time, a busy machine or a slow store
# does not use it up.
_SECONDS = 3
# A safe lower bound on the speed of decompression, in bytes per second.
_SLOWEST_DECODING = 10 << 20
# A damaged size field can make libhdf5 allocate gigabytes. Its memory is limited to this many
# bytes, plus the file's size and this many copies of the decoded data.
_MEMORY, _COPIES = 1 << 30, 4

_Keys = tuple[str, ...]


class RefusalError(Exception):
    """The file cannot be read. The arguments are the kind of message to send, and the cause."""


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
    """Handle a request to list a file or to read a dataset. Returns the reply's kind and data."""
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
    """Lists a file's datasets, up to `depth` groups deep. It calls `progress` at each object."""

    def __init__(self, h5py: ModuleType, depth: int, progress: Callable[[], None]) -> None:
        self._h5py, self._depth, self._progress = h5py, depth, progress
        self._seen: set[object] = set()

    def listing(self, top: Any) -> dict[str, object]:
        """List the datasets. In the legacy layout, they are in the order that Keras uses."""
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
            # These names contain slashes, and only this list records their order.
            yield from (((*keys, name), self._child(group, name)) for name in weights)
            return
        layers = _listed(group, "layer_names") or []
        names = set()
        for name in group:
            self._progress()
            if not isinstance(name, str):  # h5py returns bytes for a name that is not UTF-8.
                raise RefusalError(MALFORMED, f"a name under {'/'.join(keys)!r} is not UTF-8")
            names.add(name)
        # h5py sorts names as strings, which puts 10 before 2.
        others = sorted(names - set(layers), key=lambda name: (len(name) * name.isdecimal(), name))
        for name in (*layers, *others):
            child = self._child(group, name)
            if isinstance(child, self._h5py.Group):
                yield from self._datasets(child, (*keys, name))
            elif isinstance(child, self._h5py.Dataset):
                yield (*keys, name), child

    def _describe(self, keys: _Keys, dataset: Any) -> dict[str, object]:
        path, handle = "/".join(keys), dataset.id
        if not isinstance(dataset, self._h5py.Dataset):
            raise RefusalError(MALFORMED, f"{path!r} is listed as a weight, but is not a dataset")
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
                raise RefusalError(MALFORMED, f"{name!r} is under something that is not a group")
            if group.id.links.get_info(part.encode()).type != self._h5py.h5l.TYPE_HARD:
                cause = f"{name!r} is a link, which may lead to another file"
                raise RefusalError(UNSUPPORTED, cause)
            group = group[part]
        return group


def _listed(group: Any, attribute: str) -> list[str] | None:
    """Read a list of names from an attribute. Keras splits long lists over numbered attributes."""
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
    """A file that is read by asking the parent. Reading new bytes resets the time limit."""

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

    def readinto(self, buffer: "WriteableBuffer") -> int:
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
    """Arrange for this process to be killed after `seconds`, even inside C code. 0 cancels it."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    elif seconds:  # Windows has only a wall-clock timer, which includes waiting.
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
    if sys.platform != "win32":  # The parent's handling of this signal is inherited.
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
        os.dup2(2, 1)  # Output from libraries must not get mixed into the messages.
        pipe.write(GREETING)
        _serve(sys.stdin.buffer, pipe)
