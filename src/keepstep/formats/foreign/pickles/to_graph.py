"""Converts a parsed pickle to a graph. An unsupported value raises only if it is used.

A *record* is any value that `parsing.Parser` returns.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from keepstep.formats.diagnose import MalformedError
from keepstep.formats.foreign.origins import ForeignIndex
from keepstep.formats.foreign.pickles import plain
from keepstep.formats.foreign.pickles.parsing import DICT, SET, Global, Instance
from keepstep.formats.foreign.pickles.plain import UnknownError
from keepstep.graph import values
from keepstep.graph.adapter import Info
from keepstep.manifest import dtypes, paths
from keepstep.manifest.schema import (
    MAX_DEPTH,
    UNREADABLE,
    ArrayInfo,
    Atom,
    Entry,
    Key,
    Node,
    NodeRef,
)
from keepstep.runtime.errors import KeepstepError, UnsupportedError, printable

_DEEPEST = MAX_DEPTH // 2
# Through shared references, a tiny pickle can describe a tree with too many paths to walk.
_MOST_PATHS = 20_000_000
_DICTS: dict[str, Info | None] = {
    DICT: None,
    "collections.OrderedDict": {"container": "OrderedDict"},
    "collections.Counter": {"container": "Counter"},
    "lightning.fabric.utilities.data.AttributeDict": None,
    "lightning_fabric.utilities.data.AttributeDict": None,
    "pytorch_lightning.utilities.parsing.AttributeDict": None,
}
_NAMESPACES = ("argparse.Namespace", "types.SimpleNamespace")
# The exceptions that accessing a malformed record can raise.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, OverflowError)


class Translator:
    """Adds the values in one file's pickle to a graph. Subclasses can support more types.

    Attributes:
        dicts: Each dict that has been added, with its record and its path.
    """

    def __init__(self, found: ForeignIndex, file: str) -> None:
        self.found, self._file = found, file
        self.dicts: list[tuple[NodeRef, Instance, str]] = []
        # By the `id` of each record: the record, its entry, and the number of paths under it.
        self._seen: dict[int, tuple[object, Entry, int]] = {}
        self._paths = self._depth = 0

    def entry(self, record: Any, path: str) -> Entry:
        """Add a parsed value and all that it contains to the graph, and return its graph entry.

        The entry is a plain value, or a reference to a node or an array. A value that the pickle
        refers to twice is added once, and an unsupported one becomes an `UNREADABLE` placeholder.
        `path` is the value's path in the checkpoint.
        """
        self._paths += 1
        if values.is_json_value(record):
            return record  # type: ignore[no-any-return]
        if id(record) in self._seen:
            _, entry, count = self._seen[id(record)]
            self._paths += count
            if self._paths > _MOST_PATHS and count:
                raise UnsupportedError("it refers to the same containers too many times")
            return entry
        if self._depth >= _DEEPEST:
            raise UnsupportedError(f"it is nested more than {_DEEPEST} deep")
        before, self._depth = self._paths, self._depth + 1
        try:
            entry = self.translate(record, path)
        except UnknownError as error:
            entry = self._unreadable(record, path, *error.args)
        except KeepstepError:
            raise
        except MALFORMED as error:
            raise MalformedError(f"its value at {path!r} is malformed ({error})") from None
        finally:
            self._depth -= 1
        self._seen[id(record)] = record, entry, self._paths - before
        return entry

    def translate(self, record: object, path: str) -> Entry:
        """Convert a record that has not been seen yet. Raises `UnknownError` if unsupported."""
        if isinstance(record, list | tuple):
            return self.container(record, Node(type(record).__name__, []), record, path)
        if type(record) is not Instance:
            return values.encode(plain.value(record), path)
        if record.name in _DICTS or record.name == "collections.defaultdict":
            ref = self._dict(record, plain.pairs(record), _dict_info(record), path)
            self.dicts.append((ref, record, path))
            return ref
        if record.name in _NAMESPACES:
            return self._dict(record, plain.attributes(record).items(), None, path)
        if record.name == "collections.deque":
            limit = record.arguments[1] if len(record.arguments) > 1 else None
            info: Info | None = (
                {"maxlen": limit} if type(limit) is int and 0 <= limit < 1 << 62 else None
            )
            return self.container(record, Node("deque", [], info=info), plain.members(record), path)
        if record.name == SET:
            members = plain.members(record)
            for member in members:
                plain.value(member)
            return self.compound("set", "", {"items": members}, path)
        if record.name == "builtins.bytearray":
            raw = np.frombuffer(plain.data(record), np.uint8)
            return self.compound("bytearray", "", {"bytes": raw}, path)
        if plain.numpy_function(record) in ("_reconstruct", "_frombuffer"):
            return self._array(plain.array(record), path)
        return values.encode(plain.value(record), path)

    def container(self, record: object, node: Node, items: Iterable[object], path: str) -> NodeRef:
        """Add a node and then its items, in that order because the items may refer back to it."""
        items = list(items)
        self.found.body.nodes.append(node)
        ref = NodeRef(len(self.found.body.nodes) - 1)
        self._seen[id(record)] = record, ref, 0
        for segment, item in zip(
            paths.segments(node.kind, node.keys, len(items)), items, strict=True
        ):
            below = paths.join(path, segment)
            if isinstance(item, np.ndarray):
                node.values.append(self._array(item, below))
            else:
                node.values.append(self.entry(item, below))
        return ref

    def compound(self, type_name: str, signature: str, parts: dict[str, Any], path: str) -> NodeRef:
        """Add a node for a value that is stored as named `parts`, such as a sparse tensor.

        The node has the same form as the one that the type's adapter would save.
        """
        info: Info = {"type": type_name, **({"signature": signature} if signature else {})}
        return self.container(parts, Node("data", [], list(parts), info), parts.values(), path)

    def _dict(
        self, record: Instance, pairs: Iterable[tuple[object, object]], info: Info | None, path: str
    ) -> NodeRef:
        try:
            # Deduplicate by plain value first, since 1 and 1.0 are the same key.
            by_value = {plain.value(key): item for key, item in pairs}
        except UnknownError:
            raise UnknownError("a dict with pickled objects as keys") from None
        children: dict[Key, object] = {values.encode(k, path): item for k, item in by_value.items()}
        return self.container(
            record, Node("dict", [], list(children), info), children.values(), path
        )

    def _array(self, array: dtypes.Array, path: str) -> Entry:
        info = ArrayInfo(path, str(dtypes.name_of(array.dtype)), array.shape, "numpy")
        return self.found.add(info, lambda: array)

    def _unreadable(self, record: object, path: str, what: str = "") -> Atom:
        name = record.name if isinstance(record, Instance | Global) else type(record).__name__
        what = what or f"a pickled {name[:200]}, and making that could run code"
        place = f" at {path!r}" if path else ""
        return Atom(UNREADABLE, printable(f"{self._file} holds{place} {what}"))


def _dict_info(record: Instance) -> Info | None:
    if record.name in _DICTS:
        return _DICTS[record.name] and dict(_DICTS[record.name] or {})
    factory = record.arguments[0] if record.arguments else None
    name = factory.name.removeprefix("builtins.") if type(factory) is Global else None
    return {
        "container": "defaultdict",
        "factory": {"long": "int", "unicode": "str"}.get(name or "", name),
    }
