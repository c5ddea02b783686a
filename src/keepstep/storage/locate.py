"""Resolves a user's path or URL to a store and a path within that store."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, Self

from keepstep.runtime.errors import UnsupportedError

# `forks` is imported for its fork handler.
from keepstep.storage import forks, outages, redirect, sas_tokens, urls  # noqa: F401
from keepstep.storage.local import LocalStore
from keepstep.storage.store import Store

Location = str | os.PathLike[str]

# File names which show that a folder holds a checkpoint in a format that keepstep can write.
_CHECKPOINT_FILE = re.compile(r"manifest\.json|.*\.(safetensors|index|pt|pth|ckpt)")
_CREDENTIALS = "Give credentials in the environment, or in CheckpointOptions(storage={...})."


class StoreOptions(Protocol):
    """The fields of `CheckpointOptions` that concern stores."""

    @property
    def direct_io(self) -> bool: ...

    @property
    def storage(self) -> object: ...

    @property
    def retry_seconds(self) -> float: ...


class Located(str):
    """A path that carries its own store, which `locate` then uses regardless of the options."""

    store: Store

    def __new__(cls, store: Store, path: str) -> Self:
        """Attach a store to `path`, which must be absolute."""
        located = super().__new__(cls, path)
        located.store = store
        return located


def locate(
    location: Location, options: StoreOptions | None = None, *, is_written: bool = False
) -> tuple[Store, str]:
    """Return the store for a location, and an absolute path that a later `chdir` cannot affect.

    Pass `is_written` before saving or deleting there, so that `keepstep check` can redirect it.
    """
    if not isinstance(location, str | bytes | os.PathLike):
        raise TypeError(f"A path must be a str or a PathLike, not {type(location).__name__}.")
    if options is not None and not hasattr(options, "direct_io"):
        raise TypeError(f"options= takes a keepstep.CheckpointOptions here, not {options!r}.")
    if isinstance(location, Located):
        return location.store, str(location)
    text = os.fsdecode(location)
    if not text:
        raise ValueError("The path is empty. Write '.' for the current folder.")
    text = redirect.redirected(text, is_written=is_written)
    url = urls.find(text)
    if url is not None and (url.is_intact or not _is_local(text, url)):
        if url.scheme in urls.BUCKETS:
            return _in_bucket(url, options)
        text = _file_url_path(url)
    store = LocalStore(direct=options is None or options.direct_io)
    # Unlike `abspath`, this does not collapse `..`, which would be wrong after a symlink.
    path = str(Path(os.path.expanduser(text)).absolute())
    # Callers may pass the result to `locate` again before anything has been saved there, so it must
    # not look like a URL.
    is_clear = urls.find(path) is None or _is_among_checkpoints(path)
    return store, path if is_clear else urls.as_local(path)


def _is_local(text: str, url: urls.Url) -> bool:
    """Return whether a path that contains a mangled URL means a local folder, and not that URL.

    For example, pathlib turns `s3://bucket/run` into `s3:/bucket/run`, which is also a valid local
    path.

    Raises:
        ValueError: The path is ambiguous.
    """
    path, name = os.path.expanduser(text), text[url.start :].partition(":")[0] + ":"
    if not url.is_known:
        return os.path.isdir(name) or not url.rest
    if url.start == 0:
        if _holds_checkpoints(path):
            raise ValueError(
                f"{urls.without_secrets(text)} may be the URL {url!r} after it has been through "
                f"pathlib, but the local folder {name!r} has checkpoints at that path. Nothing has "
                f"changed. To use those, begin the path with './{name}/' and pass it as a str. To "
                "use the URL, move them there with `keepstep copy`, and then remove the folder."
            )
        return False
    if _is_among_checkpoints(path):
        return True
    raise ValueError(
        f"The URL {url!r} has been joined on to the local path {text[: url.start]!r}, as "
        "Path.resolve() and os.path.abspath() do. Pass the URL as a str, as it was written. For a "
        f"local folder that is called {name!r}, write './{name}/' in its place, in a str."
    )


def _holds_checkpoints(path: str) -> bool:
    """Return whether a local path appears to hold a checkpoint, judging only by file names.

    Any existing file counts, whatever its name or contents. So does a prefix for which
    `<path>.index`, `<path>-1` or `<path>-1.index` exists. A folder counts only if some file below
    it is named like a checkpoint's, because scripts and trainers create their output folders in
    advance.
    """
    prefixed = (f"{path}.index", f"{path}-1", f"{path}-1.index")
    if os.path.isfile(path) or any(map(os.path.exists, prefixed)):
        return True
    return any(_CHECKPOINT_FILE.fullmatch(name) for *_, names in os.walk(path) for name in names)


def _is_among_checkpoints(path: str) -> bool:
    """Return whether a local path holds checkpoints, or has checkpoints next to it.

    Its neighbours count only if the parent folder's path also looks like it contains a URL.
    """
    folder = Path(path).parent
    beside = (file for pattern in ("*", "*/manifest.json") for file in folder.glob(pattern))
    return _holds_checkpoints(path) or (
        urls.find(str(folder)) is not None
        and any(_CHECKPOINT_FILE.fullmatch(file.name) for file in beside)
    )


def _in_bucket(url: urls.Url, options: StoreOptions | None) -> tuple[Store, str]:
    """Return the store for a bucket's URL, and the normalized URL without any SAS token."""
    if url.has_credentials:
        raise ValueError(
            f"{url!r} was given with a user or a password, which keepstep does not take from a "
            f"URL. {_CREDENTIALS}"
        )
    # The text after the bucket is used verbatim as the key. It is not percent-decoded.
    rest, parameters = url.split_parameters()
    bucket, *names = rest.split("/")
    names = [name for name in names if name not in ("", ".")]
    if not bucket or ".." in names or not rest.isprintable():
        raise ValueError(
            f"{repr(url)!r} needs a bucket, and can have no '..' or control characters."
        )
    root, storage = f"{url.scheme}://{bucket}", options and options.storage
    path = "/".join([root, *map(urls.literal, names)])
    if parameters:
        sas_tokens.remember(path, _token_in(url, parameters, storage), storage)
    try:
        from keepstep.storage.object_clients import Connection
        from keepstep.storage.object_store import ObjectStore
    except ImportError as error:
        raise UnsupportedError(
            f"Reaching {path} needs obstore, which cannot be imported ({error}). Install keepstep "
            "with its 'cloud' extra."
        ) from error
    retry_seconds = options.retry_seconds if options else outages.RETRY_SECONDS
    connection = Connection(root, sas_tokens.added_to(storage, path), retry_seconds)
    return ObjectStore(root, connection), path


