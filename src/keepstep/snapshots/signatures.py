"""Checking the arguments of a call against those that a method was traced with."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from keepstep.runtime.errors import MismatchError
from keepstep.snapshots import nested
from keepstep.snapshots.arrays import Arrays
from keepstep.snapshots.description import CALL, Method, TreeNode


def show(method: Method) -> str:
    """Format a method's signature as text, such as `initial_state(batch_size: int)`."""
    pairs = zip(method.inputs.keys, method.inputs.children, strict=True)
    shown = [f"{key}{'=' if n.kind == 'constant' else ': '}{_show(n)}" for key, n in pairs]
    return f"{'snapshot' if method.name == CALL else method.name}({', '.join(shown)})"


def _show(node: TreeNode) -> str:
    if node.kind == "array":
        return _show_array(node.name, node.shape)
    if node.kind in ("constant", "size"):
        return "int" if node.kind == "size" else repr(node.value)
    parts = list(map(_show, node.children))
    if node.kind == "dict":
        return f"{{{', '.join(f'{k!r}: {p}' for k, p in zip(node.keys, parts, strict=True))}}}"
    if node.kind == "record":
        parts = [f"{key}={part}" for key, part in zip(node.keys, parts, strict=True)]
    return f"{node.name}({', '.join(parts)})"


def _show_array(dtype: str, shape: Iterable[object]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


class Call:
    """The arguments of one call, validated against a traced signature and flattened.

    Attributes:
        leaves: The arrays, in the order of the signature.
        sizes: The size that each free axis has, by its name.
    """

    def __init__(
        self,
        method: Method,
        arrays: Arrays,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        accepts_dtype: Callable[[str, str], bool] | None = None,
    ) -> None:
        self._method, self._arrays, self._accepts_dtype = method, arrays, accepts_dtype
        self.leaves: list[Any] = []
        self.sizes: dict[str, Any] = {}
        names = method.inputs.keys
        if len(args) > len(names):
            raise self.error(f"it got {len(args)} arguments")
        given: dict[int | str, object] = {names[index]: arg for index, arg in enumerate(args)}
        for name, arg in kwargs.items():
            if name in given or name not in names:
                raise self.error(f"it got {name!r} {'twice' if name in given else 'as a keyword'}")
            given[name] = arg
        for key, node in zip(names, method.inputs.children, strict=True):
            if key in given:
                self._take(node, given[key], str(key))
            elif node.kind != "constant":
                raise self.error(f"{key} is missing")

    def error(self, problem: str) -> MismatchError:
        """Return the error for arguments that do not match the signature. `problem` says how."""
        return MismatchError(f"Expected {show(self._method)}, but {problem}.")

    def _take(self, node: TreeNode, obj: object, path: str) -> None:
        """Check one argument against its traced `node`, and append its arrays to `leaves`."""
        if node.kind == "array":
            self._array(node, obj, path)
        elif node.kind == "size":
            self._size(obj, path)
        elif node.kind == "constant":
            if hasattr(obj, "shape") or obj != node.value:
                raise self.error(f"{path} is {_what(obj)}. It was fixed when the network was saved")
        else:
            for key, child, part in self._children(node, obj, path):
                self._take(child, part, nested.below(path, node.kind, key))

    def _children(
        self, node: TreeNode, obj: object, path: str
    ) -> Iterator[tuple[int | str, TreeNode, object]]:
        if isinstance(obj, tuple | list) and node.kind != "dict":
            by_name = node.kind == "record" and set(getattr(obj, "_fields", ())) == set(node.keys)
            parts = [getattr(obj, str(key)) for key in node.keys] if by_name else list(obj)
            if len(parts) != len(node.keys):
                raise self.error(f"{path} has {len(parts)} items")
        else:
            found = obj if isinstance(obj, Mapping) else (nested.parts_of(obj) or ("", None))[1]
            if found is None:
                raise self.error(f"{path} is {_what(obj)}")
            if set(found) != set(node.keys):
                raise self.error(f"{path} has the keys {list(found)}")
            parts = [found[key] for key in node.keys]
        return zip(node.keys, node.children, parts, strict=True)

    def _size(self, obj: object, path: str) -> None:
        if isinstance(obj, float | bool | str | tuple | list | None) or _below_zero(obj):
            raise self.error(f"{path} is {_what(obj)}")
        self.sizes["batch"] = obj
        self.leaves.append(self._arrays.from_size(obj))

    def _array(self, node: TreeNode, obj: Any, path: str) -> None:
        if not self._arrays.is_array(obj):
            try:
                obj = self._arrays.convert(obj, node.name)
            except (TypeError, ValueError, RuntimeError):
                raise self.error(f"{path} is {_what(obj)}") from None
        dtype, shape = self._arrays.dtype(obj), tuple(obj.shape)
        fits = dtype == node.name or bool(
            self._accepts_dtype and self._accepts_dtype(dtype, node.name)
        )
        if not fits or len(shape) != len(node.shape):
            raise self.error(f"{path} is {_show_array(dtype, shape)}")
        for size, wanted in zip(shape, node.shape, strict=True):
            if size is None:  # TensorFlow may not know it yet.
                continue
            expected = self.sizes.setdefault(wanted, size) if isinstance(wanted, str) else wanted
            if size != expected:
                where = f" where {wanted} is {expected}" if isinstance(wanted, str) else ""
                raise self.error(f"{path} is {_show_array(dtype, shape)}{where}")
        self.leaves.append(obj)


def _below_zero(size: object) -> bool:
    return type(size) is int and size < 0


def _what(obj: object) -> str:
    plain = obj is None or isinstance(obj, int | float | str)
    return repr(obj)[:40] if plain else f"a {type(obj).__name__}"
