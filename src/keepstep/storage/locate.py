"""From what a user typed to a store and a path in it."""

import os
import re
from pathlib import Path
from typing import Protocol, Self
from urllib.parse import urlsplit

from keepstep.errors import UnsupportedError
from keepstep.storage import forks, outages  # noqa: F401  # `forks` has to see every fork.
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_BUCKETS = ("s3", "s3a", "gs", "az", "abfs", "abfss", "memory")


class StoreOptions(Protocol):
    """The fields of `CheckpointOptions` that concern stores."""

    @property
    def direct_io(self) -> bool: ...

    @property
    def storage(self) -> object: ...

    @property
    def retry_seconds(self) -> float: ...


class Located(str):
    """A path that brings its store along, for one that the options at hand do not lead to."""

    store: Store

    def __new__(cls, store: Store, path: str) -> Self:
        """`path` is absolute."""
        located = super().__new__(cls, path)
        located.store = store
        return located


def locate(location: Location, options: StoreOptions | None = None) -> tuple[Store, str]:
    """Find the store for a location, and an absolute path that a later `chdir` cannot move."""
    if not isinstance(location, str | bytes | os.PathLike):
        raise TypeError(f"A path must be a str or a PathLike, not {type(location).__name__}.")
    if options is not None and not hasattr(options, "direct_io"):
        raise TypeError(f"options= takes a keepstep.CheckpointOptions here, not {options!r}.")
    if isinstance(location, Located):
        return location.store, str(location)
    text = os.fsdecode(location)
    if not text:
        raise ValueError("The path is empty. Write '.' for the current folder.")
    if scheme := _SCHEME.match(text):
        if scheme[1].lower() in _BUCKETS:
            return _in_bucket(text, options)
        text = _file_url_path(text, scheme[1])
    store = LocalStore(direct=options is None or options.direct_io)
    # Unlike `abspath`, this leaves `..` alone, which matters after a symbolic link.
    return store, str(Path(os.path.expanduser(text)).absolute())


def _in_bucket(url: str, options: StoreOptions | None) -> tuple[Store, str]:
    # What follows the bucket is a key as it stands, with no query and nothing percent-encoded.
    scheme, _, rest = url.partition("://")
    bucket, *names = rest.split("/")
    names = [name for name in names if name not in ("", ".")]
    if not bucket or ".." in names or not rest.isprintable():
        raise ValueError(f"{url!r} needs a bucket, and can have no '..' or control characters.")
    try:
        from keepstep.storage.object_clients import Connection
        from keepstep.storage.objects import ObjectStore
    except ImportError as error:
        raise UnsupportedError(
            f"Reaching {url} needs obstore, which cannot be imported ({error}). Install keepstep "
            "with its 'cloud' extra."
        ) from error
    root = f"{scheme.lower()}://{bucket}"
    retry_seconds = options.retry_seconds if options else outages.RETRY_SECONDS
    connection = Connection(root, options and options.storage, retry_seconds)
    return ObjectStore(root, connection), "/".join([root, *names])


def _file_url_path(url: str, scheme: str) -> str:
    parts = urlsplit(url)
    if scheme.lower() != "file" or parts.netloc not in ("", "localhost"):
        raise UnsupportedError(
            f"Cannot reach {url}: keepstep reads and writes folders, and URLs that begin with "
            "s3://, gs:// or az://. Copy the checkpoint from or to one of those."
        )
    from urllib.request import url2pathname  # Slow to import.

    return url2pathname(parts.path)
