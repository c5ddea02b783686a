"""Python expressions, such as `model.blocks[0]`, that lead from a checkpoint's names to an object.

A path is not enough for that: it omits wrappers such as DDP, and has the keys of a `state_dict` in
place of attribute names. So the object is searched for, below the nearest captured object above it.
"""

import functools
import json
import keyword
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from keepstep.graph import readonly
from keepstep.graph.introspection import attributes_of, is_code, is_standard
from keepstep.graph.readonly import ReadOnlyCapture

_DEPTH = 5
# A longer container that is not captured holds data, and is not searched.
_MAX_ITEMS = 1000


def quoted(text: str) -> str:
    """A Python literal for a string."""
    return json.dumps(text, ensure_ascii=False)


def item(expression: str, key: object) -> str:
    """The expression for an item of a list or a dict."""
    return f"{expression}[{quoted(key) if type(key) is str else repr(key)}]"


def attribute(expression: str, obj: object, name: str) -> str:
    """The expression for an attribute or a submodule of `obj`, given the expression for `obj`."""
    if name.isidentifier() and not keyword.iskeyword(name):
        return f"{expression}.{name}"
    if name.isdigit() and hasattr(type(obj), "__getitem__"):
        return item(expression, name if hasattr(type(obj), "keys") else int(name))
    return f"getattr({expression}, {quoted(name)})"


class Expressions:
    """Finds the expressions for the objects of one capture.

    Args:
        known: The expressions that were found at earlier saves, by path. New ones are added.
    """

    def __init__(self, capture: ReadOnlyCapture, known: dict[str, str]) -> None:
        self._capture, self._known = capture, known
        self._searches: dict[str, tuple[dict[int, str], Iterator[tuple[str, object]]]] = {}

    def of(self, obj: object, path: str) -> str:
        """Return the expression for the object at `path`."""
        if path not in self._known:
            parent = path.rpartition("/")[0]
            while parent and parent not in self._by_path:
                parent = parent.rpartition("/")[0]
            found = self._find(obj, parent) or self._find(obj, "")
            self._known[path] = found or f"keepstep.list_objects(checkpoint)[{quoted(path)}]"
        return self._known[path]

    @functools.cached_property
    def _by_path(self) -> dict[str, object]:
        captured = self._capture.stateful_objects
        return {one.path: one.obj for one in captured if not one.is_transparent}

    def _find(self, obj: object, parent: str) -> str | None:
        """Continue the search below the path `parent` until it meets `obj`."""
        if parent not in self._searches:
            start = self._capture.named_objects()
            if parent:
                start = {self.of(self._by_path[parent], parent): self._by_path[parent]}
            self._searches[parent] = {}, _breadth_first(self._capture, start)
        met, search = self._searches[parent]
        while id(obj) not in met and (step := next(search, None)):
            met[id(step[1])] = step[0]
        return met.get(id(obj))


def _breadth_first(
    capture: ReadOnlyCapture, start: Mapping[str, object]
) -> Iterator[tuple[str, object]]:
    """Yield each object in and below `start` once, with the shortest expression for it."""
    queue = deque([(iter(start.items()), _DEPTH)])
    seen: dict[int, object] = {}
    while queue:
        parts, depth = queue.popleft()
        for expression, obj in parts:
            if id(obj) not in seen:
                seen[id(obj)] = obj
                yield expression, obj
                if depth:
                    queue.append((_parts(capture, expression, obj), depth - 1))


def _parts(capture: ReadOnlyCapture, expression: str, obj: Any) -> Iterator[tuple[str, object]]:
    cls = type(obj)
    if issubclass(cls, dict | list | tuple | deque):
        if len(obj) <= _MAX_ITEMS or capture.has(obj):
            items = obj.items() if isinstance(obj, dict) else enumerate(obj)
            yield from ((item(expression, key), part) for key, part in list(items))
        return
    if (is_standard(cls) and not capture.has(obj)) or readonly.is_array(obj) or is_code(obj):
        return
    # PyTorch and Keras keep a model's layers in private attributes.
    if hasattr(cls, "named_children"):
        yield from ((attribute(expression, obj, k), part) for k, part in obj.named_children())
    held = attributes_of(obj)
    yield from ((attribute(expression, obj, k), held[k]) for k in held if not k.startswith("_"))
    if hasattr(cls, "get_layer"):
        yield from _parts(capture, f"{expression}.layers", list(obj.layers))
    yield from ((attribute(expression, obj, k), held[k]) for k in held if k.startswith("_"))
