"""Stores the shared access signature (SAS) tokens that users pass in Azure URLs.

keepstep removes the token from every path that it returns or logs. So that such paths can still be
opened, the process remembers each token together with the path that it came with.
"""

from collections.abc import Mapping
from typing import NamedTuple
from urllib.parse import unquote

Token = list[tuple[str, str]]


class _Given(NamedTuple):
    """A token with its path, and the `CheckpointOptions.storage` that identifies the account."""

    path: str
    storage: object
    token: Token

    def covers(self, path: str, storage: object) -> bool:
        """Return whether this token applies to a path that is opened with these settings."""
        # `Checkpoint.save` adds `-1` to its path, and TensorFlow's format adds `.index`.
        is_below = f"{path}/".startswith((f"{self.path}/", f"{self.path}-", f"{self.path}."))
        return is_below and self.storage == (storage or None)

    def __call__(self) -> dict[str, object]:
        """Return the token in the form that obstore expects from a credential provider."""
        return {"sas_token": self.token, "expires_at": None}

    def __repr__(self) -> str:
        return f"<the SAS token of {self.path}>"


_given: list[_Given] = []


def parse(parameters: str) -> Token | None:
    """Parse a URL's query as a SAS token. Returns `None` if the query is anything else."""
    if not parameters.startswith("?") or "#" in parameters:
        return None
    # `parse_qsl` would turn a `+` in the signature into a space.
    pairs = [pair.partition("=") for pair in parameters[1:].split("&") if pair]
    for name, _, value in pairs:
        # A complete signature ends in base64 padding. Any other slash means that a name has been
        # appended to the URL.
        if "/" in value and not (name == "sig" and unquote(value).endswith("=")):
            return None
    token = [(name, unquote(value)) for name, _, value in pairs]
    return token if "sig" in dict(token) else None


def remember(path: str, token: Token, storage: object) -> None:
    """Use this token from now on for `path`, and for the checkpoints that are saved under it."""
    if (given := _Given(path, storage or None, token)) != _latest_for(path, storage):
        _given.append(given)


def added_to(storage: object, path: str) -> object:
    """Return the storage settings for a path, including its most recent token if it has one."""
    if (given := _latest_for(path, storage)) is None:
        return storage
    # A provider, unlike `sas_key`, takes precedence over a key in the environment.
    return {**(storage if isinstance(storage, Mapping) else {}), "credential_provider": given}


def _latest_for(path: str, storage: object) -> _Given | None:
    return next((given for given in reversed(_given) if given.covers(path, storage)), None)
