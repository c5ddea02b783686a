"""Sends requests to a bucket through obstore, with retries, and converts errors to `OSError`."""

import errno
import functools
import os
import re
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any, TypeVar, cast

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, MemoryStore, S3Store, from_url
from obstore.store import ObjectStore as Client

from keepstep.runtime.errors import printable
from keepstep.storage import aws, forks, outages

__all__ = ["Client", "Connection", "as_os_error"]

T = TypeVar("T")

# A response that is cut off is retried this many times, even after the retry time has run out.
_TRUNCATED_RETRIES = 6
# obstore's default timeout is 30 seconds for a whole request, which is too short for slow
# transfers.
_SMALL_REQUESTS = {"timeout": timedelta(days=1), "read_timeout": timedelta(minutes=1)}
# Bulk requests have no read timeout, because obstore sees no progress while it is still uploading
# or while the server is copying.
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
    """A connection to one bucket. The client is created lazily, at the first request.

    Args:
        root: The scheme and the bucket, as in `s3://bucket`.
        settings: `CheckpointOptions.storage`.
        retry_seconds: How long to retry a request, unless `settings` has a `retry_config`.
    """

    def __init__(self, root: str, settings: object, retry_seconds: float) -> None:
        self._root, self._given, self._retry_seconds = root, settings, retry_seconds
        self._clients: dict[bool, Client] = {}
        self._region: str | None = None

    @property
    def is_cloud(self) -> bool:
        """Whether the bucket is on S3, Google Cloud Storage, Azure or a compatible service."""
        return isinstance(self._client(bulk=False), S3Store | GCSStore | AzureStore)

    @property
    def is_azure(self) -> bool:
        """Whether the bucket is on Azure."""
        return isinstance(self._client(bulk=False), AzureStore)

    def retries(self, path: str) -> outages.Retries:
        """Return a new backoff schedule for retrying an operation on `path`."""
        if isinstance(self._given, Mapping):
            own = self._given.get("retry_config")
        else:
            own = getattr(self._given, "retry_config", None)
        return outages.Retries(path, 0 if own else self._retry_seconds)

    def request(self, path: str, send: Callable[[Client], T], *, bulk: bool = False) -> T:
        """Send an idempotent request, and retry it after transient errors.

        Args:
            path: The path that the request concerns, for error messages.
            send: A function that sends the request with the given client.
            bulk: Whether the request uploads or copies a lot of data, so that the server may not
                respond for a long time.
        """
        if self.is_cloud:
            forks.check(path)
        forks.record_threads()
        retries = self.retries(path)
        while True:
            try:
                return send(self._client(bulk=bulk))
            except (exceptions.BaseError, FileNotFoundError) as error:
                text = _text_of(error) if isinstance(error, exceptions.GenericError) else ""
                if _is_misdirected(text) and self._follow_region():
                    continue
                is_lost = _is_truncated(text) and retries.count < _TRUNCATED_RETRIES
                if not (is_lost or (_is_transient(text) and retries.has_time)):
                    failure = as_os_error(error, path)
                    break
            retries.pause()
        # Raise outside the `except` block so that obstore's error is not chained. That error
        # contains the request's query, which may hold secrets.
        raise failure

    @functools.cached_property
    def _settings(self) -> dict[str, Any]:
        given = dict(self._given) if isinstance(self._given, Mapping) else {}
        if not given.get("client_options"):
            given["client_options"] = _client_options_in_environment(self._root)
        return aws.complete_settings(self._root, given) if self._root.startswith("s3") else given

    def _client(self, *, bulk: bool) -> Client:
        if self._given is not None and not isinstance(self._given, Mapping):
            return cast("Client", self._given)  # The user has passed an obstore store.
        if self._root.startswith("memory:"):
            return _memory(self._root)
        if (client := self._clients.get(bulk)) is None:
            client = self._clients[bulk] = self._new_client(bulk)
        return client

    def _new_client(self, bulk: bool) -> Client:
        settings = dict(self._settings)
        if self._region is not None:
            settings["region"] = self._region
        limits = _BULK if bulk else _SMALL_REQUESTS
        settings["client_options"] = {**limits, **settings["client_options"]}
        # Only obstore can retry a single part of a multipart upload. Everything else is retried by
        # `request`, whose pauses can be interrupted with Ctrl-C.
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
        """Switch to the region that the bucket reports. Returns whether the region changed."""
        is_ours = self._given is None or isinstance(self._given, Mapping)
        if not (is_ours and self._root.startswith("s3")):
            return False
        region = aws.region_of(self._root, self._settings)
        if region in (None, self._region):
            return False
        self._region, self._clients = region, {}
        return True


def _client_options_in_environment(root: str) -> dict[str, str]:
    """Read obstore's client options from the environment.

    obstore only does so itself when it is passed no client options at all.
    """
    prefix = {"s3": "AWS", "gs": "GOOGLE"}.get(root[:2], "AZURE")
    variables = {name: f"{prefix}_{name.upper()}" for name in _CLIENT_OPTIONS}
    return {name: os.environ[key] for name, key in variables.items() if key in os.environ}


def as_os_error(error: Exception, path: str) -> OSError:
    """Convert an obstore error to the `OSError` that a file system would raise."""
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return FileNotFoundError(errno.ENOENT, "No such object", path)
    if isinstance(error, exceptions.PreconditionError):
        return FileNotFoundError(errno.ENOENT, "Replaced while it was being read", path)
    denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
    return OSError(errno.EACCES if denied else errno.EIO, printable(_text_of(error))[:600], path)


# obstore raises one exception class for all the errors below, so they can only be distinguished by
# their messages.


def _text_of(error: Exception) -> str:
    """Return an error's message, with the query, user and password removed from any URL in it."""
    return re.sub(r"\?\S+|(?<=://)[^\s/]*@", "", str(error).partition("\n\nDebug")[0])


def _status_in(text: str) -> int | None:
    found = re.search(r"status code: ([0-9]{3})", text)
    return int(found[1]) if found else None


def _is_truncated(text: str) -> bool:
    """Return whether an error message says that a response's body was cut off."""
    return _status_in(text) is None and "body" in text.partition("\n")[0].rpartition(" - ")[2]


def _is_transient(text: str) -> bool:
    """Return whether an error message indicates a temporary outage rather than a bad request."""
    if (status := _status_in(text)) is not None:
        return (status >= 500 and status != 501) or status in (408, 429)
    return _is_truncated(text) or "error sending request" in text


def _is_misdirected(text: str) -> bool:
    """Return whether an error message suggests that the request went to the wrong region."""
    return "redirect" in text or _status_in(text) in (301, 400)
