"""The shared access signatures that came with Azure URLs.

No path that keepstep returns or logs has its token. So that such a path can still be opened, the
process remembers each token for the path that it was given with.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

Token = list[tuple[str, str]]


class _Given(NamedTuple):
    """A token, and the `CheckpointOptions.storage` that it came with, which name the account."""

    path: str
    storage: object
    token: Token

    def covers(self, path: str, storage: object) -> bool:
        # `Checkpoint.save` adds `-1` to its path, and TensorFlow's format adds `.index`.
        is_below = f"{path}/".startswith((f"{self.path}/", f"{self.path}-", f"{self.path}."))
        return is_below and self.storage == (storage or None)

    def __call__(self) -> dict[str, Any]:
        """The token, as obstore asks a credential provider for it."""
        return {"sas_token": self.token, "expires_at": None}

    def __repr__(self) -> str:
        return f"<the SAS token of {self.path}>"


_given: list[_Given] = []


def parse(parameters: str) -> Token | None:
    """The token that a URL's query is, or `None` if the query is anything else."""
    if not parameters.startswith("?") or "#" in parameters:
        return None
    # Not `parse_qsl`, which would turn a signature's `+` into a space.
    pairs = [pair.partition("=") for pair in parameters[1:].split("&") if pair]
    for name, _, value in pairs:
        # A whole signature ends in padding. Any other slash is from a name joined on to the URL.
        if "/" in value and not (name == "sig" and unquote(value).endswith("=")):
            return None
    token = [(name, unquote(value)) for name, _, value in pairs]
    return token if "sig" in dict(token) else None


def remember(path: str, token: Token, storage: object) -> None:
    """Use a token from now on for a path, and for the checkpoints that are saved under it."""
    if (given := _Given(path, storage or None, token)) != _latest_for(path, storage):
        _given.append(given)


def added_to(storage: object, path: str) -> object:
    """The settings for a path, with the token that was last given for it, if there is one."""
    if (given := _latest_for(path, storage)) is None:
        return storage
    # A provider, unlike `sas_key`, takes precedence over a key in the environment.
    return {**(storage if isinstance(storage, Mapping) else {}), "credential_provider": given}


def _latest_for(path: str, storage: object) -> _Given | None:
    return next((given for given in reversed(_given) if given.covers(path, storage)), None)
