"""Reading an object by ranges."""

import re
from typing import Any

import obstore
from obstore import exceptions

from keepstep.storage.object_clients import Connection
from keepstep.storage.remote import RemoteFile

# Read when an object is opened. Most manifests and all heads then take one request.
_OPENING = 64 << 10


class ObjectReadFile(RemoteFile):
    """One version of an object. Once that is gone, reading raises `FileNotFoundError`."""

    def __init__(self, connection: Connection, key: str, path: str) -> None:
        self._connection, self._key = connection, key
        meta, self._opening = connection.request(path, self._open)
        self._version = meta["e_tag"]
        super().__init__(path, meta["size"])

    def _open(self, client: Any) -> tuple[Any, memoryview]:
        try:
            result = obstore.get(client, self._key, options={"range": (0, _OPENING)})
        except exceptions.GenericError as error:
            if not re.search("416|[Rr]ange", str(error)):
                raise
            meta = obstore.head(client, self._key)
            if meta["size"]:  # Only an empty object has no such range.
                raise
            return meta, memoryview(b"")
        return result.meta, memoryview(result.bytes())

    def fetch(self, offset: int, size: int) -> memoryview:
        if offset + size <= len(self._opening):
            return self._opening[offset : offset + size]
        options: Any = {"range": (offset, offset + size)}
        if self._version is not None:
            options["if_match"] = self._version
        return self._connection.request(
            self.path,
            lambda client: memoryview(obstore.get(client, self._key, options=options).bytes()),
        )
