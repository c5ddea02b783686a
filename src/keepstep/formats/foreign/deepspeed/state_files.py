"""Opens one of DeepSpeed's files, each of which is a dict that `torch.save` wrote.

A *record* is any value that the pickle parser returns.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from keepstep.formats import diagnose
from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign import source_files
from keepstep.formats.foreign.deepspeed.partitions import Span
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import Instance
from keepstep.formats.foreign.pickles.to_graph import MALFORMED
from keepstep.formats.foreign.torch_save.archive_file import open_archive
from keepstep.formats.foreign.torch_save.tensor_records import Tensor, TorchTranslator
from keepstep.formats.open_checkpoint import OpenFile
from keepstep.runtime.errors import KeepstepError, UnsupportedError
from keepstep.storage.remote import LazyFile
from keepstep.storage.store import Store

# Files after this many are held open only while file descriptors are available.
_MOST_OPEN = 128


class StateFile:
    """One parsed file. Creating this object adds the file to the index's `sources`.

    Attributes:
        fields: The records in the file's dict, by key.
        translator: Adds the file's records to the index's graph.
    """

    def __init__(self, store: Store, path: str, found: ForeignIndex) -> None:
        open_now = partial(source_files.open_needed, store, path)
        file = open_now()
        self.path, self.name, self._source = path, store.split(path)[1], len(found.sources)
        if self._source >= _MOST_OPEN:
            file.close()
            file = LazyFile(path, file.size, open_now)
        found.sources.append(OpenFile(path, file))
        with self.reading():
            self.archive = open_archive(file)
            self.fields = items(self.archive.root)
        self.translator = TorchTranslator(found, self.archive, self._source)
        found.other_checks.append(self.archive.check_all)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Report a record that is missing or has an unexpected type as damage to this file."""
        with diagnose.reading(self.path):
            try:
                yield
            except KeepstepError:
                raise
            except (*MALFORMED, plain.UnknownError) as error:
                raise MalformedError(f"it is not what DeepSpeed writes ({error!r})") from None

    def tensor(self, record: object) -> Tensor | None:
        """Return the dense tensor that a record describes, or `None` for any other record."""
        if type(record) is Instance and record.name.startswith("torch."):
            with contextlib.suppress(plain.UnknownError):
                return self.translator.tensor(record)
        return None

    def span(self, record: object) -> Span:
        """Return where the elements of a contiguous tensor are."""
        if (tensor := self.tensor(record)) is None:
            raise TypeError("a tensor is expected")
        length, storage = prod(tensor.shape), tensor.storage
        is_strided = length and not tensor.is_contiguous
        if storage.offset is None or self.archive.is_big_endian or is_strided:
            raise UnsupportedError("its partitions are compressed, strided or big-endian")
        if length and tensor.first + tensor.span > storage.size:
            raise MalformedError("a tensor reaches past the end of its storage")
        offset = storage.offset + tensor.first
        return Span(self.archive.file, self._source, storage, tensor.dtype, offset, length)

    def number(self, record: Any) -> float:
        """Return the value of a Python number, or of a tensor with one element."""
        if (tensor := self.tensor(record)) is None:
            return float(plain.value(record))
        if prod(tensor.shape) != 1 or tensor.first + tensor.span > tensor.storage.size:
            raise ValueError("a single number is expected")
        return float(self.translator.read(tensor).item())


def items(record: object) -> dict[Any, Any]:
    """Return the records in a dict's record, by key. `None` counts as an empty dict."""
    if record is None:
        return {}
    if type(record) is not Instance or not record.name.lower().endswith("dict"):
        raise TypeError("a dict is expected")
    return {plain.value(key): item for key, item in plain.pairs(record)}
