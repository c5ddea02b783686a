"""Sets of paths that users pass. Each path or pattern also covers everything below it."""

import fnmatch
import re
from collections.abc import Iterable

from keepstep.manifest.paths import INNER_OPTIMIZERS

PathPatterns = Iterable[str] | str

# The hyperparameters and state of a wrapped optimizer also match under the wrapper's path.
_INNER = re.compile(f"/{INNER_OPTIMIZERS}/[^/]+")


class Patterns:
    """A set of path patterns, in which `*` matches any characters, including `/`.

    Args:
        argument: The name of the argument that the user passed them as, for error messages.
    """

    def __init__(self, given: PathPatterns = (), argument: str = "") -> None:
        texts = (
            list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        )
        if not all(isinstance(text, str) and text.strip("/") for text in texts):
            raise TypeError(f"{argument}= takes paths, such as ['model/head'], not {given!r}.")
        self._compiled = {text: _compile(text.strip("/")) for text in texts}

    def __bool__(self) -> bool:
        return bool(self._compiled)

    @property
    def texts(self) -> list[str]:
        """The patterns as they were given."""
        return list(self._compiled)

    def covering(self, path: str) -> list[str]:
        """Return the patterns that match `path` or one of its parents."""
        spellings = {path, without_inner(path)}
        return [text for text, regex in self._compiled.items() if any(map(regex.match, spellings))]


def without_inner(path: str) -> str:
    """Remove `/_inner_optimizers/<name>` from a path, to treat the wrapper as that optimizer."""
    return _INNER.sub("", path)


def may_lie_under(pattern: str, path: str) -> bool:
    """Whether a pattern could match something below `path`."""
    fixed, star, _ = pattern.strip("/").partition("*")
    return not path or fixed.startswith(path + "/") or bool(star and path.startswith(fixed))


def generalised(paths: Iterable[str]) -> list[str]:
    """Summarise paths as patterns, with `*` where several paths differ only in an index."""
    alike: dict[str, list[str]] = {}
    for path in paths:
        alike.setdefault(re.sub(r"(?<=/)\d+(?=/|$)", "*", path), []).append(path)
    return [pattern if len(found) > 1 else found[0] for pattern, found in alike.items()]


def _compile(text: str) -> re.Pattern[str]:
    literal = text.replace("[", "[[]").replace("?", "[?]")
    return re.compile("|".join(fnmatch.translate(literal + rest) for rest in ("", "/*")))
