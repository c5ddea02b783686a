"""Finds the URL in a user's path, and removes secrets from URLs in messages.

`pathlib` and `os.path` treat a URL as a relative path. They turn `s3://bucket/run` into
`s3:/bucket/run`, `s3:\\bucket\\run` or `/cwd/s3:/bucket/run`. All of those forms are recognized
here.

A name that follows `./` is always taken literally, in a local path and in a bucket.
"""

import os
import re
from typing import NamedTuple

# A scheme has at least two letters, since one letter is a Windows drive. fsspec chains schemes, as
# in `simplecache::s3://bucket`.
_WORD = r"[A-Za-z][A-Za-z0-9+._-]+"
_SCHEME = rf"(?P<scheme>(?:{_WORD}::)*{_WORD})"
_LEADING = re.compile(rf"{_SCHEME}:(?P<slashes>[/\\]{{1,2}}|\Z)")
# Inside a path, a scheme must be a whole folder name, or else still have both of its slashes.
_INSIDE = re.compile(rf"(?:(?<=[/\\])|(?<![\w+.-])(?=[\w+.:-]+://)){_SCHEME}:(?=[/\\]|\Z)")
_MARKED = re.compile(r"(?:\A|[/\\])\.[/\\]\Z")
# This distinguishes a query or a fragment from the punctuation in a key such as `trial#3`.
_PARAMETERS = re.compile(r"[?#][^/]*?(?:[A-Za-z=]|[0-9]{6})")

BUCKETS = ("s3", "s3a", "gs", "az", "abfs", "abfss", "memory")
AZURE = ("az", "abfs", "abfss")
# The schemes of fsspec, Hadoop and the object stores' own tools.
_KNOWN = {
    *BUCKETS,
    *("adl", "arrow_hdfs", "async_wrapper", "asynclocal", "asyncwrapper", "azure", "azureml", "b2"),
    *("blockcache", "box", "cached", "cos", "dask", "data", "dbfs", "dir", "dropbox", "dvc"),
    *("file", "filecache", "ftp", "ftps", "gcs", "gdrive", "generic", "gist", "git", "github"),
    *("hdfs", "hf", "http", "https", "jlab", "jupyter", "lakefs", "libarchive", "local", "minio"),
    *("obs", "oci", "ocilake", "oss", "pyscript", "r2", "reference", "root", "s3n", "sftp"),
    *("simplecache", "smb", "ssh", "swift", "tar", "tos", "tosfs", "viewfs", "wandb", "wasb"),
    *("wasbs", "webdav", "webhdfs", "zip"),
}


class Url(NamedTuple):
    """A URL that was found in a path.

    Attributes:
        scheme: The scheme, in lower case.
        rest: The text after the scheme's slashes. It may contain secrets.
        start: The position in the path at which the scheme begins.
        is_intact: Whether the path begins with the scheme and both of its slashes.
    """

    scheme: str
    rest: str
    start: int
    is_intact: bool

    def __repr__(self) -> str:
        """The URL without a user, a password, a query or a fragment."""
        rest = self.rest
        if self.has_credentials or (self.scheme not in BUCKETS and "@" in rest):
            # A password may hold any character, and a query may hold an `@`.
            before, _, rest = rest.rpartition("@")
            rest = "..." if re.search("[?#]", before) else rest
        return f"{self.scheme}://{re.split('[?#]', rest)[0]}"

    @property
    def is_known(self) -> bool:
        """Whether a widely used library supports this scheme."""
        return self.scheme.rpartition("::")[2] in _KNOWN

    @property
    def has_credentials(self) -> bool:
        """Whether a user or a password comes before the host."""
        host = re.split("[/?#]", self.rest)[0]
        if self.scheme in AZURE and re.fullmatch(r"[^:@]+@[^:@]+\.[^:@]+", host):
            return False  # This is Azure's `container@account.dfs.core.windows.net`.
        return "@" in host or (":" in host and "@" in self.rest)

    def split_parameters(self) -> tuple[str, str]:
        """Split `rest` into the bucket and key, and any query or fragment with its `?` or `#`."""
        for found in _PARAMETERS.finditer(self.rest):
            if not self.rest[: self.rest.rfind("/", 0, found.start()) + 1].endswith("/./"):
                return self.rest[: found.start()], self.rest[found.start() :]
        return self.rest, ""


def find(path: str) -> Url | None:
    """Return the URL in a path, even if `pathlib` has mangled it, or `None` if there is none."""
    if leading := _LEADING.match(path):
        return _url(path, leading, is_intact=leading["slashes"] == "//")
    for found in _INSIDE.finditer(path):
        url = _url(path, found, is_intact=False)
        has_both_slashes = path.startswith("//", found.end())
        if url.is_known and (has_both_slashes or not _MARKED.search(path, 0, found.start())):
            return url
    return None


def literal(name: str) -> str:
    """Escape a name in a bucket, so that no part of it is parsed as a query or a fragment."""
    return f"./{name}" if _PARAMETERS.search(name) else name


def as_local(path: str) -> str:
    """Escape an absolute path, so that none of its folders is parsed as the scheme of a URL."""
    return _INSIDE.sub(lambda found: f".{os.sep}{found[0]}", path)


def without_secrets(location: str | os.PathLike[str]) -> str:
    """Remove any credentials and query from a URL, for messages. Local paths are unchanged."""
    path = os.fsdecode(location)
    url = find(path)
    if url is None or not (url.has_credentials or url.split_parameters()[1] or "@" in url.rest):
        return path
    return f"{path[: url.start]}{url!r}"


def _url(path: str, found: re.Match[str], *, is_intact: bool) -> Url:
    after = path[found.end("scheme") + 1 :]
    scheme, rest = found["scheme"].lower(), re.sub(r"\A[/\\]{1,2}", "", after)
    # Bucket names cannot contain backslashes, so these are Windows path separators.
    if after.startswith("\\") or "\\" in rest.partition("/")[0]:
        rest = rest.replace("\\", "/")
    if scheme == "file" and not is_intact and not re.match("/|localhost/|[^/]*:[^/]*@", rest):
        rest = f"/{rest}"  # The empty host name was lost when the slashes were collapsed.
    return Url(scheme, rest, found.start(), is_intact)
