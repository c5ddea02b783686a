"""Requests to a bucket: obstore's clients, trying again, and its errors as `OSError`s."""

import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, MemoryStore, S3Store, from_url

from keepstep.runtime.errors import printable
from keepstep.storage import aws, forks, outages

T = TypeVar("T")

# An answer that breaks off is asked for again so often, however late that happens.
_LOST_ANSWERS = 6
# obstore's own limit is 30 seconds for a whole request, which a slow transfer cannot keep.
_QUESTIONS = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=1)}
# It does not see the progress of a request that it is still sending, or of a copy on the server.
_BULK = {"timeout": timedelta(hours=1)}
_CLIENT_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "default_content_type"),
    *("http1_only", "http2_keep_alive_interval", "http2_keep_alive_timeout"),
    *("http2_keep_alive_while_idle", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_ca_certificate", "proxy_excludes", "proxy_url", "randomize_addresses"),
    *("read_timeout", "timeout", "user_agent"),
)


@functools.cache
def _memory(root: str) -> MemoryStore:
    return MemoryStore()


class Connection:
    """The way to one bucket. Nothing is set up before the first request.

    Args:
        root: A scheme and a bucket.
        settings: `CheckpointOptions.storage`.
        retry_seconds: For how long to try a request, unless the settings have their own rule.
    """

    def __init__(self, root: str, settings: object, retry_seconds: float) -> None:
        self._root, self._given, self._retry_seconds = root, settings, retry_seconds
        self._clients: dict[bool, Any] = {}
        self._region: str | None = None

    @property
    def is_cloud(self) -> bool:
        """Whether it leads to S3, Google Cloud Storage or Azure, or to something like them."""
        return isinstance(self._client(bulk=False), S3Store | GCSStore | AzureStore)

    @property
    def is_azure(self) -> bool:
        """Whether it leads to Azure."""
        return isinstance(self._client(bulk=False), AzureStore)

    def retries(self, path: str) -> outages.Retries:
        """The pace for trying something again."""
        if isinstance(self._given, Mapping):
            own = self._given.get("retry_config")
        else:
            own = getattr(self._given, "retry_config", None)
        return outages.Retries(path, 0 if own else self._retry_seconds)

    def request(self, path: str, send: Callable[[Any], T], *, bulk: bool = False) -> T:
        """Make a request that does no harm if it is made twice.

        Args:
            path: What it is about.
            send: Makes it with a client.
            bulk: Whether it carries or copies much data, and so may be silent for a long time.
        """
        if self.is_cloud:
            forks.check(path)
        forks.note_threads()
        retries = self.retries(path)
        while True:
            try:
                return send(self._client(bulk=bulk))
            except (exceptions.BaseError, FileNotFoundError) as error:
                text = _text_of(error) if isinstance(error, exceptions.GenericError) else ""
                if _is_misdirected(text) and self._follow_region():
                    continue
                is_lost = _is_cut(text) and retries.count < _LOST_ANSWERS
                if not (is_lost or (_may_pass(text) and retries.has_time)):
                    failure = as_os_error(error, path)
                    break
            retries.pause()
        # Outside the handler, so that it has no context: obstore's error has the request's query.
        raise failure

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        given = dict(self._given) if isinstance(self._given, Mapping) else {}
        if not given.get("client_options"):
            given["client_options"] = _client_options_in_environment(self._root)
        return aws.completed(self._root, given) if self._root.startswith("s3") else given

    def _client(self, *, bulk: bool) -> Any:
        if self._given is not None and not isinstance(self._given, Mapping):
            return self._given
        if self._root.startswith("memory:"):
            return _memory(self._root)
        if (client := self._clients.get(bulk)) is None:
            client = self._clients[bulk] = self._new_client(bulk)
        return client

    def _new_client(self, bulk: bool) -> Any:
        settings = dict(self._settings)
        if self._region is not None:
            settings["region"] = self._region
        limits = _BULK if bulk else _QUESTIONS
        settings["client_options"] = {**limits, **settings["client_options"]}
        # Only obstore can send one part of an upload again. All else is tried again by `request`,
        # whose pauses Ctrl-C can end.
        settings["retry_config"] = settings.get("retry_config") or {
            "max_retries": 1_000_000 if bulk else 1,
            "retry_timeout": timedelta(seconds=self._retry_seconds),
            "backoff": {"max_backoff": timedelta(seconds=outages.LONGEST_PAUSE)},
        }
        try:
            return from_url(self._root, **settings)
        except (exceptions.BaseError, TypeError) as error:
            cause = printable(_text_of(error).partition("\n")[0])
        raise ValueError(f"Cannot set up a client for {self._root}: {cause}")

    def _follow_region(self) -> bool:
        """Go to the bucket's own region from now on. Returns whether that is a change."""
        is_ours = self._given is None or isinstance(self._given, Mapping)
        if not (is_ours and self._root.startswith("s3")):
            return False
        region = aws.region_of(self._root, self._settings)
        if region in (None, self._region):
            return False
        self._region, self._clients = region, {}
        return True


def _client_options_in_environment(root: str) -> dict[str, str]:
    """obstore looks for these only if it is given none at all."""
    prefix = {"s3": "AWS", "gs": "GOOGLE"}.get(root[:2], "AZURE")
    variables = {name: f"{prefix}_{name.upper()}" for name in _CLIENT_OPTIONS}
    return {name: os.environ[key] for name, key in variables.items() if key in os.environ}


def as_os_error(error: Exception, path: str) -> OSError:
    """One of obstore's errors as the `OSError` that a file system would raise."""
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", path)
    if isinstance(error, exceptions.PreconditionError):
        return FileNotFoundError(errno.ENOENT, "Replaced while it was being read", path)
    denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
    return OSError(errno.EACCES if denied else errno.EIO, printable(_text_of(error))[:600], path)


# obstore has one class for all the errors below, so only their words tell them apart.


def _text_of(error: Exception) -> str:
    """An error's message without the query, user and password of any URL in it."""
    return re.sub(r"\?\S+|(?<=://)[^\s/]*@", "", str(error).partition("\n\nDebug")[0])


def _status_in(text: str) -> int | None:
    found = re.search(r"status code: ([0-9]{3})", text)
    return int(found[1]) if found else None


def _is_cut(text: str) -> bool:
    return _status_in(text) is None and "body" in text.partition("\n")[0].rpartition(" - ")[2]


def _may_pass(text: str) -> bool:
    """Whether an error is of an outage, and not of something that is wrong with the request."""
    if (status := _status_in(text)) is not None:
        return (status >= 500 and status != 501) or status in (408, 429)
    return _is_cut(text) or "error sending request" in text


def _is_misdirected(text: str) -> bool:
    return "redirect" in text or _status_in(text) in (301, 400)