def _token_in(url: urls.Url, parameters: str, storage: object) -> sas_tokens.Token:
    """Return the SAS token in a URL's query. Raises `ValueError` for other queries or fragments."""
    takes_token = url.scheme in urls.AZURE and (storage is None or isinstance(storage, Mapping))
    if takes_token and (token := sas_tokens.parse(parameters)):
        return token
    raise ValueError(
        f"{url!r} was given with a query or a fragment that keepstep cannot use. It takes only an "
        "Azure SAS token, at the very end of an az:// URL, and not beside a store of your own. "
        f"{_CREDENTIALS} If the '{parameters[0]}' is part of a name, write './' before that name."
    )


def _file_url_path(url: urls.Url) -> str:
    """Return the local path of a `file://` URL. Raises `UnsupportedError` for any other URL."""
    host, slash, path = re.split("[?#]", url.rest)[0].partition("/")
    if url.scheme != "file" or host not in ("", "localhost"):
        local = (
            "" if url.is_intact else " For a local folder of that name, begin the path with './'."
        )
        has_secrets = url.has_credentials or "?" in url.rest
        raise UnsupportedError(
            f"Cannot reach {url!r}: keepstep reads and writes folders, and URLs that begin with "
            "s3://, gs:// or az://. Copy the checkpoint from or to one of those."
            + (f" {_CREDENTIALS}" if has_secrets else local)
        )
    from urllib.request import url2pathname  # Slow to import.

    return url2pathname(slash + path)
