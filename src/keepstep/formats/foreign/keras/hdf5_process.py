"""Runs h5py in a child process, so that a damaged file cannot crash or hang the caller."""

import errno
import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import file_streams
from keepstep.formats.foreign.keras import hdf5_worker as worker
from keepstep.runtime.errors import UnsupportedError, require
from keepstep.storage.store import ReadFile, read_range

# Any other signal comes from outside, as from the OOM killer, and says nothing about the file.
_CAUSES = {
    **dict.fromkeys(("SIGSEGV", "SIGBUS", "SIGABRT", "SIGFPE", "SIGILL"), "crashes on it"),
    "SIGPROF": "gets stuck in it",
}
# NumPy starts faster without a thread pool.
_ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Hdf5Process:
    """Sends requests about HDF5 files to a child process, which is started on demand."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def ask(self, file: ReadFile, **request: object) -> bytes:
        """Send a request about a file and return the result. See `hdf5_worker.answer`.

        Raises:
            MalformedError, EOFError, UnsupportedError: The file is damaged or unsupported.
            OSError: The file could not be read, or the child failed for another reason.
        """
        require("h5py", "formats")
        if not sys.executable or getattr(sys, "frozen", False):  # There is no interpreter to start.
            kind, payload = worker.answer(file_streams.as_stream(file), request, lambda: None)
        else:
            kind, payload = self._ask_child(file, request | {"file_size": file.size})
        if kind == worker.RESULT:
            return payload
        if kind == worker.TRUNCATED:
            raise EOFError
        if kind == worker.FAILED:
            raise _failure(file, payload.decode())
        raise (UnsupportedError if kind == worker.UNSUPPORTED else MalformedError)(payload.decode())

    def close(self) -> None:
        """Stop the child process, if one is running. A later request starts a new one."""
        with self._lock:
            self._end_child()

    def _ask_child(self, file: ReadFile, request: dict[str, object]) -> tuple[bytes, bytes]:
        with self._lock:
            if self._child is None or self._child.parent != os.getpid():
                self._child = _Child()
            kind = None
            try:
                kind, payload = self._child.ask(file, request)
            finally:
                # The child's memory may be corrupt, or a message may be half read.
                if kind != worker.RESULT:
                    self._end_child()
            return kind, payload

    def _end_child(self) -> None:
        if self._child is not None:
            self._child.end()
            self._child = None


class _Child:
    """One running worker process, and the pipes to it."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", worker.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | _ONE_THREAD,
            # Signals to the job's process group, as for preemption, must not reach the child.
            start_new_session=True,
        )
        self.parent, self._is_ready = os.getpid(), False
        self.end = weakref.finalize(self, _end, self._process)

    def ask(self, file: ReadFile, request: dict[str, object]) -> tuple[bytes, bytes]:
        if not self._is_ready:
            search_path = [entry for entry in sys.path if isinstance(entry, str)]
            kind, payload = self._exchange(file, worker.REQUEST, json.dumps(search_path).encode())
            if kind != worker.READY:
                return kind, payload
            self._is_ready = True
        kind, payload = self._exchange(file, worker.REQUEST, json.dumps(request).encode())
        while kind == worker.READ:
            data = read_range(file, *worker.RANGE.unpack(payload))
            kind, payload = self._exchange(file, worker.DATA, data)
        return kind, payload

    def _exchange(self, file: ReadFile, kind: bytes, payload: bytes) -> tuple[bytes, bytes]:
        """Send one message to the worker, and return the kind and the payload of its reply."""
        sink, source = self._process.stdin, self._process.stdout
        assert sink is not None
        assert source is not None
        try:
            worker.send(sink, kind, payload)
            while not self._is_ready and source.readline() not in (worker.GREETING[1:], b""):
                pass
            return worker.receive(source)
        except BrokenPipeError:
            raise self._explain_exit(file) from None

    def _explain_exit(self, file: ReadFile) -> Exception:
        status = self._process.wait()
        name = next((known.name for known in signal.Signals if known == -status), "")
        cause = "crashes or gets stuck" if sys.platform == "win32" else _CAUSES.get(name)
        if cause and self._is_ready:
            return MalformedError(f"it is not a valid HDF5 file (the HDF5 library {cause})")
        return _failure(file, f"it was ended by {name}" if name else f"its exit status is {status}")


def _failure(file: ReadFile, cause: str) -> OSError:
    text = (
        f"The process that runs h5py has failed: {cause}. Check that there is enough memory, and "
        f"that {sys.executable} can import h5py"
    )
    return OSError(errno.EIO, text, file.path)


def _end(process: "subprocess.Popen[bytes]") -> None:
    process.kill()
    with suppress(OSError), process:  # Leaving the block closes the pipes and waits for the exit.
        pass
