"""Sending a script's saves to a scratch folder while `keepstep check` runs it.

The command names that folder in an environment variable. Each location that the script saves to
becomes a *root*, and from then on it and everything below it resolve to a place in the scratch
folder. The roots are kept in a file, so that they also hold for the next process.
"""

import contextlib
import json
import os
from pathlib import Path
from urllib.parse import quote

from keepstep.storage import urls

VARIABLE = "KEEPSTEP_CHECK"
RUNS = "runs"
_ROOTS = "roots.jsonl"


def scratch_folder() -> str | None:
    """Return the scratch folder, or `None` if this process is not under `keepstep check`."""
    return os.environ.get(VARIABLE)


def redirected(location: str, *, is_written: bool) -> str:
    """Return the place that stands for a path or a URL. That is usually the location itself."""
    if (scratch := scratch_folder()) is None:
        return location
    url = urls.find(location)
    if url is not None and url.start == 0 and url.scheme in urls.BUCKETS:
        parts = [url.scheme, *filter(None, url.split_parameters()[0].split("/"))]
    else:
        real = Path(os.path.realpath(os.path.expanduser(location.removeprefix("file://"))))
        if real.is_relative_to(os.path.realpath(scratch)):
            return location
        parts = ["file", *real.parts[1:]]
    path, roots = Path(scratch, _ROOTS), []
    with contextlib.suppress(FileNotFoundError):
        roots = [json.loads(line) for line in path.read_text().splitlines()]
    if not any(parts[: len(root)] == root for root in roots):
        if not is_written:
            return location
        with path.open("a") as file:
            file.write(json.dumps(parts) + "\n")
    names = (quote(part, safe=" =") if part.strip(".") else f"%{part}" for part in parts)
    return os.path.join(scratch, RUNS, *names)
