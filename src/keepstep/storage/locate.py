"""From what a user typed to a store and a path in it."""

import os
import re
from pathlib import Path
from urllib.parse import urlsplit

from keepstep.errors import UnsupportedError
from keepstep.options import CheckpointOptions
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store

Location = str | os.PathLike[str]

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")


def locate(location: Location, options: CheckpointOptions | None = None) -> tuple[Store, str]:
    """Find the store for a location, and an absolute path that a later `chdir` cannot move."""
    if not isinstance(location, str | bytes | os.PathLike):
        raise TypeError(f"A path must be a str or a PathLike, not {type(location).__name__}.")
    text = os.fsdecode(location)
    if not text:
        raise ValueError("The path is empty. Write '.' for the current folder.")
    if scheme := _SCHEME.match(text):
        text = _file_url_path(text, scheme[1])
    store = LocalStore(direct=options is None or options.direct_io)
    # Unlike `abspath`, this leaves `..` alone, which matters after a symbolic link.
    return store, str(Path(os.path.expanduser(text)).absolute())


def _file_url_path(url: str, scheme: str) -> str:
    parts = urlsplit(url)
    if scheme.lower() != "file" or parts.netloc not in ("", "localhost"):
        raise UnsupportedError(
            f"Cannot reach {url}: keepstep reads and writes local and mounted file systems. "
            "Use a folder, and copy checkpoints from or to there."
        )
    from urllib.request import url2pathname  # Slow to import.

    return url2pathname(parts.path)
