"""Reads an object in a bucket with range requests."""

import re
from typing import TYPE_CHECKING

import obstore
from obstore import exceptions

from keepstep.storage.object_clients import Client, Connection
from keepstep.storage.remote import RemoteFile

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta

# This many bytes are read when an object is opened, so that most manifests and all manifest headers
# need only one request.
_OPENING = 64 << 10


class ObjectReadFile(RemoteFile):
    """A `ReadFile` for one version of an object.

    Reading raises `FileNotFoundError` once that version has been deleted or replaced.
    """

    def __init__(self, connection: Connection, key: str, path: str) -> None:
        self._connection, self._key = connection, key
        meta, self._opening = connection.request(path, self._open)
        self._version = meta["e_tag"]
        super().__init__(path, meta["size"])

    def _open(self, client: Client) -> tuple["ObjectMeta", memoryview]:
        try:
            result = obstore.get(client, self._key, options={"range": (0, _OPENING)})
        except exceptions.GenericError as error:
            if not re.search("416|[Rr]ange", str(error)):
                raise
            meta = obstore.head(client, self._key)
            if meta["size"]:  # The range is only invalid for an empty object.
                raise
            return meta, memoryview(b"")
        return result.meta, memoryview(result.bytes())

    def fetch(self, offset: int, size: int) -> memoryview:
        if offset + size <= len(self._opening):
            return self._opening[offset : offset + size]
        options: GetOptions = {"range": (offset, offset + size)}
        if self._version is not None:
            options["if_match"] = self._version
        return self._connection.request(
            self.path,
            lambda client: memoryview(obstore.get(client, self._key, options=options).bytes()),
        )
