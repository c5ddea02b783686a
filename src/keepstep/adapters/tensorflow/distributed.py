"""Finds the workers of a `MultiWorkerMirroredStrategy`."""

import base64
import contextlib
import functools
from collections.abc import Iterator

import tensorflow as tf

from keepstep.adapters.tensorflow import private
from keepstep.ranks.world import World

# A key is missing only between two requests of its writer. If it stays so, the writer has died.
_WRITER_MILLISECONDS = 60_000


class _KeyValueStore:
    """Wraps the key-value store of TensorFlow's coordination service.

    That store holds text, refuses to overwrite a key, and makes a reader wait until a key exists.
    So the first worker to use a key creates it with an empty value, and a reader never has to
    guess from a timeout that it is absent. To overwrite, a worker deletes the key and inserts it
    again. A reader that comes in between waits for the new value, so the change is atomic.
    """

    def __init__(self, store: private.ConfigStore) -> None:
        self._store = store
        self._existing: set[str] = set()

    def put(self, values: dict[str, bytes]) -> None:
        with _as_runtime_error():
            for key, value in values.items():
                self._replace(self._created(key), base64.b64encode(value).decode())

    def get(self, keys: list[str]) -> list[bytes]:
        with _as_runtime_error():
            texts = [self._store.get(self._created(key), _WRITER_MILLISECONDS) for key in keys]
        return list(map(base64.b64decode, texts))

    def _created(self, key: str) -> str:
        """Return the full name of a key, once it exists."""
        name = f"keepstep/values/{key}"
        if key not in self._existing:
            if self._insert(f"keepstep/created/{key}", ""):
                self._insert(name, "")
            # Wait for the creator, whose empty value could otherwise replace a later one.
            self._store.get(name, _WRITER_MILLISECONDS)
            self._existing.add(key)
        return name

    def _replace(self, name: str, text: str) -> None:
        self._store.delete(name)
        while not self._insert(name, text):  # Another writer has inserted its value first.
            self._store.delete(name)

    def _insert(self, name: str, text: str) -> bool:
        """Set a key unless it exists, and return whether it was set."""
        try:
            self._store.insert(name, text)
        except tf.errors.AlreadyExistsError:
            return False
        return True


@contextlib.contextmanager
def _as_runtime_error() -> Iterator[None]:
    """Raise TensorFlow's errors as `RuntimeError`, which the stores of other frameworks raise."""
    try:
        yield
    except tf.errors.OpError as error:
        raise RuntimeError(error.message) from error


def world(group: object) -> World | None:
    """Return this worker's rank, the world size and a key-value store that all workers share.

    A chief has rank 0. Return `None` if there is only one worker, or if a `group` is given, since
    TensorFlow has no process groups.
    """
    if group is not None or (job := private.coordinated_job()) is None:
        return None
    return _world(*job)


@functools.lru_cache(1)
def _world(store: private.ConfigStore, rank: int, size: int) -> World | None:
    return World(rank, size, _KeyValueStore(store)) if size > 1 else None
