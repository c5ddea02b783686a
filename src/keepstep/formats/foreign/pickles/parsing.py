"""Parses a pickle into inert records, which describe what it would import, call and build.

The parser never looks up a name and never hashes a pickled value, so its running time is linear in
the length of the pickle.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any, cast

from keepstep.formats.diagnose import MalformedError
from keepstep.runtime.errors import UnsupportedError

_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(eq=False, slots=True)
class Global:
    """A reference to a class or a function. `name` has the form `module.name`."""

    name: str


@dataclass(eq=False, slots=True)
class Instance:
    """A record of a call that unpickling would make. Dicts and sets are also recorded this way.

    Attributes:
        name: The name of the class or function that would be called.
        state: The value that would be passed to `__setstate__`.
        items: The values that would be appended or added to the result.
        pairs: The keys and values that would be set on the result.
    """

    name: str
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: list[tuple[Any, Any]] = field(default_factory=list)


DICT, SET, FROZENSET = "builtins.dict", "builtins.set", "builtins.frozenset"
# The name of an `Instance` that refers to data outside the pickle. Its argument identifies that
# data.
PERSISTENT = "persistent id"


class _Bounded:
    """A stream that caps each read at the file's size, so a bad length cannot exhaust memory."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size
        self.readline = stream.readline

    def read(self, count: int) -> bytes:
        return self._stream.read(min(count, self._size))


class Parser:
    """Parses consecutive pickles from a stream of `size` bytes.

    Attributes:
        persistent: The instances that refer to data outside the pickles.
    """

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size = stream, size
        self.persistent: list[Instance] = []
        self._stack: list[Any] = []
        self._below: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def parse(self) -> Any:
        """Parse the next pickle in the stream, and return its value without running any code.

        Numbers, strings, bytes, lists and tuples are returned as they are. A class or function
        becomes a `Global`, and any other object, even a dict, becomes an `Instance`.
        """
        self._stack, self._below, self._memo = [], [], {}
        try:
            for code, argument, _ in pickletools.genops(
                cast("IO[bytes]", _Bounded(self._stream, self._size))
            ):
                if (step := _STEPS.get(code.name)) is not None:
                    step(self, argument)
                else:
                    self._stack.append(argument)  # Every other opcode pushes a plain value.
            return self._stack.pop()
        except UnsupportedError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning) as error:
            if not self._stream.read(1) and isinstance(error, ValueError):
                raise EOFError from None
            raise MalformedError(f"its pickle is invalid ({str(error)[:200]})") from None

    def _push(self, value: object) -> None:
        self._stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _mark(self, _: object) -> None:
        self._below.append(self._stack)
        self._stack = []

    def _marked(self) -> list[Any]:
        """Pop and return everything that was pushed since the last `MARK` opcode."""
        items, self._stack = self._stack, self._below.pop()
        return items

    def _drop(self, _: object) -> None:
        self._stack.pop() if self._stack else self._marked()

    def _remember(self, key: int | None) -> None:
        self._memo[len(self._memo) if key is None else key] = self._stack[-1]

    def _extend(self, items: list[Any]) -> None:
        target = self._stack[-1]
        (target if type(target) is list else target.items).extend(items)

    def _update(self, items: list[Any]) -> None:
        self._stack[-1].pairs.extend(_paired(items))

    def _build(self, _: object) -> None:
        state = self._stack.pop()
        self._stack[-1].state = state

    def _call(self, maker: object, arguments: Any) -> None:
        name = maker.name if type(maker) is Global else "object"
        if name == "copyreg._reconstructor":  # Protocols 0 and 1 create instances this way.
            name, arguments = arguments[0].name, () if arguments[2] is None else arguments[2:]
        if type(arguments) is not tuple:
            raise TypeError("the arguments of a call are not a tuple")
        self._push(Instance(name, arguments))

    def _call_marked(self, name: str | None) -> None:
        items = self._marked()
        self._call(items.pop(0) if name is None else _global(*name.split(" ", 1)), tuple(items))

    def _refer(self, identifier: object) -> None:
        """Push a reference to data outside the pickle, such as a tensor's storage."""
        self.persistent.append(Instance(PERSISTENT, (identifier,)))
        self._push(self.persistent[-1])

    def _refuse(self, _: object) -> None:
        raise UnsupportedError("its pickle needs out-of-band buffers")


def _global(module: str, name: str) -> Global:
    if type(module) is not str or type(name) is not str:
        raise TypeError("a name is not a string")
    return Global(f"{_OLD_MODULES.get(module, module)}.{name}")


def _paired(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


_Step = Callable[[Parser, Any], None]
_BY_CODES: dict[str, _Step] = {
    "PROTO FRAME STOP READONLY_BUFFER": lambda p, _: None,
    "NEWTRUE": lambda p, _: p._push(True),
    "NEWFALSE": lambda p, _: p._push(False),
    "MARK": Parser._mark,
    "POP": Parser._drop,
    "POP_MARK": lambda p, _: p._marked().clear(),
    "DUP": lambda p, _: p._push(p._stack[-1]),
    "PUT BINPUT LONG_BINPUT MEMOIZE": Parser._remember,
    "GET BINGET LONG_BINGET": lambda p, key: p._push(p._memo[key]),
    "EMPTY_TUPLE": lambda p, _: p._push(()),
    "TUPLE1": lambda p, _: p._push(tuple(p._pop(1))),
    "TUPLE2": lambda p, _: p._push(tuple(p._pop(2))),
    "TUPLE3": lambda p, _: p._push(tuple(p._pop(3))),
    "TUPLE": lambda p, _: p._push(tuple(p._marked())),
    "EMPTY_LIST": lambda p, _: p._push([]),
    "LIST": lambda p, _: p._push(p._marked()),
    "APPEND": lambda p, _: p._extend(p._pop(1)),
    "APPENDS ADDITEMS": lambda p, _: p._extend(p._marked()),
    "EMPTY_DICT": lambda p, _: p._push(Instance(DICT)),
    "DICT": lambda p, _: p._push(Instance(DICT, pairs=_paired(p._marked()))),
    "SETITEM": lambda p, _: p._update(p._pop(2)),
    "SETITEMS": lambda p, _: p._update(p._marked()),
    "EMPTY_SET": lambda p, _: p._push(Instance(SET)),
    "FROZENSET": lambda p, _: p._push(Instance(FROZENSET, items=p._marked())),
    "BYTEARRAY8": lambda p, data: p._push(Instance("builtins.bytearray", (bytes(data),))),
    "GLOBAL": lambda p, name: p._push(_global(*name.split(" ", 1))),
    "STACK_GLOBAL": lambda p, _: p._push(_global(*p._pop(2))),
    "EXT1 EXT2 EXT4": lambda p, number: p._push(Global(f"extension {number}")),
    "REDUCE NEWOBJ": lambda p, _: p._call(*p._pop(2)),
    "NEWOBJ_EX": lambda p, _: p._call(*p._pop(3)[:2]),
    "INST OBJ": Parser._call_marked,
    "BUILD": Parser._build,
    "PERSID": Parser._refer,
    "BINPERSID": lambda p, _: p._refer(p._stack.pop()),
    "NEXT_BUFFER": Parser._refuse,
}
_STEPS = {code: step for codes, step in _BY_CODES.items() for code in codes.split()}
